"""Noticing that neighbouring rows depend on each other, as those of a time series do."""

import math
from dataclasses import replace

import numpy as np
from scipy import fft

from mirepr.estimation.columns import FEW_VALUES, Column
from mirepr.estimation.samples import Observations, Variable

# Rows count as independent once the product of the two sides' autocorrelations is below this.
_FADED = 0.05
# However long the memory, each fold gets several blocks from all along the series.
_LEAST_BLOCKS = 25
# This many of the first rows are enough to notice any dependence that matters.
_ROWS_TO_NOTICE = 20_000


def memory_of(data: Observations) -> int:
    """The lag at which the rows stop depending on each other, or 0 if neighbours do not.

    It takes both sides: if either one's rows are independent, chance likeness cannot pass for dependence.
    """
    narrower, wider = sorted((data.x, data.y), key=lambda side: len(side.columns))
    if (first := _autocorrelations(narrower)) is None or (second := _autocorrelations(wider)) is None:
        return 0
    has_faded = np.append(first * second < _FADED, True)
    lag = int(has_faded.argmax())
    return lag if lag > 1 else 0


def in_blocks(data: Observations, memory: int) -> Observations:
    """The same rows, in groups of neighbours."""
    blocks = max(_LEAST_BLOCKS, len(data) // (2 * memory))
    return replace(data, groups=np.arange(len(data)) * blocks // len(data), memory=memory)


def _autocorrelations(side: Variable) -> np.ndarray | None:
    """At each lag from 0, the highest among the columns that most clearly have any."""
    columns = [column for column in side.columns if not _is_sorted(column)]
    rows = min(len(side), _ROWS_TO_NOTICE)
    by_chance = (3 + math.sqrt(2 * math.log(len(columns) + 1)) / 2) / math.sqrt(rows)
    signals = [(column, levels) for column in columns for levels in _signals(column)]
    at_one = np.array([_at_lag_one(levels[column.codes[:rows]]) for column, levels in signals])
    strongest = [signals[index] for index in np.argsort(-at_one)[:8] if at_one[index] > by_chance]
    if not strongest:
        return None
    series = np.array([levels[column.codes] for column, levels in strongest])
    size = fft.next_fast_len(2 * len(side), real=True)
    spectra = np.abs(fft.rfft(series - series.mean(1, keepdims=True), size)) ** 2
    covariances = fft.irfft(spectra, size)[:, : len(side)]
    return (covariances / covariances[:, :1]).max(0)


def _signals(column: Column) -> list[np.ndarray]:
    """Functions of a level that may persist: its score, and its distance from the middle, as volatility does."""
    scores = column.level_scores
    return [scores] if len(scores) == 2 else [scores, np.abs(scores)]


def _at_lag_one(series: np.ndarray) -> float:
    centred = series - series.mean()
    return float(centred[1:] @ centred[:-1] / (centred @ centred + 1e-9))


def _is_sorted(column: Column) -> bool:
    """Whether the table was sorted or grouped by this column, which says nothing of how the rows were drawn."""
    if column.is_category or len(column.levels) <= FEW_VALUES:
        return np.count_nonzero(column.codes[1:] != column.codes[:-1]) == len(column.levels) - 1
    steps = np.diff(column.codes)
    return bool(steps.min() >= 0 or steps.max() <= 0)
