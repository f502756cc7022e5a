"""Sums over pairs that are given one by one, as a miner gives them."""

from collections.abc import Sequence

from torch import Tensor

from mirepr.pairs.dense import Pointwise
from mirepr.pairs.grid import Grid
from mirepr.pairs.kernels import LOG_ZERO


class ListedCells:
    """The cells at (rows[i], columns[i]) of a grid whose rows are the anchors. Each counts as often as listed."""

    def __init__(self, grid: Grid, rows: Tensor, columns: Tensor) -> None:
        self.grid, self._anchors = grid, rows
        self._scores = grid.matrix()[rows, columns]

    def count_by_anchor(self) -> Tensor:
        return self._sum_by_anchor(self._scores.new_ones(len(self._scores)))

    def total(self, function: Pointwise, offset: Tensor | None, *arguments: Tensor) -> tuple[Tensor, int]:
        scores = self._scores if offset is None else self._scores + offset
        return function(scores, *(x[self._anchors] if x.ndim else x for x in arguments)).sum(), 1

    def logsumexp_by_anchor(self, power: float = 1) -> Tensor:
        scores = self._scores * power
        peaks = scores.new_full((self.grid.anchor_count,), LOG_ZERO)
        peaks = peaks.scatter_reduce(0, self._anchors, scores.detach(), "amax")
        sums = self._sum_by_anchor((scores - peaks[self._anchors]).exp())
        return sums.masked_fill(sums == 0, 1).log() + peaks

    def log_sums(self, powers: Sequence[float]) -> tuple[Sequence[Tensor], int]:
        return [self.logsumexp_by_anchor(power).logsumexp(0) for power in powers], 1

    def _sum_by_anchor(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.grid.anchor_count).index_add(0, self._anchors, values)
