"""Whether one system retrieves better than another on the same queries."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mirepr.data.keys import as_keys, shared_keys
from mirepr.evaluation.search.judgements import as_judgements
from mirepr.evaluation.search.results import RetrievalResult
from mirepr.evaluation.search.threads import spans
from mirepr.evaluation.search.trec_runs import score_run

_DRAWS, _DRAWS_FOR_MEDIANS = 9999, 999
_NUMBERS_AT_ONCE = 2**22
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Difference:
    """How one metric differs between two systems.

    Attributes:
        first: The first system's score.
        second: The second's.
        difference: The first's less the second's. For "median_rank" alone, lower is better.
        interval: A confidence interval for the difference.
        p_value: Two-sided: the chance of so large a difference, if the systems were equally good.
    """

    first: float
    second: float
    difference: float
    interval: tuple[float, float]
    p_value: float


def compare_retrieval(
    result: RetrievalResult | str | os.PathLike[str],
    other: RetrievalResult | str | os.PathLike[str],
    *,
    qrels: Any = None,
    reverse: bool = False,
    groups: Any = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> dict[str, Difference]:
    """A paired test and an interval for the difference in each metric that both results have.

    The test is Fisher's randomisation test, which Smucker et al. (2007) recommend for retrieval. The interval
    holds the differences that it would not reject. Each metric is tested alone, so choose one before you look.

    Args:
        result: What `retrieval` returned, a .json file from its `save`, or a run in TREC's format.
        other: The same for another system. Its queries must be the same ones, and are paired by id.
        qrels: The judgements, if a run needs scoring.
        reverse: Whether to compare their other direction, with the gallery as queries.
        groups: For each scored query of `result`, a value that is equal where queries are not independent. The
            default is `result.groups`, which joins the captions of one image. False takes each query alone.
        confidence: The level of the intervals.
        seed: Of the test's random draws.

    >>> from mirepr.evaluation import retrieval
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 300, 8))
    >>> gain = compare_retrieval(retrieval(x + 0.5 * noise, x), retrieval(x + noise, x))["map"]
    >>> gain.difference > 0, gain.interval[0] > 0, gain.p_value < 0.001
    (True, True, True)
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, got {confidence}")
    judgements = None if qrels is None else as_judgements(qrels)
    first, second = (_as_result(each, judgements) for each in (result, other))
    if reverse:
        if first.reverse is None or second.reverse is None:
            raise ValueError("the reverse direction can be compared only if both were scored in it")
        first, second = first.reverse, second.reverse
    order = _paired_order(first, second)
    groups = first.groups if groups is None else groups
    units = (
        np.arange(first.queries)
        if groups is None or groups is False
        else as_keys(groups, "groups", first.queries).codes
    )

    names = [name for name in first.per_query if name in second.per_query]
    pairs = {name: (first.per_query[name], second.per_query[name][order]) for name in names}
    halves = _differences_in_halves(pairs, units, np.random.default_rng(seed))
    differences = {}
    for name, pair in pairs.items():
        mine, theirs = (float(np.median(x) if name == "median_rank" else x.mean()) for x in pair)
        largest = np.inf if name == "median_rank" else 1.0
        interval, p_value = _interval_and_p_value(halves[name], confidence, largest)
        differences[name] = Difference(mine, theirs, mine - theirs, interval, p_value)
    return differences


def _as_result(source: Any, qrels: Any) -> RetrievalResult:
    if isinstance(source, RetrievalResult):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"compare_retrieval takes what retrieval returns, or files, got {type(source).__name__}")
    if Path(source).suffix.lower() == ".json":
        return RetrievalResult.load(source)
    if qrels is None:
        raise ValueError(f"{source} is not a .json file of scores: if it is a run in TREC's format, give --qrels")
    return score_run(source, qrels)


def _paired_order(first: RetrievalResult, second: RetrievalResult) -> np.ndarray:
    """For each of the first's queries, its place among the second's."""
    mine, theirs = shared_keys(result=(first.query_ids, None), other=(second.query_ids, None))
    if np.array_equal(mine.codes, theirs.codes):
        return np.arange(len(mine))
    counts = [np.bincount(each.codes, minlength=len(mine.values)) for each in (mine, theirs)]
    if (unpaired := np.flatnonzero(counts[0] != counts[1])).size:
        raise ValueError(
            f"a paired test needs the same queries, and of these {first.queries:,} and {second.queries:,},"
            f" {len(unpaired):,} ids do not pair up, such as {mine.names[unpaired[0]]!r}"
        )
    if counts[0].max() > 1:
        raise ValueError("queries share ids and are in different orders, so they cannot be paired: use one order")
    return np.argsort(theirs.codes)[mine.codes]


def _differences_in_halves(
    pairs: dict[str, tuple[np.ndarray, np.ndarray]], units: np.ndarray, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """Each metric's difference over random halves of the units. It is NaN for a half that is empty.

    Swapping the systems on some units raises the mean difference exactly when that of those units is below 0.
    So the halves give the randomisation test and, for any other null value, the interval (Hartigan 1969).
    """
    means = [name for name in pairs if name != "median_rank"]
    sums = np.column_stack([np.bincount(units, np.subtract(*pairs[name])) for name in means] + [np.bincount(units)])
    totals, medians = [], []
    for span in spans(_DRAWS, max(1, _NUMBERS_AT_ONCE // len(units))):
        is_in = random.integers(2, size=(span.stop - span.start, len(sums)), dtype=bool)
        totals.append(is_in.astype(float) @ sums)
        if span.start < _DRAWS_FOR_MEDIANS:
            rows = is_in[: _DRAWS_FOR_MEDIANS - span.start, units]
            mine, theirs = (_medians(values, rows) for values in pairs["median_rank"])
            medians += np.subtract(mine, theirs, where=mine != theirs, out=np.zeros(len(rows))).tolist()  # ∞ − ∞ is 0
    total = np.concatenate(totals)
    with np.errstate(invalid="ignore"):
        return dict(zip(means, (total[:, :-1] / total[:, -1:]).T, strict=True)) | {"median_rank": np.array(medians)}


def _medians(values: np.ndarray, is_in: np.ndarray) -> np.ndarray:
    """The median of the values that each row of `is_in` picks, or NaN if it picks none."""
    order = np.argsort(values)
    counts = is_in[:, order].cumsum(1, dtype=np.int32)
    low, high = ((counts > middle // 2).argmax(1) for middle in (counts[:, -1:] - 1, counts[:, -1:]))
    return np.where(counts[:, -1] > 0, (values[order[low]] + values[order[high]]) / 2, np.nan)


def _interval_and_p_value(halves: np.ndarray, confidence: float, largest: float) -> tuple[tuple[float, float], float]:
    # An empty half is the data as they are, which counts against both signs.
    lows, highs = (np.sort(np.where(np.isnan(halves), end, halves)) for end in (-largest, largest))
    against = min(np.count_nonzero(lows <= _ROUNDING), np.count_nonzero(highs >= -_ROUNDING))
    cut = int((len(halves) + 1) * (1 - confidence) / 2 + 1e-9)
    interval = (float(lows[cut - 1]), float(highs[-cut])) if cut else (-largest, largest)
    return interval, min(1.0, 2 * (int(against) + 1) / (len(halves) + 1))
