"""Samples as the estimators take them: free of scale, of constant columns, and of the columns' names and order."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mirepr.estimation.columns import Column, codes_of_rows

# New rows of a variable, as an array for each column.
Values = Sequence[np.ndarray]

_MAX_INDICATORS = 1024
# A value of a continuous column is a point mass if this share of the rows have it.
_POINT_MASS = 0.05


class Views(NamedTuple):
    """Rows of one variable, in each of the forms that a learned method may want."""

    scores: Tensor  # normal scores, which no increasing map of a column changes
    linear: Tensor  # centred and scaled
    indicators: Tensor  # true or false, for each value that may be a category
    classes: Tensor  # equal where whole rows are, and −1 for a new row

    def select(self, rows: np.ndarray | slice) -> "Views":
        return Views(*(view[rows] for view in self))

    @property
    def with_indicators(self) -> Tensor:
        return torch.cat([self.scores, 2 * self.indicators.double()], dim=1)


class Variable:
    """What one side's own values say about how to encode it. It knows nothing of the other side."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.all_columns = list(columns)
        self._used = [index for index, column in enumerate(columns) if len(column.levels) > 1]
        if len(self._used) > 1:
            self._used.sort(key=lambda index: columns[index].signature)
        self.columns = [columns[index] for index in self._used]

    def __len__(self) -> int:
        return len(self.all_columns[0])

    def select(self, rows: np.ndarray) -> "Variable":
        return Variable([Column(values) for values in self.values(rows)])

    def values(self, rows: np.ndarray) -> Values:
        return [column.levels[column.codes[rows]] for column in self.all_columns]

    def used(self, values: Values) -> list[np.ndarray]:
        """Of new values, those that belong to each of `columns`."""
        return [values[index] for index in self._used]

    @cached_property
    def classes(self) -> np.ndarray:
        """For each row, a number from 0 up that is equal where whole rows are."""
        columns = self.columns or self.all_columns
        return columns[0].codes if len(columns) == 1 else codes_of_rows([column.codes for column in columns])

    @cached_property
    def class_counts(self) -> np.ndarray:
        return self.columns[0].counts if len(self.columns) == 1 else np.bincount(self.classes)

    def classes_of(self, values: Values | None) -> np.ndarray:
        """The class of each new row, or −1 if no row was like it."""
        if values is None:
            return self.classes
        codes = [np.r_[column.codes, column.code(x)] for column, x in zip(self.all_columns, values, strict=True)]
        cells = codes_of_rows(codes)
        class_of_cell = np.full(cells.max() + 1, -1)
        class_of_cell[cells[: len(self)]] = self.classes
        return class_of_cell[cells[len(self) :]]

    def scores(self, values: Values | None = None) -> np.ndarray:
        """The normal scores of new rows, or of the variable's own."""
        return np.column_stack([column.scores(x) for column, x in self._with(values)])

    def numbers(self, values: Values | None = None) -> np.ndarray:
        """For linear methods: the normal scores, and indicators if there are categories, which have no order."""
        if any(column.is_category and len(column.levels) > 2 for column in self.columns):
            return self.encode(values).with_indicators.numpy()
        return self.scores(values)

    def encode(self, values: Values | None = None) -> Views:
        """New rows, or the variable's own."""
        given = self._with(values)
        indicators = [np.empty((len(self if values is None else values[0]), 0), bool)]
        for index, levels in self.indicated.items():
            column, x = given[index]
            indicators.append((column.codes if x is None else column.code(x))[:, None] == levels)
        linear = np.column_stack([column.linear(x) for column, x in given])
        return Views(*map(torch.tensor, (self.scores(values), linear, np.hstack(indicators), self.classes_of(values))))

    @cached_property
    def indicated(self) -> dict[int, np.ndarray]:
        """By the index of a column, its levels that get an indicator: categories, discrete values and point masses."""
        found, partitions, room = {}, set(), _MAX_INDICATORS
        # Categories come first, since nothing else describes them.
        for index, column in sorted(enumerate(self.columns), key=lambda x: (not x[1].is_category, len(x[1].levels))):
            is_wanted = column.is_category or (column.is_discrete and len(column.levels) <= len(column) / 4)
            levels = np.flatnonzero(column.counts >= (2 if is_wanted else max(5, _POINT_MASS * len(column))))
            if len(column.levels) == 2 or not len(levels) or (len(levels) > room and not column.is_category):
                continue
            # Categories that are written as several numbers each divide the rows alike in every column.
            if (partition := zlib.crc32(pd.factorize(column.codes)[0].data)) not in partitions:
                partitions.add(partition)
                found[index] = levels[np.argsort(-column.counts[levels], kind="stable")[:room]]
                room -= len(found[index])
        return found

    def _with(self, values: Values | None) -> list[tuple[Column, np.ndarray | None]]:
        given = [None] * len(self.columns) if values is None else self.used(values)
        return list(zip(self.columns, given, strict=True))


@dataclass(frozen=True)
class Observations:
    """The variables of one question, row for row."""

    x: Variable
    y: Variable
    given: Variable | None = None
    groups: np.ndarray | None = None  # from 0 up; rows of one group are not independent
    # Where the groups are blocks of a series: the number of rows over which its dependence fades.
    memory: int = 0

    def __len__(self) -> int:
        return len(self.x)

    @property
    def variables(self) -> list[Variable]:
        return [self.x, self.y] if self.given is None else [self.x, self.y, self.given]

    @property
    def group_count(self) -> int:
        return len(self) if self.groups is None else int(self.groups.max()) + 1

    @property
    def independent_rows(self) -> float:
        """About how many independent rows these are worth, at the least."""
        return len(self) / self.memory if self.memory else self.group_count

    def select(self, rows: np.ndarray) -> "Observations":
        groups = None if self.groups is None else pd.factorize(self.groups[rows])[0]
        given = None if self.given is None else self.given.select(rows)
        given = given if given and given.columns else None
        return replace(self, x=self.x.select(rows), y=self.y.select(rows), given=given, groups=groups)


@dataclass(frozen=True)
class Sample:
    """Encoded rows, for the learned methods."""

    x: Views
    y: Views
    ids: Tensor | None  # rows with equal ids are not each other's negatives

    def __len__(self) -> int:
        return len(self.x.scores)

    def select(self, rows: np.ndarray | slice) -> "Sample":
        return Sample(self.x.select(rows), self.y.select(rows), None if self.ids is None else self.ids[rows])


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Random numbers for one purpose. A caller may have drawn the data from `default_rng(seed)`, so these differ."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()),)))
