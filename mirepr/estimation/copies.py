"""Telling rows that were copied from rows that are equal by chance.

A copy on both sides of a split lets a model recognise it, and copies are each other's nearest neighbours, so they
pass for dependence. But the repeats of discrete data, of rounded data and of a point mass are evidence.
"""

import numpy as np

from mirepr.estimation.columns import FEW_VALUES, Column, codes_of_rows
from mirepr.estimation.samples import Observations, Variable

# Fewer rows than this that repeat are point masses, or too few copies to matter.
_LEAST_COPIED = 10
# A row that occurs more often than this is a value of the distribution, unless most rows occur just as often.
_MOST_COPIES = 20
# With this many such values, the data is discrete.
_DISCRETE_VALUES = 5


def rows_without_copies(data: Observations, *, is_certain: bool = False) -> np.ndarray | None:
    """The rows to keep, or None for all. If `is_certain`, the caller knows that the repeats are copies."""
    if any(len(column.levels) == len(data) for side in data.variables for column in side.columns):
        return None
    if not is_certain and all(len(side.class_counts) <= FEW_VALUES for side in data.variables):
        return None
    kinds = codes_of_rows([side.classes for side in data.variables])
    repeats = np.bincount(kinds)
    if np.count_nonzero(repeats > 1) < (1 if is_certain else _LEAST_COPIED):
        return None
    usual = np.median(repeats)
    is_even = np.mean(repeats == usual) > 0.8
    is_frequent = repeats > max(_MOST_COPIES, usual if is_even else 0, 3 * usual if is_certain else 0)
    if not is_certain and np.count_nonzero(is_frequent) >= _DISCRETE_VALUES:
        return None
    order, starts = np.argsort(kinds, kind="stable"), repeats.cumsum() - repeats
    if not (is_certain or any(_shows_copies(side, order[starts]) for side in data.variables)):
        return None
    # A point mass was copied as often as the other rows were, and keeps its share.
    quotas = np.where(is_frequent, np.round(repeats / repeats[~is_frequent].mean()), 1)
    return np.sort(order[np.arange(len(data)) < np.repeat(starts + quotas, repeats)])


def _shows_copies(side: Variable, distinct: np.ndarray) -> bool:
    """Whether values that should not repeat do, and only where the whole row repeats."""

    def are_ties_copies(codes: np.ndarray, by_chance: float) -> bool:
        tied, still_tied = (np.count_nonzero(np.bincount(each) > 1) for each in (codes, codes[distinct]))
        plausible = 1.2 * by_chance + 3 * by_chance**0.5
        return tied >= plausible + _LEAST_COPIED and still_tied <= plausible + 0.05 * tied

    if len(side.class_counts) <= FEW_VALUES:
        return False
    if len(side.columns) > 1:
        log_chances = sum(np.log(column.counts / len(side))[column.codes[distinct]] for column in side.columns)
        if np.median(log_chances) + np.log(len(distinct)) < np.log(0.02):
            return are_ties_copies(side.classes, 0)
    numbers = [column for column in side.columns if not column.is_category and len(column.levels) > FEW_VALUES]
    return any(are_ties_copies(column.codes, _ties_from_rounding(column)) for column in numbers)


def _ties_from_rounding(column: Column) -> float:
    """How many levels several rows would share, if the column were rounded to its smallest step."""
    window, levels = 10, column.levels
    occupied = window * np.diff(levels).min() / (levels[window:] - levels[:-window])
    rows_per_step = -np.log1p(-occupied.clip(1e-12, 1 - 1e-12))
    return float(np.mean(1 - rows_per_step / np.expm1(rows_per_step))) * len(levels)
