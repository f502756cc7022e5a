"""One column's values as ranks, so that neither its scale nor the names of its categories matter."""

import math
import zlib
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import ndtri

# A column with this few values is discrete, however few its rows.
FEW_VALUES = 20
# So is one in which at most this share of the rows have a value of their own.
_MOST_UNREPEATED = 0.1
# In robust SDs. The linear view keeps a Gaussian's tails as they are, and tames heavier ones.
_LINEAR_LIMIT = 8.0


class Column:
    """Numbers, whose levels are sorted, or categories, whose levels come in an order that means nothing.

    Attributes:
        levels: The distinct values.
        codes: The index of each row's level.
        counts: The number of rows at each level.
    """

    def __init__(self, values: np.ndarray) -> None:
        self.is_category = values.dtype.kind in "OU"
        # Hashing is quicker than sorting only where values repeat.
        if self.is_category or len(pd.unique(values[:1000])) < min(len(values), 1000) / 2:
            self.codes, self.levels = pd.factorize(values, sort=not self.is_category)
        else:
            self.levels, self.codes = np.unique(values, return_inverse=True)
        if self.is_category:
            # Their spelling must not matter, and the order in which they first appear would give away a row's place.
            places = np.random.default_rng(zlib.crc32(self.codes.data)).permutation(len(self.levels))
            self.codes, self.levels = places[self.codes], self.levels[np.argsort(places)]
        else:
            self.levels = self.levels.astype(np.float64)
        self.counts = np.bincount(self.codes)

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def is_discrete(self) -> bool:
        return self.is_category or is_discrete(self.counts)

    @cached_property
    def signature(self) -> int:
        """A number that depends on the ranks alone. It gives columns an order that their names do not."""
        return zlib.crc32(np.ascontiguousarray(self.codes).data)

    @cached_property
    def level_scores(self) -> np.ndarray:
        """For each level, the standard normal value of the same rank."""
        return ndtri((self.counts.cumsum() - self.counts / 2) / len(self))

    def code(self, values: np.ndarray) -> np.ndarray:
        """The index of each value's level, or −1 for a new one."""
        if (values.dtype.kind in "OU") != self.is_category:
            raise ValueError("a column held text when it was estimated and holds numbers now, or the reverse")
        return pd.Index(self.levels).get_indexer(values if self.is_category else values.astype(np.float64))

    def scores(self, values: np.ndarray | None = None) -> np.ndarray:
        """The normal scores of new values, or of the column's own."""
        if values is None:
            return self.level_scores[self.codes]
        if self.is_category:
            return np.append(self.level_scores, 0)[self.code(values)]
        return np.interp(values.astype(np.float64), self.levels, self.level_scores)

    def linear(self, values: np.ndarray | None = None) -> np.ndarray:
        """New values, or the column's own, centred and scaled."""
        if self.is_category:
            return self.scores(values)
        centre, scale = self._centre_and_scale
        values = self.levels[self.codes] if values is None else values.astype(np.float64)
        return ((values - centre) / scale).clip(-_LINEAR_LIMIT, _LINEAR_LIMIT)

    @cached_property
    def _centre_and_scale(self) -> tuple[float, float]:
        values = self.levels[self.codes]
        centre = np.median(values)
        distances = np.abs(values - centre)
        return centre, np.median(distances[distances > 0]) / ndtri(0.75)


def is_discrete(counts: np.ndarray) -> bool:
    """Whether values that occur this many times each are few, or nearly all of them repeat."""
    singles = np.count_nonzero(counts == 1)
    return len(counts) <= FEW_VALUES or bool(singles <= min(_MOST_UNREPEATED * counts.sum(), len(counts) / 2))


def codes_of_rows(columns: list[np.ndarray]) -> np.ndarray:
    """From columns of integers from −1 up, one integer per row, from 0 up, that is equal where the rows are."""
    cells, size = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        levels = int(column.max()) + 2
        if size * levels >= 2**62:
            cells, size = pd.factorize(cells)[0], len(cells)
        cells *= levels
        cells += column
        cells += 1
        size *= levels
    if size <= 2 * len(cells):  # few enough cells to count, which is quicker than hashing
        return ((np.bincount(cells) > 0).cumsum() - 1)[cells]
    return pd.factorize(cells)[0]


def entropy_error(counts: np.ndarray) -> float:
    """About how far an entropy from these counts may fall short, for values that the rows have not shown.

    The share of rows with a value of their own is the chance of a new value (Good 1953). The fewer values that
    occur twice beside those, the more new ones there are to share it (Chao 1984).
    """
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return float(once / counts.sum() * math.log1p(once / (2 * twice + 1)))
