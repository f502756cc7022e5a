"""Small batches on a GPU, where launching a loss's kernels takes far longer than running them.

Once a call has repeated, its forward and backward passes are recorded as one CUDA graph. Later calls
copy their inputs in and replay it.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mirepr.pairs.kernels import own_autograd

# Past this many rows in all, the kernels themselves take the time.
MAX_ROWS = 4096
# Each graph keeps its memory for good, so the first few kinds of call get one and the rest run as usual.
MAX_GRAPHS = 8
_CALLS_BEFORE_RECORDING = 3

_graphs: dict[Hashable, "_Graph"] = {}
_call_counts: dict[Hashable, int] = {}


def replayed(compute: Callable[..., Tensor], settings: Hashable, inputs: Sequence[Tensor | None]) -> Tensor:
    """``compute(*inputs)``, a scalar that must depend on nothing but `inputs` and `settings`."""
    tensors = [x for x in inputs if x is not None]
    if not _can_replay(tensors):
        return compute(*inputs)
    signature = tuple(x if x is None else (x.shape, x.dtype, x.requires_grad) for x in inputs)
    stream = torch.cuda.current_stream().cuda_stream
    key = (settings, signature, tensors[0].device, stream, torch.backends.cuda.matmul.fp32_precision)
    if key not in _graphs:
        if len(_call_counts) > 256:  # a temperature schedule makes a new key at every step
            _call_counts.clear()
        _call_counts[key] = _call_counts.get(key, 0) + 1
        if _call_counts[key] <= _CALLS_BEFORE_RECORDING or len(_graphs) >= MAX_GRAPHS:
            return compute(*inputs)
        _graphs[key] = _Graph(compute, inputs)
    return _Replay.apply(_graphs[key], *tensors)


def _can_replay(tensors: list[Tensor]) -> bool:
    return (
        tensors[0].is_cuda
        and sum(x.shape[0] for x in tensors if x.ndim == 2) <= MAX_ROWS
        and torch.is_grad_enabled()
        and any(x.requires_grad for x in tensors)
        and {x.get_device() for x in tensors} == {torch.cuda.current_device()}
        and threading.current_thread() is threading.main_thread()
        and not torch.cuda.is_current_stream_capturing()
        and not torch.is_anomaly_enabled()
    )


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Graph:
    def __init__(self, compute: Callable[..., Tensor], inputs: Sequence[Tensor | None]) -> None:
        slots = [x if x is None else x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        self.inputs = [x for x in slots if x is not None]
        self.sizes = [x.numel() for x in self.inputs if x.requires_grad]

        def run() -> None:
            self.loss = compute(*slots)
            found = torch.autograd.grad(self.loss, [x for x in self.inputs if x.requires_grad], materialize_grads=True)
            self.loss, self.gradients = self.loss.detach(), torch.cat([x.flatten() for x in found])

        # torch.cuda.graph() would wait for the device and empty its cache.
        self.graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self.inputs[0].device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), own_autograd(), torch.autograd.set_multithreading_enabled(False):
            run()  # cuBLAS must have seen this stream before it can be recorded
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                run()
            finally:
                self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, *tensors: Tensor) -> Tensor:
        for slot, tensor in zip(graph.inputs, tensors, strict=True):
            slot.copy_(tensor)
        graph.graph.replay()
        ctx.graph, ctx.gradients = graph, graph.gradients.clone()
        return graph.loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        parts = iter((ctx.gradients * upstream).split(ctx.graph.sizes))
        return None, *(next(parts).view(x.shape) if x.requires_grad else None for x in ctx.graph.inputs)
