"""A permutation test of independence, in which nothing is fitted again.

Each side is turned into features by its own values alone, so their correlations can be compared exactly with those
of shuffled rows. The statistic is the most surprising of several chi-squares, from a few smooth features to many.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.stats import random_table

from mirepr.estimation.canonical import principal_axes
from mirepr.estimation.columns import Column, is_discrete
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Observations, Variable, stream

_MOST_CELLS, _BINS = 64, 32
_MOST_LINEAR, _MOST_MULTIPLIED, _WAVES = 64, 6, 24
# Where each row has features of its own, the test takes no more rows than this.
_MOST_ROWS = 10_000
# Shuffling stops once this many shuffles have reached the observed statistic (Besag and Clifford 1991).
_ENOUGH = 25
# Of the test's level, the share that goes to the features. The rest goes to the estimate's own statistic.
_FEATURES_SHARE = 0.8
# With something given, rows change places only within runs of this many that are alike in it.
_ALIKE = 8


class _Features(NamedTuple):
    values: np.ndarray  # of each cell. Over the rows, they are uncorrelated, with mean 0 and variance 1
    cells: np.ndarray  # of each row
    widths: np.ndarray  # the numbers of leading features to try


def p_value(data: Observations, found: Finding, seed: int, smallest: float = 0.001) -> float:
    """The chance of this much dependence if x and y had none, or none beyond what is given."""
    if not (data.x.columns and data.y.columns):
        return 1.0
    random, shuffles = stream(seed, "shuffles"), math.ceil(1 / (smallest * _FEATURES_SHARE)) - 1
    if data.given is not None:
        return _share_as_high(_conditional_statistics(data, random), math.ceil(1 / smallest) - 1)
    result = _share_as_high(_statistics(data, random), shuffles) / _FEATURES_SHARE
    could_gain = result > smallest * _FEATURES_SHARE / (1 - _FEATURES_SHARE)
    if could_gain and found.witness is not None and found.estimate.mi > 2 * found.stderr:
        rows, orders = _shuffles(data, found.witness.rows, random)
        scores = (found.witness.score(rows, order) for order in orders)
        result = min(result, _share_as_high(scores, shuffles) / (1 - _FEATURES_SHARE))
    return min(1.0, result)


def _share_as_high(statistics: Iterator[float], shuffles: int) -> float:
    """The first statistic is the observed one."""
    observed, reached = next(statistics), 0
    for count, statistic in zip(range(1, shuffles + 1), statistics, strict=False):
        reached += not statistic < observed - 1e-7 * abs(observed)
        if reached == _ENOUGH:
            return reached / count
    return (reached + 1) / (shuffles + 1)


def _statistics(data: Observations, random: np.random.Generator) -> Iterator[float]:
    is_table = len(data.x.columns) == len(data.y.columns) == 1
    rows, orders = _shuffles(data, np.arange(len(data)) if is_table else _some_rows(data, random), random)
    x, y = (_features(side, rows, random) for side in (data.x, data.y))
    surprise, x_cells = _surprise(x.widths, y.widths, len(rows)), x.cells[rows]
    if not is_table:
        left = x.values[x_cells].T
        return (surprise(left @ y.values[y.cells[order]]) for order in orders)
    shape = len(x.values), len(y.values)

    def tables() -> Iterator[np.ndarray]:
        for order in orders:
            table = np.bincount(x_cells * shape[1] + y.cells[order], minlength=math.prod(shape)).reshape(shape)
            yield table
            while data.groups is None:  # tables with the same margins are shuffles, at a cost that ignores the rows
                yield from random_table.rvs(table.sum(1), table.sum(0), size=64, random_state=random)

    return (surprise(x.values.T @ table @ y.values) for table in tables())


def _conditional_statistics(data: Observations, random: np.random.Generator) -> Iterator[float]:
    """Of what the given variable leaves of each side's features. It is exact where that variable is discrete."""
    assert data.given is not None
    rows, orders = _shuffles(data, _some_rows(data, random), random)
    x, y, given = (each.values[each.cells[rows]] for each in (_features(side, rows, random) for side in data.variables))
    curves = [np.cos(np.arange(2, 5) * np.pi * _quantiles(c)[c.codes[rows], None]) for c in data.given.columns[:16]]
    known = _orthonormal(np.hstack([given, *curves]))[:, : len(rows) // 5]

    def unexplained(features: np.ndarray) -> np.ndarray:
        return _orthonormal(features - known @ (known.T @ features) / len(rows))

    x, y = (side[:, : max(4, len(variable.columns))] for side, variable in ((x, data.x), (y, data.y)))
    x, y = unexplained(x), unexplained(y)
    # The dependence may change its sign with what is given.
    x = unexplained(np.hstack([x, *(x[:, [index]] * given[:, :8] for index in range(min(2, x.shape[1])))]))
    surprise = _surprise(_doubling(x.shape[1]), _doubling(y.shape[1]), len(rows))
    both, place = np.hstack([x, known]).T, np.empty(len(data), np.int64)
    place[rows] = np.arange(len(rows))
    for order in orders:
        cross, explained = np.vsplit(both @ y[place[order]], [x.shape[1]])
        # Shuffling puts back a part of what was regressed out, and the statistic is of the rest.
        yield surprise(cross / np.sqrt((1 - np.square(explained / len(rows)).sum(0)).clip(1e-6)))


def _some_rows(data: Observations, random: np.random.Generator) -> np.ndarray:
    if len(data) <= _MOST_ROWS or data.memory:
        return np.arange(0, len(data), math.ceil(len(data) / _MOST_ROWS))
    return np.sort(random.choice(len(data), _MOST_ROWS, replace=False))


def _shuffles(
    data: Observations, rows: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Those of `rows` that can change places, and orders of them: first their own, then ones as likely as that."""
    if data.memory:
        return rows, _after(rows, lambda: np.roll(rows, random.integers(len(rows))))
    if data.groups is not None:
        stacks = _groups_of_one_size(rows, data.groups[rows])
        rows = np.concatenate(stacks, axis=None)
        return rows, _after(rows, lambda: np.concatenate([random.permutation(each) for each in stacks], axis=None))
    if data.given is None:
        return rows, _after(rows, lambda: random.permutation(rows))
    if is_discrete(data.given.class_counts):
        runs = data.given.classes[rows]
    else:
        tree = KDTree(data.given.scores()[rows], leafsize=_ALIKE // 2)
        runs = np.argsort(tree.indices) // _ALIKE
    rows, runs = rows[np.argsort(runs, kind="stable")], np.sort(runs)
    return rows, _after(rows, lambda: rows[np.argsort(runs + random.random(len(rows)))])


def _after(first: np.ndarray, draw: Callable[[], np.ndarray]) -> Iterator[np.ndarray]:
    yield first
    while True:
        yield draw()


def _groups_of_one_size(rows: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Arrays with a group's rows on each line. Groups of similar sizes are cut to the smallest among them."""
    rows, sizes = rows[np.argsort(groups, kind="stable")], np.unique(groups, return_counts=True)[1]
    starts, kinds = sizes.cumsum() - sizes, np.log(sizes) // math.log(1.4)
    return [rows[starts[kinds == kind, None] + np.arange(sizes[kinds == kind].min())] for kind in np.unique(kinds)]


def _surprise(x_widths: np.ndarray, y_widths: np.ndarray, rows: int) -> Callable[[np.ndarray], float]:
    """From sums of products of features to the largest normal deviate among the chi-squares of the leading ones."""
    if not (len(x_widths) and len(y_widths)):
        return lambda _: 0.0
    freedom, corners = np.outer(x_widths, y_widths), np.ix_(x_widths - 1, y_widths - 1)
    variance = 2 / (9 * freedom)  # of the cube root (Wilson and Hilferty 1931)
    handicap = 0.4 * np.sqrt(np.log(freedom))  # simple dependence is the commonest, so it gets more of the level

    def largest(cross: np.ndarray) -> float:
        chi_squares = np.square(cross).cumsum(0).cumsum(1)[corners] / rows
        return float(((np.cbrt(chi_squares / freedom) - 1 + variance) / np.sqrt(variance) - handicap).max())

    return largest


def _features(side: Variable, rows: np.ndarray, random: np.random.Generator) -> _Features:
    if len(side.columns) == 1:
        return _features_of_column(side.columns[0], rows)
    numbers = side.numbers()[rows]
    _, variances, rotated = principal_axes(torch.from_numpy(numbers - numbers.mean(0)), _MOST_LINEAR)
    linear = (rotated / variances.sqrt())[:, variances.argsort(descending=True)].numpy()
    first, second = np.triu_indices(min(_MOST_MULTIPLIED, linear.shape[1]))
    products = np.column_stack([np.square(linear).sum(1), linear[:, first] * linear[:, second]])
    frequencies = random.normal(size=(linear.shape[1], _WAVES)) * 2 / math.sqrt(linear.shape[1])
    waves = np.cos(linear @ frequencies + random.uniform(0, 2 * np.pi, _WAVES))
    values = _orthonormal(np.hstack([linear, products, waves]))[:, : len(rows) // 3]
    cells = np.zeros(len(side), np.int64)
    cells[rows] = np.arange(len(rows))
    ends = np.array([0, 1, products.shape[1]]) + linear.shape[1]
    return _Features(values, cells, np.union1d(_doubling(values.shape[1]), ends.clip(max=values.shape[1])))


def _features_of_column(column: Column, rows: np.ndarray) -> _Features:
    """A category's are its indicators. A number's are cosines of its rank, from the slowest up."""
    if column.is_category:
        cell_of_level = np.argsort(np.argsort(-column.counts, kind="stable")) % _MOST_CELLS
    elif len(column.levels) <= _MOST_CELLS and column.is_discrete:
        cell_of_level = np.arange(len(column.levels))
    else:
        cell_of_level = (_quantiles(column) * min(_BINS, len(rows) // 4)).astype(np.int64)
    cells = cell_of_level[column.codes]
    counts = np.bincount(cells[rows], minlength=cells.max() + 1)
    cells, counts = ((counts > 0).cumsum() - 1)[cells], counts[counts > 0]
    middles = (counts.cumsum() - counts / 2) / len(rows)
    weights = np.sqrt(counts / len(rows))[:, None]
    values = np.linalg.qr(weights * np.cos(np.pi * np.outer(middles, np.arange(len(counts)))))[0][:, 1:] / weights
    widths = _doubling(values.shape[1])
    return _Features(values, cells, widths[-1:] if column.is_category else widths)


def _quantiles(column: Column) -> np.ndarray:
    return (column.counts.cumsum() - column.counts / 2) / len(column)


def _orthonormal(features: np.ndarray) -> np.ndarray:
    """Each feature less what those before it explain, at variance 1. Any that adds nothing is dropped."""
    basis, triangle = np.linalg.qr(features - features.mean(0))
    return basis[:, np.abs(triangle.diagonal()) > 1e-6 * math.sqrt(len(features))] * math.sqrt(len(features))


def _doubling(most: int) -> np.ndarray:
    return np.unique(np.minimum(2 ** np.arange(most.bit_length() + 1), most)) if most else np.empty(0, np.int64)
