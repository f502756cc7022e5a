"""Passes over a grid's tiles, forward and backward.

A sum over the cells has a slope in each cell's score. Two products carry a tile's slopes back to the rows and
the columns, so a grid's sums add up their slopes first, and share one backward sweep.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from mirepr.pairs.dense import DenseCells
from mirepr.pairs.grid import Grid, Tile
from mirepr.pairs.kernels import inner_products
from mirepr.pairs.masks import Mask
from mirepr.pairs.precision import lowered_scores, without_autocast


class Sweep:
    """Scores a grid's tiles, and gathers the gradients of those of its `inputs` that are `needed`."""

    def __init__(self, grid: Grid, needed: Sequence[bool] = (), *, keep_scores: bool = False) -> None:
        self.grid, self._needed = grid, needed
        self.gradients: list[Any] = [None] * len(needed)
        self._is_symmetric = grid.columns is grid.rows
        self._keep_scores = keep_scores and grid.keeps_tiles and not grid.scorer
        self._rows = grid.rows.detach().to(grid.product_dtype)
        self._columns = self._rows if self._is_symmetric else grid.columns.detach().to(self._rows.dtype)
        self._latest: tuple[int, Tensor, Tensor, Tensor] | None = None

    def scores(self, tile: Tile) -> Tensor:
        """A tile's scores before the bias and less any `half_level`, which must not be written to."""
        scores = self.grid.kept_scores.get(tile.number)
        if scores is None:
            scores = self._scored(tile)[0].detach()
            if self._keep_scores:
                self.grid.kept_scores[tile.number] = scores
        return scores if self.grid.link is None else self.grid.link(scores, tile.rows)

    def _scored(self, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
        if self._latest is None or self._latest[0] != tile.number:
            self._latest = None  # frees the last tile's memory for this one
            rows, columns = self._rows[tile.rows], self._columns[tile.columns]
            if self.grid.half_level is not None:
                scores = lowered_scores(rows, columns, self.grid.half_level)
            elif self.grid.scorer is None:
                scores = inner_products(rows, columns)
            else:
                with torch.set_grad_enabled(any(self._needed)), own_autograd():
                    scores = self.grid.scorer(rows.requires_grad_()[:, None], columns.requires_grad_()[None])
            self._latest = tile.number, scores, rows, columns
        return self._latest[1:]

    def pull_back(self, tile: Tile, slopes: Tensor) -> None:
        """Adds what a tile's slopes give to the gradients."""
        if self.grid.scorer is not None:
            scores, *sides = self._scored(tile)
            inputs, spans = [*sides, *self.grid.scorer.parameters()], {0: tile.rows, 1: tile.columns}
            wanted = [index for index, need in enumerate(self._needed) if need]
            for index, found in zip(
                wanted, torch.autograd.grad(scores, [inputs[i] for i in wanted], slopes), strict=True
            ):
                self._add(index, spans.get(index, ...), found)
            return
        slopes = slopes.to(self._rows.dtype)
        if self._needed[0]:
            self._add(0, tile.rows, inner_products(slopes, self._columns[tile.columns].T))
        if self._needed[1] and not tile.on_diagonal:
            self._add(0 if self._is_symmetric else 1, tile.columns, inner_products(slopes.T, self._rows[tile.rows].T))

    def _add(self, index: int, span: Any, found: Tensor) -> None:
        if self.gradients[index] is None:
            whole = self.grid.inputs[index]
            if found.shape == whole.shape:
                self.gradients[index] = found.to(whole.dtype)
                return
            self.gradients[index] = torch.zeros_like(whole)
        self.gradients[index][span].add_(found)

    def all_gradients(self) -> list[Tensor | None]:
        """Zeros where there was no tile, since this rank must still join the others in backward."""
        if self.grid.tiles:
            return self.gradients
        return [torch.zeros_like(x) if need else None for x, need in zip(self.grid.inputs, self._needed, strict=False)]


Slopes = Callable[[Sweep, Tile], Tensor]


class JointBackward:
    """The one backward sweep of a grid's sums.

    Each sum takes `token` as an input, so autograd reaches the token only once it has been through them all. In its
    own backward a sum leaves a function in `slopes`, and the token's backward calls those on each tile.
    """

    def __init__(self, grid: Grid) -> None:
        self.slopes: dict[int, Slopes] = {}
        self.token = _Token.apply(grid, self.slopes, *grid.inputs)

    @staticmethod
    def of(grid: Grid) -> "JointBackward | None":
        """None if no gradient flows through the grid."""
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in grid.inputs)):
            return None
        if grid.joint_backward is None:
            grid.joint_backward = JointBackward(grid)
        return grid.joint_backward


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: Grid, slopes: dict[int, Slopes], *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.grid, ctx.slopes = SavedGrid(grid), slopes
        ctx.save_for_backward(*inputs)
        return inputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        sums = list(ctx.slopes.values())
        ctx.slopes.clear()
        if not sums:
            return (None,) * len(ctx.needs_input_grad)
        grid = ctx.grid.restored(ctx.saved_tensors)
        sweep = Sweep(grid, ctx.needs_input_grad[2:])
        with without_autocast(grid.rows):
            for tile in grid.tiles:
                slopes = sums[0](sweep, tile)
                for other in sums[1:]:
                    slopes.add_(other(sweep, tile))
                sweep.pull_back(tile, slopes)
        return None, None, *sweep.all_gradients()


class SavedGrid:
    """A grid without its tensors. Autograd frees only saved tensors after backward, and a caller may keep each loss."""

    def __init__(self, grid: Grid) -> None:
        self._settings = (grid.anchors, grid.scorer, None, grid.bound, grid.own_rows, grid.tile_size, grid.half_level)
        self._link, self._tiles, self._is_symmetric = grid.link, grid.tiles, grid.columns is grid.rows

    def restored(self, inputs: Sequence[Tensor]) -> Grid:
        grid = Grid(inputs[0], inputs[0 if self._is_symmetric else 1], *self._settings, link=self._link)
        grid.tiles = self._tiles
        return grid

    def differentiable_gradients(
        self, mask: Mask, compute: Callable[..., Tensor], inputs: Sequence[Any], others: Sequence[Any], upstream: Tensor
    ) -> list[Tensor | None]:
        """The gradients of ``compute(cells, *others)`` for the grid's `inputs` and then `others`, as a graph.

        This is what `create_graph=True` asks for. It holds the whole matrix.
        """
        # An alias of each gives partial derivatives, although one may have been computed from another.
        aliases: list[Any] = [x if x is None else x.view_as(x) for x in (*inputs, *others)]
        rows, columns, *parameters = aliases[: len(inputs)]
        grid = replace(self.restored(inputs), rows=rows, columns=columns)
        grid.bias = None if grid.half_level is None else -grid.half_level  # as in the tiles
        if (scorer := grid.scorer) is not None:
            named = dict(zip(dict(scorer.named_parameters()), parameters, strict=True))
            grid.scorer = lambda *sides: functional_call(scorer, named, sides)
        value = compute(DenseCells(grid, mask), *aliases[len(inputs) :])
        is_wanted = [x is not None and x.requires_grad for x in aliases]
        wanted = [x for x, want in zip(aliases, is_wanted, strict=True) if want]
        found = iter(torch.autograd.grad(value, wanted, upstream, create_graph=True, allow_unused=True))
        return [next(found) if want else None for want in is_wanted]


def own_autograd() -> Any:
    """For a graph that is made and used at once, which a caller's activation checkpointing must not see."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
