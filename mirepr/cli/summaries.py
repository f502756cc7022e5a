"""Repeated runs as rows of text."""

import statistics
from collections.abc import Sequence
from typing import Any

COMPARISON_TITLES = ("kNN (%)", "unwhitened kNN (%)", "linear (%)", "training seconds")


def mean_and_sd(values: Sequence[float], digits: int = 1, scale: float = 1) -> str:
    """
    >>> mean_and_sd([0.5, 0.6, 0.7], scale=100), mean_and_sd([2])
    ('60.0 ± 10.0', '2.0')
    """
    parts = [statistics.mean(values), *([statistics.stdev(values)] if len(values) > 1 else [])]
    return " ± ".join(f"{scale * part:.{digits}f}" for part in parts)


def comparison_rows(summary: dict[str, Any]) -> list[list[str]]:
    """From what `compare` returns: each loss, then its measures in the order of `COMPARISON_TITLES`."""

    def cell(measures: dict[str, Any], name: str) -> str:
        # An encoder that does not whiten is its own backbone.
        values = measures.get(name, measures["knn_top1"])["values"]
        return mean_and_sd(values, scale=100 if name.endswith("_top1") else 1)

    names = ("knn_top1", "backbone_knn_top1", "linear_top1", "train_seconds")
    return [[label, *(cell(measures, name) for name in names)] for label, measures in summary["losses"].items()]
