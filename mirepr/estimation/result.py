"""What `estimate_mi` returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mirepr.objectives import Estimate

NATS_PER_UNIT = {"nats": 1.0, "bits": math.log(2)}


class Witness(NamedTuple):
    """A statistic for a permutation test, from x of some rows and y of others. Nothing in it was fitted to `rows`."""

    rows: np.ndarray
    score: Callable[[np.ndarray, np.ndarray], float]


class Finding(NamedTuple):
    """What a method gives, in nats."""

    estimate: Estimate
    stderr: float  # from sampling alone
    pmi: Callable[..., np.ndarray]  # of new values of each variable
    gain: Callable[[], float] = float  # over a quarter of the rows; only an interval needs this, and it takes time
    excess: float = 0.0  # how far high it may read, besides its sampling error
    overfit: float = 0.0  # how much higher a model scores the rows that it trained on
    nonlinear: float = 0.0  # the part of a learned estimate that a linear model does not find
    is_learned: bool = False
    pointwise: np.ndarray | None = None  # of each row, as it was held out
    witness: Witness | None = None

    @staticmethod
    def nothing() -> "Finding":
        return Finding(Estimate(0.0, 0.0), 0.0, lambda x, *_: np.zeros(len(x[0])))


@dataclass(frozen=True)
class MIResult:
    """An estimate of mutual information.

    Attributes:
        mi: The estimate, in `units`, as `interval`, `stderr` and `ceiling` are. It is never below 0.
        interval: A 95% interval, as (low, high). It reaches further up where more rows would still raise the
            estimate, and it has no upper end if `at_ceiling`.
        stderr: Half the longer arm of the interval, so that two of them either way cover it.
        method: The one that was used, which says what "auto" chose.
        is_lower_bound: Whether the estimate is below the truth in expectation.
        ceiling: The most that these rows could have shown: the method's limit, or a discrete side's entropy.
        at_ceiling: Whether the estimate is within a nat of the method's limit, so that the truth may be far higher.
        rows: How many were used, after copies were dropped.
    """

    mi: float
    interval: tuple[float, float]
    stderr: float
    units: str
    method: str
    is_lower_bound: bool
    ceiling: float
    at_ceiling: bool
    rows: int
    _pmi: Callable[[Any, Any, Any], np.ndarray] = field(repr=False, compare=False)
    _test: Callable[[], float] = field(repr=False, compare=False)

    @cached_property
    def p_value(self) -> float:
        """Of a permutation test of independence, which runs when this is first read. It is never below 0.001."""
        return self._test()

    def pmi(self, x: Any, y: Any, given: Any = None) -> np.ndarray:
        """log p(x, y) / (p(x) p(y)) for each row of x with its row of y, in `units`.

        After a conditional estimate, it takes those rows' `given` too, and each probability is conditional on it.
        """
        return self._pmi(x, y, given) / NATS_PER_UNIT[self.units]

    def as_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None in place of infinity."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple):
                return [plain(each) for each in value]
            return None if value == math.inf else value

        values = {each.name: plain(getattr(self, each.name)) for each in fields(self) if each.repr}
        return values | {"p_value": self.p_value}
