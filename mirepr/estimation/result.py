"""What `estimate_mi` returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from mirepr.estimation.samples import Views
from mirepr.objectives import Estimate

NATS_PER_UNIT = {"nats": 1.0, "bits": math.log(2)}


class Finding(NamedTuple):
    """What a method gives, in nats and on encoded rows."""

    estimate: Estimate
    stderr: float
    pmi: Callable[[Views, Views], Any]


@dataclass(frozen=True)
class MIResult:
    """An estimate of mutual information.

    Attributes:
        mi: In `units`, as `stderr` and `ceiling` are. Never below 0.
        stderr: The standard error. It does not cover dependence that the method cannot represent.
        method: The one that was used, which says what "auto" chose.
        is_lower_bound: Whether the estimate is below the truth in expectation.
        ceiling: The most that this method could have read from this many rows.
        at_ceiling: Whether the estimate is close to that, so that the truth may be far higher.
        rows: How many were used, after copies were dropped.
    """

    mi: float
    stderr: float
    units: str
    method: str
    is_lower_bound: bool
    ceiling: float
    at_ceiling: bool
    rows: int
    _pmi: Callable[[Any, Any], np.ndarray] = field(repr=False, compare=False)

    def pmi(self, x: Any, y: Any) -> np.ndarray:
        """log p(x, y) / (p(x) p(y)) for each row of x with its row of y, in `units`."""
        return self._pmi(x, y) / NATS_PER_UNIT[self.units]

    def as_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for no ceiling."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return values | {"ceiling": self.ceiling if math.isfinite(self.ceiling) else None}
