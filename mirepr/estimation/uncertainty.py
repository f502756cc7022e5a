"""From what a method found to what can be said of the truth: a ceiling and an interval."""

import math
from typing import NamedTuple

import numpy as np

from mirepr.estimation.columns import entropy_error
from mirepr.estimation.counting import entropy
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Observations, Variable

Z = 1.96
# An estimate this close to its method's limit may be held down by it.
_NEAR_CEILING = 1.0
# A side's entropy is known if unseen values can add no more than this to it.
_MOST_ENTROPY_ERROR = 0.05
# A model overlooks up to about this many nats for each of its parameters, divided by the rows.
_NATS_PER_PARAMETER = 3
# With this many rows a flexible model may have found only half of a nonlinear dependence.
_ROWS_TO_FIND_HALF = 300


class Bounded(NamedTuple):
    mi: float
    ceiling: float
    at_ceiling: bool
    most: float  # that the truth can be


def bounded(found: Finding, data: Observations) -> Bounded:
    """No variable holds more information about another than its own entropy."""
    mi, limit = max(0.0, float(found.estimate.mi)), found.estimate.ceiling
    known = [
        counts for counts in (data.x.class_counts, data.y.class_counts) if entropy_error(counts) <= _MOST_ENTROPY_ERROR
    ]
    if not known:
        return Bounded(mi, limit, mi >= limit - _NEAR_CEILING, math.inf)
    counts = min(known, key=entropy)
    ceiling, surprises = entropy(counts), np.log(len(data) / counts)
    spread = math.sqrt(counts @ (surprises - ceiling) ** 2 / len(data) / data.independent_rows)
    most = ceiling + Z * spread + entropy_error(counts)
    if limit < ceiling:
        return Bounded(min(mi, ceiling), limit, mi >= limit - _NEAR_CEILING, most)
    return Bounded(min(mi, ceiling), ceiling, False, most)


def interval(found: Finding, data: Observations, bounds: Bounded) -> tuple[float, float]:
    """Sampling error either way, and above it an allowance for what more rows would show."""
    # Blocks of a series that are shorter than its memory err together.
    stderr = found.stderr * math.sqrt(max(1, data.group_count / data.independent_rows))
    below = Z * stderr + found.excess + 1 / data.group_count  # no estimate resolves less than one row's worth
    if bounds.at_ceiling:
        return max(0.0, bounds.mi - below), bounds.most
    gain = found.gain()
    if data.given is not None:  # what is given leaks through a coarse model, so fewer rows can read higher
        below += min(max(0, -gain), bounds.mi / 2)
    shortfall = _shortfall_of_model(found, data, min(gain, bounds.mi)) if found.is_learned else max(0, gain)
    return max(0.0, bounds.mi - below), min(bounds.mi + Z * stderr + shortfall, bounds.most, found.estimate.ceiling)


def _shortfall_of_model(found: Finding, data: Observations, gain: float) -> float:
    """Four signs that more rows would find more. They overlap, so they are added as errors are."""
    rows = data.independent_rows
    return math.hypot(
        max(0, gain),
        found.overfit,
        _NATS_PER_PARAMETER * sum(map(_parameters, data.variables)) / rows,
        found.nonlinear * min(1, math.sqrt(_ROWS_TO_FIND_HALF / rows)),
    )


def _parameters(side: Variable) -> int:
    """Of the simplest model that uses every column."""
    return sum(len(column.levels) - 1 if column.is_category else 1 for column in side.columns)
