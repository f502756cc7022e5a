"""The weighted k-nearest-neighbour probe."""

from typing import Any

import numpy as np

from mirepr.arrays import unit_rows
from mirepr.evaluation.probes.inputs import ProbeResult, count_hits, read_probe_data
from mirepr.evaluation.search.exact import Backend, exact_search

_VOTES_AT_ONCE = 2**22


def knn_probe(
    train_x: Any,
    train_y: Any,
    test_x: Any,
    test_y: Any,
    *,
    k: int = 200,
    temperature: float = 0.1,
    backend: Backend = "auto",
) -> ProbeResult:
    """Accuracy when each test row's k nearest training rows vote, each with weight e^(cos / temperature).

    Features are arrays or tensors, and labels are numbers or text. `backend` "auto" is FAISS, or torch
    on macOS.

    >>> knn_probe([[1, 0], [0, 1]], ["cat", "dog"], [[2, 1], [1, 3]], ["cat", "cat"]).top1
    0.5
    """
    if k < 1 or not temperature > 0:
        raise ValueError(f"k and temperature must be positive, got k={k} and temperature={temperature}")
    data = read_probe_data(train_x, train_y, test_x, test_y)
    # Search breaks ties by position. In a seeded order, that is a fair draw even if rows come sorted by class.
    order = np.random.default_rng(0).permutation(len(data.train_y))
    search, gallery_labels = exact_search(unit_rows(data.train_x[order]), backend), data.train_y[order]
    classes = int(gallery_labels.max()) + 1

    hits = np.zeros(2)
    step = max(1, _VOTES_AT_ONCE // max(min(k, len(order)), classes))
    for start in range(0, len(data.test_y), step):
        scores, neighbours = search(unit_rows(data.test_x[start : start + step]), k)
        weights = np.exp((scores - scores[:, :1]).astype(np.float64) / temperature)
        cells = np.arange(len(scores))[:, None] * classes + gallery_labels[neighbours]
        votes = np.bincount(cells.ravel(), weights.ravel(), len(scores) * classes).reshape(-1, classes)
        hits += count_hits(votes, data.test_y[start : start + step])
    return ProbeResult(*(hits / len(data.test_y)).tolist())
