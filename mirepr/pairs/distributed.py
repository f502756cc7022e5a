"""Differentiable collectives.

Every rank gathers the whole batch, sweeps the tiles of its own rows, and adds its sums to the
others', so every rank ends with the same loss. Backward sums over ranks too. That makes gradients
world-size times too large, which is what DDP's averaging undoes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@dataclass(frozen=True)
class Shard:
    """How the rows of a gathered batch divide among the ranks."""

    sizes: list[int]

    @classmethod
    def exchange(cls, rows: Tensor) -> Self:
        """Learn how many rows each rank holds. This is a loss's only wait on the device."""
        sizes = torch.zeros(dist.get_world_size(), dtype=torch.long, device=rows.device)
        sizes[dist.get_rank()] = len(rows)
        dist.all_reduce(sizes)
        return cls(sizes.tolist())

    @property
    def own(self) -> range:
        start = sum(self.sizes[: dist.get_rank()])
        return range(start, start + self.sizes[dist.get_rank()])

    def gather(self, rows: Tensor) -> Tensor:
        return _Gather.apply(rows, self)


def sum_over_ranks(partial: Tensor) -> Tensor:
    return _AllReduce.apply(partial)


def logsumexp_over_ranks(partial: Tensor) -> Tensor:
    peak = _reduced(partial.detach(), dist.ReduceOp.MAX)
    return sum_over_ranks((partial - peak).exp()).log() + peak


def keep_in_step(parameters: Iterable[Tensor]) -> None:
    """Gives parameters that no DDP wraps rank 0's values now, and the ranks' mean gradient from now on."""

    def average(parameter: Any) -> None:
        parameter.grad = _reduced(parameter.grad / dist.get_world_size(), dist.ReduceOp.SUM)

    for parameter in parameters:
        dist.broadcast(parameter.detach(), 0)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(average)


def _reduced(tensor: Tensor, operation: Any) -> Tensor:
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, operation)
    return result


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor) -> Tensor:
        return _reduced(partial, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return sum_over_ranks(upstream)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shard: Shard) -> Tensor:
        ctx.own = shard.own
        padded = rows.new_zeros(max(shard.sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in shard.sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, shard.sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(upstream)[ctx.own.start : ctx.own.stop], None
