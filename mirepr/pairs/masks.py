"""Which cells of a grid belong to a set of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from mirepr.pairs.grid import Tile

# One integer per row and one per column: ids, labels or view numbers.
Key = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Mask:
    """Keeps the cells off `skipped_diagonals` whose keys differ in `differ` and agree in `agree`."""

    skipped_diagonals: Sequence[int] = ()  # as column less row
    differ: Sequence[Key] = ()
    agree: Sequence[Key] = ()

    @property
    def has_keys(self) -> bool:
        return bool(self.differ or self.agree)

    @property
    def keeps_all(self) -> bool:
        return not (self.skipped_diagonals or self.has_keys)

    def within(self, tile: Tile) -> "Mask":
        rows, columns = tile.rows, tile.columns
        diagonals = [
            offset - (columns.start - rows.start)
            for offset in self.skipped_diagonals
            if columns.start - rows.stop < offset < columns.stop - rows.start
        ]
        differ, agree = ([(x[rows], y[columns]) for x, y in keys] for keys in (self.differ, self.agree))
        return Mask(diagonals, differ, agree)

    def fill_(self, values: Tensor, value: float) -> Tensor:
        """Writes `value` to the cells that are not kept."""
        for offset in self.skipped_diagonals:
            values.diagonal(offset).fill_(value)
        left_out = [x[:, None] == y for x, y in self.differ] + [x[:, None] != y for x, y in self.agree]
        return values.masked_fill_(reduce(torch.logical_or, left_out), value) if left_out else values
