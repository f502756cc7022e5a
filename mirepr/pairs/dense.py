"""Sums over a grid that is held whole, as an ordinary graph: for small batches, compilers and second derivatives."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mirepr.pairs.grid import Anchors, Grid
from mirepr.pairs.kernels import LOG_ZERO, softplus
from mirepr.pairs.masks import Mask

Pointwise = Callable[..., Tensor]


class DenseCells:
    """The cells of a grid's matrix that a mask keeps."""

    def __init__(self, grid: Grid, mask: Mask) -> None:
        self.grid, self.mask = grid, mask
        self._scores = grid.matrix()
        self._left_out = mask.left_out(self._scores)
        if grid.own_rows is not None:
            of_other_ranks = self._left_out.new_ones(len(grid.rows), 1)
            for span in grid.own_rows:
                of_other_ranks[span.start : span.stop] = False
            self._left_out = self._left_out | of_other_ranks
        # For each side's anchors, the dimension that runs over their candidates.
        self._sides = (1, 0) if grid.anchors is Anchors.ROWS_THEN_COLUMNS else (1,)
        self._held_floored: Tensor | None = None

    def count_by_anchor(self) -> Tensor:
        kept = ~self._left_out
        return _joined([kept.sum(across, dtype=self._scores.dtype) for across in self._sides])

    def total(self, function: Pointwise, offset: Tensor | None, *arguments: Tensor) -> tuple[Tensor, int]:
        if function is softplus:  # which is 0 at the floor, and so needs no mask of its own
            return softplus(self._floored() if offset is None else self._floored() + offset).sum(), len(self._sides)
        scores = self._scores if offset is None else self._scores + offset
        scores = scores.masked_fill(self._left_out, 0)  # the function could overflow on a cell that is left out
        if not any(x.ndim for x in arguments):
            return function(scores, *arguments).masked_fill(self._left_out, 0).sum(), len(self._sides)
        height = scores.shape[0]
        values = function(scores, *(x[:height, None] if x.ndim else x for x in arguments))
        if len(self._sides) == 2:
            values = values + function(scores, *(x[height:] if x.ndim else x for x in arguments))
        return values.masked_fill(self._left_out, 0).sum(), 1

    def logsumexp_by_anchor(self) -> Tensor:
        return _joined([self._floored().logsumexp(across) for across in self._sides])

    def log_sums(self, powers: Sequence[float]) -> tuple[Sequence[Tensor], int]:
        scaled = [self._floored() if power == 1 else self._floored() * power for power in powers]
        return [each.logsumexp((0, 1)) for each in scaled], len(self._sides)

    def _floored(self) -> Tensor:
        if self._held_floored is not None:
            return self._held_floored
        if self.mask.depends_on_data or self.grid.own_rows is not None:
            floored = self._scores.masked_fill(self._left_out, LOG_ZERO)
        else:  # Every anchor keeps a candidate, so no gradient reaches the floor, and backward needs no mask.
            floored = torch.add(self._scores, self._left_out, alpha=LOG_ZERO)
        if floored.requires_grad == self._scores.requires_grad:  # a sum under no_grad must not serve later ones
            self._held_floored = floored
        return floored


def _joined(sides: list[Tensor]) -> Tensor:
    return sides[0] if len(sides) == 1 else torch.cat(sides)
