"""Counts, and sums of a pointwise function, over a grid's cells, a tile at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mirepr.pairs.dense import DenseCells, Pointwise
from mirepr.pairs.grid import Grid, Tile
from mirepr.pairs.kernels import LOG_ZERO, softplus, sum_of_softplus
from mirepr.pairs.masks import Mask, TileMask
from mirepr.pairs.precision import without_autocast
from mirepr.pairs.sweeps import JointBackward, SavedGrid, Sweep, own_autograd


def count_by_anchor(grid: Grid, mask: Mask) -> Tensor:
    counts = grid.rows.new_zeros(grid.anchor_count)
    with without_autocast(counts):
        for tile in grid.tiles:
            diagonals, left_out = mask.within(tile)
            assert left_out is not None  # or the count would be known without looking
            left_out = TileMask(diagonals, None).fill_(left_out, True)
            for anchors, across in tile.distinct_sides:
                counts[anchors].add_(tile.shape[across] - left_out.sum(across, dtype=torch.int32))
    return counts


def total(grid: Grid, mask: Mask, function: Pointwise, offset: Tensor | None, *arguments: Tensor) -> Tensor:
    """The sum of ``function(score + offset, *arguments)`` over every anchor's candidates.

    An argument is a scalar, or a vector with one value per anchor.
    """
    if torch.is_grad_enabled() and function is not softplus:
        _check_captures_nothing(function, grid.rows, arguments)
    # The sum is a scalar, so the sweep that finds it can find its gradients too. Waiting for the joint backward sweep
    # saves products where other sums need that anyway, but on a GPU only if no tile is scored again for it. In
    # float16 waiting is a must, since the slopes need the gradient scaler's factor.
    has_company = grid.joint_backward is not None or (mask.depends_on_data and grid.keeps_tiles)
    waits = (has_company and (grid.keeps_tiles or grid.rows.is_cpu)) or grid.product_dtype == torch.float16
    joint = JointBackward.of(grid) if waits else None
    tiles = _TileTotals(mask, function, len(arguments), torch.is_grad_enabled())
    return _Total.apply(tiles, grid, joint, joint and joint.token, offset, *arguments, *grid.inputs)


def _check_captures_nothing(function: Pointwise, like: Tensor, arguments: Sequence[Tensor]) -> None:
    cell = like.new_zeros(1, 1)
    with own_autograd():
        if function(cell, *(cell if x.ndim else x.detach() for x in arguments)).requires_grad:
            raise ValueError(
                "the function in mean() captures a tensor that needs a gradient, which tiles cannot give it; "
                "pass that tensor as an argument, as in mean(lambda f, t: f * t, tensor)"
            )


class _TileTotals:
    """One tile's part of a sum. `leaves` are the offset, or None, and then the function's arguments."""

    def __init__(self, mask: Mask, function: Pointwise, arity: int, has_gradients: bool) -> None:
        self.mask, self.function, self.leaf_count, self.has_gradients = mask, function, 1 + arity, has_gradients

    def __call__(
        self, scores: Tensor, tile: Tile, leaves: Sequence[Any], *, with_value: bool, with_slopes: bool
    ) -> tuple[Any, Any, list[Any]]:
        """The value, the slopes, and the gradient of each leaf that needs one, for the tile's first side or its sum."""
        mask, (offset, *arguments) = self.mask.within(tile), leaves
        if self.function is softplus:  # the costliest tile of the common losses, so it does without autograd
            scores = mask.fill_(scores.clone() if offset is None else scores + offset.detach(), LOG_ZERO)
            value = sum_of_softplus(scores) if with_value else None
            slopes = scores.sigmoid_() if with_slopes else None
            return value, slopes, [slopes.sum() if slopes is not None and _needs_gradient(offset) else None]

        sides = tile.sides if _is_by_anchor(leaves) else tile.sides[:1]
        with torch.set_grad_enabled(with_slopes), own_autograd():
            scores = scores.detach().requires_grad_(with_slopes)
            shifted = scores if offset is None else scores + offset
            kept = None if mask.keeps_all else mask.fill_(torch.ones_like(scores), 0)
            if kept is not None:
                shifted = shifted * kept  # the function could overflow on a cell that is left out
            by_side = [[x[at].unsqueeze(across) if x.ndim else x for x in arguments] for at, across in sides]
            first, *rest = [self.function(shifted, *each) for each in by_side]
            values = sum(rest, first)
            value = (values if kept is None else values * kept).sum()
        if not with_slopes:
            return value, None, [None] * len(leaves)
        wanted = [x for x in leaves if _needs_gradient(x)]
        slopes, *found = _gradients(value, [scores, *wanted])
        return value.detach(), slopes.contiguous(), [found.pop(0) if _needs_gradient(x) else None for x in leaves]

    def dense(self, cells: DenseCells, *leaves: Any) -> Tensor:
        value, repeats = cells.total(self.function, *leaves)
        return value * repeats


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: _TileTotals, grid: Grid, joint: JointBackward | None, _: Any, *inputs: Any) -> Tensor:
        needed = [tiles.has_gradients and need for need in ctx.needs_input_grad[4:]]
        count = tiles.leaf_count
        leaves: list[Any] = [
            x if x is None else x.detach().requires_grad_(need) for x, need in zip(inputs[:count], needed, strict=False)
        ]
        at_once = joint is None and any(needed[count:])
        keeps = joint is not None and grid.keeps_tiles
        with_slopes = at_once or keeps or any(needed[:count])
        # With no per-anchor argument, a cell has the same value for its row and for its column.
        repeats = len(grid.tiles[0].sides) if grid.tiles and not _is_by_anchor(leaves) else 1

        sweep = Sweep(grid, needed[count:] if at_once else (), keep_scores=tiles.mask.depends_on_data)
        result, kept = grid.rows.new_zeros(()), {}
        of_leaves = [torch.zeros_like(x) if _needs_gradient(x) else None for x in leaves]
        with without_autocast(result):
            for tile in grid.tiles:
                value, slopes, found = tiles(sweep.scores(tile), tile, leaves, with_value=True, with_slopes=with_slopes)
                for running, part in zip([result, *of_leaves], [value, *found], strict=True):
                    if running is not None:
                        running.add_(part, alpha=repeats / 2 if tile.on_diagonal else repeats)
                if at_once:
                    sweep.pull_back(tile, slopes)
                elif keeps:
                    kept[tile.number] = slopes
        ctx.tiles, ctx.grid, ctx.kept, ctx.repeats = tiles, SavedGrid(grid), kept, repeats
        ctx.slopes, ctx.input_count = joint and joint.slopes, len(inputs)
        of_grid = sweep.all_gradients() if at_once else [None] * (len(inputs) - count)
        ctx.save_for_backward(*inputs, *of_leaves, *of_grid)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, tiles, kept, count = ctx.saved_tensors, ctx.tiles, ctx.kept, ctx.tiles.leaf_count
        inputs, gradients = saved[: ctx.input_count], saved[ctx.input_count :]
        if torch.is_grad_enabled():
            found = ctx.grid.differentiable_gradients(tiles.mask, tiles.dense, inputs[count:], inputs[:count], upstream)
            return (None,) * 4 + (*found[-count:], *found[:-count])
        leaves = [x if x is None else x.detach() for x in inputs[:count]]
        weight = upstream * ctx.repeats

        def slopes(sweep: Sweep, tile: Tile) -> Tensor:
            if tile.number in kept:
                return kept.pop(tile.number).mul_(weight)
            return tiles(sweep.scores(tile), tile, leaves, with_value=False, with_slopes=True)[1].mul_(weight)

        if ctx.slopes is not None:
            ctx.slopes[id(tiles)] = slopes
        of_leaves = [None if x is None else x * upstream for x in gradients[:count]]
        return (None,) * 4 + (*of_leaves, *(None if x is None else x * weight for x in gradients[count:]))


def _gradients(value: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not value.requires_grad:  # a step function, say
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(value, inputs, materialize_grads=True)


def _needs_gradient(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad


def _is_by_anchor(leaves: Sequence[Any]) -> bool:
    return any(x.ndim for x in leaves[1:])
