"""Running an encoder on many chunks with no graph, and again, one chunk at a time, in backward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states


def replayed(
    embed: Callable[[Any], Tensor], chunks: Sequence[Any], parameters: Sequence[Tensor], buffers: AbstractContextManager
) -> Tensor:
    """Every chunk's embeddings. Only `parameters` get gradients, and the second run is inside `buffers`.

    A checkpoint drops a chunk's activations but keeps its graph, which for a thousand chunks of a transformer
    is hundreds of megabytes. This keeps one random state for them all.
    """
    return _Replayed.apply(embed, chunks, buffers, *parameters)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embed: Any, chunks: Sequence[Any], buffers: Any, *parameters: Tensor) -> Tensor:
        kind = parameters[0].device.type
        ctx.embed, ctx.chunks, ctx.buffers, ctx.parameters = embed, chunks, buffers, parameters
        # With autocast's cache, a weight cast here with no graph could serve a later call that needs one.
        ctx.autocast = partial(
            torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False
        )
        ctx.random_state = torch.get_rng_state(), *get_device_states(parameters[0])
        with ctx.autocast():
            parts = [embed(chunk) for chunk in chunks]
        ctx.sizes = [len(part) for part in parts]
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("mini-batches have no second derivative: drop mini_batch_size to take one")
        (on_cpu, devices, on_devices), kind = ctx.random_state, ctx.parameters[0].device.type
        totals: list[Any] = [None] * len(ctx.parameters)
        with torch.random.fork_rng(devices, device_type=kind), ctx.buffers:
            torch.set_rng_state(on_cpu)
            set_device_states(devices, on_devices, device_type=kind)
            for chunk, slopes in zip(ctx.chunks, upstream.split(ctx.sizes), strict=True):
                with torch.enable_grad(), ctx.autocast():
                    part = ctx.embed(chunk)
                if not part.requires_grad:  # a frozen tower
                    break
                for index, found in enumerate(torch.autograd.grad(part, ctx.parameters, slopes, allow_unused=True)):
                    if found is not None:
                        totals[index] = found.clone() if totals[index] is None else totals[index].add_(found)
        return None, None, None, *totals
