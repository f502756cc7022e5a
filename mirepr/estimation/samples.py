"""Samples as the estimators take them: free of scale, of constant columns and of copied rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from mirepr.arrays import as_numpy

MAX_COLUMNS = 20_000
# A column with this few values is discrete, even if they are not whole numbers.
FEW_VALUES = 20
_MAX_INDICATORS = 1024
# In robust SDs. The linear view keeps a Gaussian's tails as they are, and tames heavier ones.
_LINEAR_LIMIT = 8.0


def as_columns(values: Any, name: str) -> np.ndarray:
    """Rows of finite numbers, or of text."""
    array = as_numpy(values)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), got {array.shape}")
    array = array.reshape(len(array), -1)
    if array.shape[1] > MAX_COLUMNS:
        raise ValueError(f"{name} has {array.shape[1]:,} columns, and the limit is {MAX_COLUMNS:,}: embed it first")
    if array.dtype.kind == "O":
        array = np.where(np.equal(array, None), np.nan, array)  # type: ignore[call-overload]
        is_missing, array = array != array, np.array(array.tolist())
    elif array.dtype.kind not in "buifUS":
        raise ValueError(f"{name} must hold real numbers or text, got {array.dtype}")
    else:
        is_missing = np.zeros_like(array, bool)
    if (is_missing := is_missing | (array.dtype.kind == "f" and ~np.isfinite(array))).any():
        row, column = np.argwhere(is_missing)[0]
        raise ValueError(f"{name} has NaN, infinity or no value in row {row}, column {column} (from 0)")
    return array.astype(str) if array.dtype.kind == "S" else array


class _Column:
    def __init__(self, values: np.ndarray) -> None:
        try:  # a column of numbers becomes text in an array that has text elsewhere
            self.is_text, values = False, values.astype(np.float64)
        except ValueError:
            self.is_text = True
        self.levels, self.codes, self.counts = np.unique(values, return_inverse=True, return_counts=True)
        self.is_whole = self.is_text or not (self.levels % 1).any()
        self.is_discrete = self.is_whole or len(self.levels) <= FEW_VALUES
        self.level_scores = ndtri((self.counts.cumsum() - self.counts / 2) / len(values))
        if not self.is_text:
            self.centre = np.median(values)
            distances = np.abs(values - self.centre)
            self.scale = np.median(distances[distances > 0]) / ndtri(0.75) if distances.any() else 1.0

    def code(self, values: np.ndarray) -> np.ndarray:
        """The index of each value's level, or −1 for a new one."""
        values = values.astype(str if self.is_text else np.float64)
        found = self.levels.searchsorted(values).clip(max=len(self.levels) - 1)
        return np.where(self.levels[found] == values, found, -1)

    def score(self, values: np.ndarray) -> np.ndarray:
        """The standard normal value of the same rank."""
        if self.is_text:
            return np.append(self.level_scores, 0)[self.code(values)]
        return np.interp(values.astype(np.float64), self.levels, self.level_scores)

    def linear(self, values: np.ndarray) -> np.ndarray:
        if self.is_text:
            return self.score(values)
        return ((values.astype(np.float64) - self.centre) / self.scale).clip(-_LINEAR_LIMIT, _LINEAR_LIMIT)


class Views(NamedTuple):
    """Rows of one variable, in each of the forms that an estimator may want."""

    scores: Tensor  # normal scores, which no increasing map of a column changes
    linear: Tensor  # centred and scaled
    indicators: Tensor  # one-hot, for the columns that may be categories
    codes: Tensor  # of each column's value

    def select(self, rows: np.ndarray | slice) -> "Views":
        return Views(*(view[rows] for view in self))

    @property
    def with_indicators(self) -> Tensor:
        return torch.cat([self.scores, self.indicators], dim=1)


class Variable:
    """What one side's own values say about how to encode it. It knows nothing of the other side."""

    def __init__(self, values: np.ndarray, name: str) -> None:
        self.name, self.rows = name, len(values)
        self.all_columns = [_Column(column) for column in values.T]
        self.columns = {index: column for index, column in enumerate(self.all_columns) if len(column.levels) > 1}
        categories = {
            index: len(column.levels)
            for index, column in self.columns.items()
            if column.is_discrete and 2 < len(column.levels) <= len(values) / 4
        }
        self._categories = categories if sum(categories.values()) <= _MAX_INDICATORS else {}

    @cached_property
    def row_codes(self) -> np.ndarray:
        """Equal where whole rows are."""
        return codes_of_rows([column.codes for column in self.all_columns])

    def encode(self, values: np.ndarray) -> Views:
        if values.shape[1] != len(self.all_columns):
            raise ValueError(f"{self.name} must have {len(self.all_columns)} columns, got shape {values.shape}")

        def stacked(parts: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.column_stack([np.empty((len(values), 0), np.int64), *parts]))

        given = [(column, values[:, index]) for index, column in self.columns.items()]
        indicators = [self.columns[i].code(values[:, i])[:, None] == np.arange(n) for i, n in self._categories.items()]
        return Views(
            stacked([column.score(x) for column, x in given]).double(),
            stacked([column.linear(x) for column, x in given]).double(),
            stacked(indicators).double() * 2,
            stacked([column.code(x) for column, x in given]),
        )


def codes_of_rows(columns: list[np.ndarray]) -> np.ndarray:
    """From columns of integers, one integer per row that is equal where the rows are."""
    rows = np.column_stack(columns) + 1  # a new value's code is −1
    sizes = (rows.max(0) + 1).tolist()
    if math.prod(sizes) <= 2 * len(rows):  # few enough cells to count, which is far quicker than sorting
        cells = np.ravel_multi_index(tuple(rows.T), sizes)
        return (np.bincount(cells) > 0).cumsum()[cells] - 1
    rows = np.ascontiguousarray(rows)
    return np.unique(rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0], return_inverse=True)[1]


def rows_without_copies(x: Variable, y: Variable) -> np.ndarray:
    """Every row, but only one of those that cannot be equal by chance.

    A copy on both sides of a split lets a critic recognise it. Discrete or rounded data repeats by itself, and
    its repeats are evidence. So equal rows are copies if they agree in too many columns, or share a continuous
    value that no other row has, and which rounding does not explain.
    """
    if any(len(column.levels) == x.rows for column in (*x.all_columns, *y.all_columns)):
        return np.arange(x.rows)
    kinds = codes_of_rows([x.row_codes, y.row_codes])
    if not FEW_VALUES < len(repeats := np.bincount(kinds)) < x.rows:
        return np.arange(x.rows)
    first = np.unique(kinds, return_index=True)[1]
    columns, random = [*x.columns.values(), *y.columns.values()], np.random.default_rng(0)
    order, multipliers = random.permutation(x.rows), random.integers(2**63, size=len(columns))
    hashes = sum(column.codes * multiplier for column, multiplier in zip(columns, multipliers, strict=True))
    is_private, log_chance = np.zeros(len(first), bool), np.zeros(len(first))
    for column, multiplier in zip(columns, multipliers, strict=True):
        counts, rest = column.counts[column.codes[first]], hashes - column.codes * multiplier
        if not (column.is_discrete or _repeats_by_rounding(column.codes[order], rest[order])):
            is_private |= counts == repeats
        log_chance += np.log(counts / x.rows)
    is_copied = is_private | (log_chance < np.log(1e-15))
    # Where most repeats are copies, so are those whose rounded values some other row happens to share.
    is_copy = is_copied[kinds] | (is_copied[repeats > 1].mean() > 0.5)
    is_copy[first] = False
    return np.flatnonzero(~is_copy)


def _repeats_by_rounding(codes: np.ndarray, rest: np.ndarray) -> bool:
    """Whether rows that tie in a column agree in the `rest` no more than rows with neighbouring values do."""
    counts, ordered = np.bincount(codes), rest[codes.argsort(kind="stable")]
    ends = counts.cumsum()
    one, twin = ordered[ends - counts], ordered[ends - 1]
    like_below, like_above, like_twin = one[1:-1] == one[:-2], one[1:-1] == one[2:], (one == twin)[1:-1]
    # A sign test. Inside a run of equal neighbours, both readings would agree.
    signs = (like_twin.astype(int) - like_below)[(counts[1:-1] > 1) & ~like_above]
    return bool(like_below.any() and signs.sum() <= 3 * np.sqrt(np.count_nonzero(signs)))


@dataclass(frozen=True)
class Sample:
    x: Views
    y: Views
    ids: Tensor | None  # rows with equal ids are not independent

    def __len__(self) -> int:
        return len(self.x.scores)

    def select(self, rows: np.ndarray | slice) -> "Sample":
        return Sample(self.x.select(rows), self.y.select(rows), None if self.ids is None else self.ids[rows])
