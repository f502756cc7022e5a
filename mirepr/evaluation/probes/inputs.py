"""What the probes have in common: their input, and how class scores become accuracies."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mirepr.arrays import as_codes, as_features, check_same_width


@dataclass(frozen=True)
class ProbeResult:
    """Test accuracies as fractions. `c` is the inverse penalty that a linear probe chose."""

    top1: float
    top5: float
    c: float | None = None


class ProbeData(NamedTuple):
    train_x: np.ndarray
    train_y: np.ndarray  # classes from 0 up, each with a row
    test_x: np.ndarray
    test_y: np.ndarray  # -1 for a class that training lacks


def read_probe_data(train_x: Any, train_y: Any, test_x: Any, test_y: Any) -> ProbeData:
    train_x, test_x = as_features(train_x, "train_x"), as_features(test_x, "test_x")
    check_same_width(train_x=train_x, test_x=test_x)
    train_y, test_y = as_codes(train_y=(train_y, len(train_x)), test_y=(test_y, len(test_x)))
    classes, train_y = np.unique(train_y, return_inverse=True)
    known = np.isin(test_y, classes)
    if not known.any():
        raise ValueError("no label in test_y is also in train_y")
    return ProbeData(train_x, train_y, test_x, np.where(known, classes.searchsorted(test_y), -1))


def count_hits(class_scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many rows have their class first, and among the first five, with ties as a fair draw."""
    own = np.take_along_axis(class_scores, labels[:, None], axis=1)
    above, tied = (class_scores > own).sum(1), (class_scores == own).sum(1)
    return np.array([((k - above) / tied).clip(0, 1)[labels >= 0].sum() for k in (1, 5)])
