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
    if bounds.at_ceiling:
        return max(0.0, bounds.mi - Z * stderr - found.excess), bounds.most
    unseen = sum(map(_parameters, data.variables)) / data.independent_rows if found.is_learned else 0
    gain = found.gain()
    shortfall = max(0, gain) + found.overfit / 2 + 3 * unseen
    # What is given leaks where neighbourhoods are wide, so there fewer rows can read higher.
    excess = found.excess + (0 if data.given is None else max(0, -gain))
    return max(0.0, bounds.mi - Z * stderr - excess), min(bounds.mi + Z * stderr + shortfall, bounds.most)


def _parameters(side: Variable) -> int:
    """Of the simplest model that uses every column."""
    return sum(len(column.levels) - 1 if column.is_category else 1 for column in side.columns)
