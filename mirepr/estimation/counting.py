"""Mutual information from a table of counts."""

import math

import numpy as np
from scipy.special import xlogy

from mirepr.estimation.columns import codes_of_rows, entropy_error
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Observations, Values
from mirepr.objectives import Estimate

# In nats. Counting suits data whose unseen values can move it no further than this.
_MOST_ERROR = 0.03


class Counts:
    """The cells of x, of y and of both, each within the cells of what is given."""

    def __init__(self, data: Observations) -> None:
        self.data = data
        self.cells = _cells([side.classes for side in data.variables])
        self.counts = [np.bincount(cells) for cells in self.cells]

    @property
    def are_enough(self) -> bool:
        x, y, both = self.counts[:3]
        # Where one side is a function of the other, rare values are most of the information, and only counts see it.
        is_function = len(both) == max(len(x), len(y)) and np.sum(both == 1) <= 5 * np.sum(both == 2)
        return entropy_error(both) <= (10 if is_function else 1) * _MOST_ERROR

    def estimate(self) -> Finding:
        """With the jackknife's correction of its bias, and its standard error."""
        n, (x, y, both, *given) = len(self.data), self.counts
        a_row_of_cell = np.empty(len(both), np.int64)
        a_row_of_cell[self.cells[2]] = np.arange(n)
        in_x, in_y, in_both, *in_given = (
            _surprise(counts, n)[cells[a_row_of_cell]] for counts, cells in zip(self.counts, self.cells, strict=True)
        )
        pointwise = in_x + in_y - in_both - sum(in_given)
        mi = float(both @ pointwise) / n
        variance = float(both @ (pointwise - mi) ** 2) / (n * (n - 1))
        # Near independence the estimate is a chi-square, whose spread a sample with an even table does not show.
        freedom = max(1, len(both) - len(x) - len(y) + (len(given[0]) if given else 1))
        stderr = math.sqrt(variance + freedom / (2 * n**2))
        unseen = entropy_error(both)
        return Finding(Estimate(mi), stderr, self._pmi, gain=lambda: unseen, excess=unseen)

    def _pmi(self, *values: Values) -> np.ndarray:
        n, sides = len(self.data), zip(self.data.variables, values, strict=False)
        cells = _cells([np.r_[side.classes, side.classes_of(new)] for side, new in sides])
        x, y, both, *given = (np.bincount(each[:n], minlength=each.max() + 1)[each[n:]] for each in cells)
        expected = np.maximum(x * y / np.maximum(given[0] if given else n, 1), 1e-300)
        # A pair that was never seen counts as half of one, unless independence would have it rarer still.
        return np.log(np.where(both > 0, both, np.minimum(0.5, expected)) / expected)


def counting(data: Observations, seed: int) -> Finding:
    counts = Counts(data)
    if np.count_nonzero(counts.counts[2] == 1) > len(data) / 2:
        raise ValueError(f"counting needs discrete data, and most of these {len(data):,} independent rows occur once")
    return counts.estimate()


def entropy(counts: np.ndarray) -> float:
    """With the jackknife's correction of its bias."""
    n = int(counts.sum())
    return float(counts @ _surprise(counts, n)) / n


def _cells(classes: list[np.ndarray]) -> list[np.ndarray]:
    x, y, *given = classes
    sides = [codes_of_rows([side, *given]) if given else side for side in (x, y)]
    return [*sides, codes_of_rows(sides), *given]


def _surprise(counts: np.ndarray, n: int) -> np.ndarray:
    """The jackknife's pseudo-value of the entropy, for a row of each cell. It is close to −log of the cell's share."""

    def gain(count: np.ndarray | int) -> np.ndarray:
        return xlogy(count, count) - xlogy(count - 1, count - 1)

    return gain(n) - gain(counts)
