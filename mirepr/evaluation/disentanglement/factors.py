"""Latents and their true factors, as the disentanglement metrics take them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mirepr.arrays import as_features, as_numpy
from mirepr.data.keys import as_keys

# A factor of fractions with more values than this is continuous, and is cut into bins of equal counts.
MOST_VALUES = 50
_FACTOR_BINS = 20
_MOST_CLASSES = 256
LEAST_ROWS = 30
_LEAST_SPREAD = 1e-5


@dataclass(frozen=True)
class Codes:
    latents: np.ndarray
    factors: np.ndarray  # classes from 0 up, for the factors that vary
    columns: list[int]  # where each of those is among the caller's

    def sample(self, train: int, test: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Two sets of rows with none in common. If there are too few, they are shared in that proportion."""
        rows = np.random.default_rng(seed).permutation(len(self.latents))[: train + test]
        return [
            (self.latents[part], self.factors[part]) for part in np.split(rows, [len(rows) * train // (train + test)])
        ]


def read_codes(latents: Any, factors: Any) -> Codes:
    latents, factors = as_features(latents, "latents", keep_float64=True), as_numpy(factors)
    factors = factors[:, None] if factors.ndim == 1 else factors
    if factors.ndim != 2 or len(factors) != len(latents):
        raise ValueError(f"factors must have a row for each of the {len(latents)} latents' rows, got {factors.shape}")
    if len(latents) < LEAST_ROWS or latents.shape[1] < 2:
        raise ValueError(f"the metrics need {LEAST_ROWS} rows and two latents, got shape {latents.shape}")
    classes = [factor_classes(column, f"factor {index}") for index, column in enumerate(factors.T)]
    varying = [index for index, column in enumerate(classes) if column.any()]
    if not varying:
        raise ValueError("every factor is constant")
    return Codes(_without_inactive(latents), np.column_stack([classes[index] for index in varying]), varying)


def _without_inactive(latents: np.ndarray) -> np.ndarray:
    """Bins and trees ignore scale, so they would read a factor from what is left of a latent that has died."""
    spread = latents.std(0, dtype=np.float64)
    return latents * (spread >= _LEAST_SPREAD * min(1, spread.max()))


def factor_classes(values: np.ndarray, name: str) -> np.ndarray:
    classes = as_keys(values, name).codes
    is_fractional = values.dtype.kind == "f" and (values % 1).any()
    if classes.max() < (MOST_VALUES if is_fractional else _MOST_CLASSES):
        return classes
    if values.dtype.kind not in "iuf":
        raise ValueError(f"{name} has {classes.max() + 1:,} different names, and the limit is {_MOST_CLASSES}")
    edges = np.quantile(values, np.arange(1, _FACTOR_BINS) / _FACTOR_BINS)
    return np.unique(np.digitize(values, edges), return_inverse=True)[1]
