"""Sums over a grid that exists only a tile at a time, and over every rank's share of it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mirepr.pairs import logsumexp, sums
from mirepr.pairs.dense import Pointwise
from mirepr.pairs.distributed import logsumexp_over_ranks, sum_over_ranks
from mirepr.pairs.grid import Anchors, Grid
from mirepr.pairs.kernels import gram
from mirepr.pairs.masks import Mask


class TiledCells:
    """The cells of a grid that a mask keeps."""

    def __init__(self, grid: Grid, mask: Mask) -> None:
        self.grid, self.mask = grid, mask
        level = None if grid.half_level is None else grid.half_level.float()
        self._shift = _added(grid.bias, level)  # what the tiles' scores lack

    def count_by_anchor(self) -> Tensor:
        counts = sums.count_by_anchor(self.grid, self.mask)
        return sum_over_ranks(counts) if self.grid.own_rows else counts

    def total(self, function: Pointwise, offset: Tensor | None, *arguments: Tensor) -> tuple[Tensor, int]:
        total = sums.total(self.grid, self.mask, function, _added(offset, self._shift), *arguments)
        return sum_over_ranks(total) if self.grid.own_rows else total, 1

    def logsumexp_by_anchor(self) -> Tensor:
        logs = self._over_ranks(logsumexp.logsumexp_by_anchor(self.grid, self.mask))
        return logs if self._shift is None else logs + self._shift

    def log_sums(self, powers: Sequence[float]) -> tuple[Sequence[Tensor], int]:
        shift = self._shift
        logs = self._over_ranks(logsumexp.log_sums(self.grid, self.mask, powers)).to(self.grid.rows.dtype).unbind()
        return logs if shift is None else [x + power * shift for x, power in zip(logs, powers, strict=True)], 1

    @property
    def has_closed_form(self) -> bool:
        """Whether `total_of_power` applies, and is cheaper than tiles."""
        grid = self.grid
        is_tall = min(len(grid.rows), len(grid.columns)) > grid.rows.shape[1]
        return is_tall and not (grid.scorer or grid.link or self.mask.depends_on_data)

    def total_of_power(self, power: int, offset: Tensor | None) -> tuple[Tensor, int]:
        """Σ score from the sums of the rows and of the columns, or Σ score² from two D × D Gram matrices."""
        rows, columns = self.grid.rows, self.grid.columns
        if (offset := _added(offset, self.grid.bias)) is not None:
            rows = torch.cat([rows, offset.expand(len(rows), 1)], dim=1)
            columns = torch.cat([columns, columns.new_ones(len(columns), 1)], dim=1)
        of_rows = rows.sum(0) if power == 1 else gram(rows)
        of_columns = of_rows if columns is rows else columns.sum(0) if power == 1 else gram(columns)
        skipped = sum((x if power == 1 else x.square()).sum() for x in self._skipped(rows, columns))
        return (of_rows * of_columns).sum() - skipped, 2 if self.grid.anchors is Anchors.ROWS_THEN_COLUMNS else 1

    def _skipped(self, rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
        """The scores on each diagonal that the mask leaves out."""
        for offset in self.mask.skipped_diagonals:
            row, column = max(0, -offset), max(0, offset)
            length = min(len(rows) - row, len(columns) - column)
            yield (rows[row : row + length] * columns[column : column + length]).sum(1)

    def _over_ranks(self, logs: Tensor) -> Tensor:
        return logsumexp_over_ranks(logs) if self.grid.own_rows else logs


def _added(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second
