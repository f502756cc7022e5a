"""Repeated runs as rows of text."""

import statistics
from collections.abc import Sequence
from typing import Any


def mean_and_sd(values: Sequence[float], digits: int = 1, scale: float = 1) -> str:
    """
    >>> mean_and_sd([0.5, 0.6, 0.7], scale=100), mean_and_sd([2])
    ('60.0 ± 10.0', '2.0')
    """
    parts = [statistics.mean(values), *([statistics.stdev(values)] if len(values) > 1 else [])]
    return " ± ".join(f"{scale * part:.{digits}f}" for part in parts)


def comparison_rows(summary: dict[str, Any]) -> list[list[str]]:
    """From what `compare` returns: each loss, its kNN and linear accuracy in percent, and its training seconds."""
    scales = {"knn_top1": 100, "linear_top1": 100, "train_seconds": 1}
    return [
        [label, *(mean_and_sd(each[name]["values"], scale=scale) for name, scale in scales.items())]
        for label, each in summary["losses"].items()
    ]
