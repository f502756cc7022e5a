"""Counts and sums over a grid's cells, a tile at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mirepr.pairs.grid import Grid, gradient_buffers
from mirepr.pairs.kernels import own_autograd
from mirepr.pairs.masks import Mask

Pointwise = Callable[..., Tensor]


def count_by_anchor(grid: Grid, mask: Mask) -> Tensor:
    counts = grid.rows.new_zeros(grid.anchor_count)
    for tile in grid.tiles:
        kept = mask.within(tile).fill_(counts.new_ones(tile.shape), 0)
        for anchors, across in tile.sides:
            counts[anchors].add_(kept.sum(across), alpha=tile.weight)
    return counts


def total(grid: Grid, mask: Mask, function: Pointwise, offset: Tensor | None, *arguments: Tensor) -> Tensor:
    """The sum of ``function(score + offset, *arguments)`` over every anchor's candidates.

    An argument is a scalar, or a vector with one value per anchor.
    """
    inputs = (offset, *arguments, *grid.inputs)
    return _Total.apply(grid, mask, function, len(arguments), torch.is_grad_enabled(), *inputs)


class _Total(torch.autograd.Function):
    """The result is a scalar, so one sweep finds its gradients too, and backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, grid: Grid, mask: Mask, function: Pointwise, arity: int, grad_enabled: bool, *inputs: Any
    ) -> Tensor:
        needed = [grad_enabled and need for need in ctx.needs_input_grad[5:]]
        gradients = gradient_buffers(inputs, needed)
        leaves: list[Any] = [
            x if x is None else x.detach().requires_grad_(needed[i]) for i, x in enumerate(inputs[: 1 + arity])
        ]
        wanted = [(x, buffer) for x, buffer in zip(leaves, gradients, strict=False) if buffer is not None]
        offset, *arguments = leaves
        by_anchor = any(x.ndim for x in arguments)

        result = grid.rows.new_zeros(())
        with own_autograd():
            for tile, scores, pull_back in grid.sweep(gradients[1 + arity :]):
                # With no per-anchor argument, a cell has the same value for its row and for its column.
                sides = tile.sides if by_anchor else tile.sides[:1]
                with torch.set_grad_enabled(any(needed)):
                    scores = scores.detach().requires_grad_(any(needed))
                    by_side = [[x[at].unsqueeze(across) if x.ndim else x for x in arguments] for at, across in sides]
                    value = _tile_total(scores, mask.within(tile), function, offset, by_side)
                    value = value * (tile.weight * len(tile.sides) / len(sides))
                if any(needed):
                    d_scores, *found = torch.autograd.grad(value, [scores, *(x for x, _ in wanted)])
                    pull_back(d_scores)
                    for (_, buffer), gradient in zip(wanted, found, strict=True):
                        buffer.add_(gradient)
                result.add_(value)
        ctx.save_for_backward(*gradients)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) * 5 + tuple(None if x is None else x * upstream for x in ctx.saved_tensors)


def _tile_total(
    scores: Tensor, mask: Mask, function: Pointwise, offset: Tensor | None, by_side: list[list[Tensor]]
) -> Tensor:
    if offset is not None:
        scores = scores + offset
    kept = None if mask.keeps_all else mask.fill_(torch.ones_like(scores), 0)
    if kept is not None:
        scores = scores * kept  # the function could overflow on a cell that is left out
    first, *rest = [function(scores, *arguments) for arguments in by_side]
    values = sum(rest, first)
    return (values if kept is None else values * kept).sum()
