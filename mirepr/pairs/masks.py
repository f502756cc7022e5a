"""Which cells of a grid belong to a set of pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mirepr.pairs.grid import Tile
from mirepr.pairs.kernels import inner_products

# One integer per row and one per column: ids, labels or view numbers.
Key = tuple[Tensor, Tensor]


class Guide(NamedTuple):
    """Another model's embeddings. A cell whose inner product in them is above its row's limit is left out."""

    rows: Tensor
    columns: Tensor
    limits: Tensor


class TileMask(NamedTuple):
    """The cells of one tile that are left out."""

    diagonals: list[int]
    cells: Tensor | None

    @property
    def keeps_all(self) -> bool:
        return not self.diagonals and self.cells is None

    def fill_(self, values: Tensor, value: float) -> Tensor:
        for offset in self.diagonals:
            values.diagonal(offset).fill_(value)
        return values if self.cells is None else values.masked_fill_(self.cells, value)

    def filled(self, values: Tensor, value: float) -> Tensor:
        return values if self.keeps_all else self.fill_(values.clone(), value)


@dataclass
class Mask:
    """Keeps the cells off `skipped_diagonals` whose keys differ in `differ` and agree in `agree`."""

    skipped_diagonals: Sequence[int] = ()  # as column less row
    differ: Sequence[Key] = ()
    agree: Sequence[Key] = ()
    guide: Guide | None = None

    @property
    def depends_on_data(self) -> bool:
        return len(self.differ) + len(self.agree) > 0 or self.guide is not None

    def within(self, tile: Tile) -> TileMask:
        rows, columns = tile.rows, tile.columns
        diagonals = [
            offset - (columns.start - rows.start)
            for offset in self.skipped_diagonals
            if columns.start - rows.stop < offset < columns.stop - rows.start
        ]
        return TileMask(diagonals, _any(self._left_out_by_data(rows, columns)))

    def left_out(self, scores: Tensor) -> Tensor:
        """The cells of the whole matrix that are not kept."""
        (height, width), device = scores.shape, scores.device
        parts = self._left_out_by_data(slice(None), slice(None))
        if list(self.skipped_diagonals) == [0]:
            parts.append(torch.eye(height, width, dtype=torch.bool, device=device))
        elif self.skipped_diagonals:
            offsets = torch.arange(width, device=device) - torch.arange(height, device=device)[:, None]
            parts += [offsets == offset for offset in self.skipped_diagonals]
        found = _any(parts)
        return torch.zeros_like(scores, dtype=torch.bool) if found is None else found

    def _left_out_by_data(self, rows: slice, columns: slice) -> list[Tensor]:
        parts = [x[rows, None] == y[columns] for x, y in self.differ]
        parts += [x[rows, None] != y[columns] for x, y in self.agree]
        if (guide := self.guide) is not None:
            x, y = guide.rows[rows], guide.columns[columns]
            similarities = x @ y.T if torch.compiler.is_compiling() else inner_products(x, y)
            parts.append(similarities > guide.limits[rows, None])
        return parts


def _any(parts: list[Tensor]) -> Tensor | None:
    for part in parts[1:]:
        parts[0] = parts[0] | part
    return parts[0] if parts else None
