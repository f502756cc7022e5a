"""Kraskov, Stögbauer and Grassberger's first estimator, for numbers, categories and mixtures of the two.

A category or a point mass is a stratum of its own, and neighbours never cross from one stratum to another. That
gives Ross's (2014) estimator for a category against a number, and that of Gao et al. (2017) for point masses.
With a third variable it is Frenzel and Pompe's (2007).
"""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import digamma, ndtri

from mirepr.estimation.columns import Column, codes_of_rows
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Observations, Values, Variable, stream
from mirepr.objectives import Estimate

# Trees search more dimensions than this no faster than a scan, and neighbours there say little.
MAX_COLUMNS = 100
# Coordinates are multiples of this, so that every distance is exact, wherever its stratum lies.
_GRID = 2.0**-28
# No two normal scores are this far apart. Strata lie further apart still.
_WHOLE_STRATUM, _BETWEEN_STRATA = 12.0, 32.0
# Neighbours err together, so the estimate varies about this much more than a mean of independent values would.
_SHARED_ERROR = 1.25
# With fewer rows than this, in all or to a category, five neighbours would blur too much. With many, three
# are steady enough, and quicker.
_FEW_ROWS, _MANY_ROWS = 100, 50_000
# Starting threads takes longer than searching for fewer rows than this.
ROWS_FOR_THREADS = 5000
_QUICK_TREE = {"leafsize": 16, "balanced_tree": False, "compact_nodes": False}


class _Placed(NamedTuple):
    """Some columns of the sample's rows, followed by those of any new rows."""

    strata: list[np.ndarray]
    coordinates: list[np.ndarray]
    is_free: np.ndarray  # whether a row has any value that is not a category or a point mass


def ksg(data: Observations, seed: int, *, k: int | None = None, as_category: int | None = None) -> Finding:
    """On normal scores. With `as_category`, each distinct row of that side (0 or 1) is a category, in no order."""
    n = len(data)
    if k is not None and not (isinstance(k, int | np.integer) and 1 <= k < n):
        raise ValueError(f"k must be from 1 to {n - 1}, got {k!r}")
    width = sum(len(side.columns) for index, side in enumerate(data.variables) if index != as_category)
    if width > MAX_COLUMNS:
        raise ValueError(f"ksg takes up to {MAX_COLUMNS} columns in all, got {width}")
    # A row that is alone in its pair of strata reads high. So only one side's categories are all strata, and any
    # other value needs enough rows to share about four with each of those.
    strata = [
        len(side.class_counts) if i == as_category else _categories(side) for i, side in enumerate(data.variables)
    ]
    keeps_categories = int(strata[1] > strata[0]) if as_category is None else as_category
    least = max(2 * math.sqrt(n), 4 * strata[keeps_categories]) * math.prod(strata[2:])
    cells = strata[keeps_categories] * math.prod(strata[2:])
    neighbours = k or (5 if _FEW_ROWS <= n / cells < _MANY_ROWS else 3)

    def placed(values: Sequence[Values | None]) -> list[_Placed]:
        random = stream(seed, "ties")
        return [
            _as_category(side, new)
            if index == as_category or not side.columns
            else _joined(_columns(side, new, least, random, keeps_categories=index in (keeps_categories, 2)))
            for index, (side, new) in enumerate(zip(data.variables, values, strict=False))
        ]

    def gain() -> float:
        # Twice the neighbours see what half the rows would, but no more within a category of few rows.
        return 2 * (mi - float(_pointwise(own, n, min(2 * neighbours, n - 1)).mean())) + (max(strata) + 3) / n

    def pmi(*values: Values) -> np.ndarray:
        # No mean over rows smooths a single pair's value, so it takes more neighbours.
        return _pointwise(placed(values), n, max(neighbours, math.isqrt(n) // 2))

    own = placed([None] * 3)
    values = _pointwise(own, n, neighbours)
    mi, stderr = float(values.mean()), _SHARED_ERROR * float(values.std()) / math.sqrt(n)
    excess = min(cells / n, max(0, mi) / 10)  # the outermost rows of each category read high
    return Finding(Estimate(mi, float(digamma(n) - digamma(neighbours))), stderr, pmi, gain, excess)


def _categories(side: Variable) -> int:
    """The number of combinations of a side's categories."""
    codes = [column.codes for column in side.columns if column.is_category]
    return int(codes_of_rows(codes).max()) + 1 if codes else 1


def _as_category(side: Variable, values: Values | None) -> _Placed:
    classes = side.classes if values is None else np.r_[side.classes, side.classes_of(values)]
    return _Placed([classes], [], np.zeros(len(classes), bool))


def _columns(
    side: Variable, values: Values | None, least: float, random: np.random.Generator, *, keeps_categories: bool
) -> list[_Placed]:
    found = []
    for column, new in zip(side.columns, side.used(values) if values else [None] * len(side.columns), strict=True):
        is_stratum = (column.counts >= least) | (column.is_category and keeps_categories)
        codes = column.codes if new is None else np.r_[column.codes, column.code(new)]
        if is_stratum.all():
            found.append(_Placed([codes], [], np.zeros(len(codes), bool)))
            continue
        scores = _untied_scores(column, random)
        scores = scores if new is None else np.r_[scores, _on_grid(column.scores(new))]
        is_free = ~np.append(is_stratum, False)[codes]
        strata = [np.where(is_free, -1, codes)] if is_stratum.any() else []
        found.append(_Placed(strata, [scores * is_free], is_free))
    return found


def _untied_scores(column: Column, random: np.random.Generator) -> np.ndarray:
    """Normal scores in which ties take their ranks at random. Left as small clumps, they would read high."""
    ranks = column.codes
    if len(column.levels) < len(column):
        ranks = np.empty_like(column.codes)
        ranks[np.argsort(column.codes + random.random(len(column)))] = np.arange(len(column))
    return _scores_of_ranks(len(ranks))[ranks]


@lru_cache(maxsize=1)  # a table's columns all have the same
def _scores_of_ranks(n: int) -> np.ndarray:
    return _on_grid(ndtri((np.arange(n) + 0.5) / n))


def _on_grid(scores: np.ndarray) -> np.ndarray:
    return np.round(scores / _GRID) * _GRID


def _joined(parts: Sequence[_Placed]) -> _Placed:
    strata = [each for part in parts for each in part.strata]
    coordinates = [each for part in parts for each in part.coordinates]
    return _Placed(strata, coordinates, np.logical_or.reduce([part.is_free for part in parts]))


def _pointwise(sides: list[_Placed], n: int, k: int) -> np.ndarray:
    """For each new row against the first n, or, if there are no new rows, for each row against the others."""
    x, y, *given = sides
    joint = _Space(_joined(sides), n)
    rows = joint.asked()
    others = joint.others_in_stratum(rows)
    neighbours = np.minimum(k, others)
    is_near = joint.is_free[rows] & (others > 0)
    radii = np.full(len(rows), _WHOLE_STRATUM)
    if is_near.any():
        radii[is_near] = joint.distances(rows[is_near], neighbours[is_near]) - _GRID / 2
    in_x, in_y = (_Space(_joined([side, *given]), n).others_within(rows, radii) for side in (x, y))
    in_given = _Space(given[0], n).others_within(rows, radii) if given else n - joint.own
    psi = _digamma_of_one_more(n)
    values = np.empty(len(rows))
    values[rows - rows.min()] = psi[np.where(is_near, neighbours - 1, others)] + psi[in_given] - psi[in_x] - psi[in_y]
    return values


def _digamma_of_one_more(n: int) -> np.ndarray:
    return np.r_[0, (1 / np.arange(1, n + 1)).cumsum()] - np.euler_gamma


def _within_on_line(line: np.ndarray, centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
    order, within = np.argsort(centres), np.empty(len(centres), np.int64)  # searches in order are far quicker
    centres, radii = centres[order], radii[order]
    within[order] = line.searchsorted(centres + radii, "right") - line.searchsorted(centres - radii)
    return within


class _Space:
    """The first n rows of some columns, to search by the largest difference in any one of them."""

    def __init__(self, placed: _Placed, n: int) -> None:
        self.n, self.is_free = n, placed.is_free
        is_alone = threading.current_thread() is threading.main_thread()  # and not one of a table's many searches
        self.workers = torch.get_num_threads() if is_alone and n >= ROWS_FOR_THREADS else 1
        self.own = int(len(placed.is_free) == n)  # a row of the sample finds itself too
        self.strata = codes_of_rows(placed.strata) if placed.strata else np.zeros(len(placed.is_free), np.int64)
        self.points = np.column_stack(placed.coordinates or [np.zeros(len(self.strata))])
        self.points[:, 0] += _BETWEEN_STRATA * self.strata
        self.tree = KDTree(self.points[:n], **_QUICK_TREE) if len(placed.coordinates) > 1 else None

    def asked(self) -> np.ndarray:
        """The rows to score, in an order that keeps neighbours together, which halves the time."""
        if not self.own:
            return np.arange(self.n, len(self.points))
        return np.argsort(self.points[:, 0]) if self.tree is None else self.tree.indices

    def others_in_stratum(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self.strata[: self.n], minlength=self.strata.max() + 1)[self.strata[rows]] - self.own

    def distances(self, rows: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        """From each row to that many-th of its neighbours."""
        wanted, most = neighbours + self.own, int(neighbours.max()) + self.own
        if self.tree is not None:
            nearest = self.tree.query(self.points[rows], range(1, most + 1), p=np.inf, workers=self.workers)[0]
            return nearest[np.arange(len(rows)), wanted - 1]
        # On a line, the nearest rows are a run of the sorted ones.
        line = np.pad(np.sort(self.points[: self.n, 0]), most, constant_values=(-np.inf, np.inf))
        centres, best = self.points[rows, 0], np.full(len(rows), np.inf)
        place = line.searchsorted(centres)
        for before in range(most + 1):
            start = place - np.minimum(before, wanted)
            np.minimum(best, np.maximum(centres - line[start], line[start + wanted - 1] - centres), out=best)
        return best

    def others_within(self, rows: np.ndarray, radii: np.ndarray) -> np.ndarray:
        counts = self.others_in_stratum(rows)
        if (is_part := self.is_free[rows] & (radii < _WHOLE_STRATUM)).any():
            points, radii = self.points[rows[is_part]], radii[is_part].clip(min=0)
            if self.tree is not None:
                within = self.tree.query_ball_point(points, radii, p=np.inf, return_length=True, workers=self.workers)
            else:
                within = _within_on_line(np.sort(self.points[: self.n, 0]), points[:, 0], radii)
            counts[is_part] = within - self.own
        return counts
