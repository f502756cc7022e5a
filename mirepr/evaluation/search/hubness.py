"""A correction for hubs: the items that are near to most queries, and so crowd out the right answers."""

from typing import Any

import numpy as np

from mirepr.arrays import as_features, check_same_width, unit_rows
from mirepr.evaluation.search.exact import Metric, check_metric, exact_search
from mirepr.evaluation.search.threads import spans


def hubness_bias(
    gallery: Any, reference: Any, neighbours: int = 10, weight: float = 0.5, *, metric: Metric = "cosine"
) -> np.ndarray:
    """How much to take from each gallery item's scores: a share of its mean score with the nearest typical queries.

    With the defaults it ranks as CSLS does (Conneau et al. 2018, "Word translation without parallel data").

    Args:
        gallery: Embeddings of the items.
        reference: Embeddings of typical queries, such as the training ones. If they are the gallery's own rows,
            no item counts as its own neighbour.
        neighbours: How many of them each item's mean is over.
        weight: The share of that mean to take.
        metric: "cosine" or "dot".

    >>> hubness_bias([[1, 0], [0, 1]], [[1, 0], [3, 4]], neighbours=1).round(2).tolist()
    [0.5, 0.4]
    """
    check_metric(metric)
    if neighbours < 1 or not np.isfinite(weight):
        raise ValueError(f"neighbours must be at least 1 and weight finite, got {neighbours} and {weight}")
    gallery, reference = as_features(gallery, "gallery"), as_features(reference, "the hubness reference")
    check_same_width(gallery=gallery, reference=reference)
    skipped = int(len(gallery) > 1 and np.array_equal(gallery, reference))
    directions = unit_rows(gallery)
    if metric == "cosine":
        gallery, reference = directions, unit_rows(reference)
    nearest = exact_search(reference)(directions, neighbours + skipped)[1]
    if skipped:
        is_itself = nearest == np.arange(len(gallery))[:, None]
        nearest = np.take_along_axis(nearest, np.argsort(is_itself, axis=1, kind="stable"), 1)[:, :-1]

    # A product's rounding depends on a row's place. These sums do not, so that copies of an item still tie.
    sums = [
        np.einsum("ij,ikj->i", gallery[rows], reference[nearest[rows]], dtype=np.float64)
        for rows in spans(len(gallery), max(1, 2**12 // nearest.shape[1]))
    ]
    return weight * np.concatenate(sums) / nearest.shape[1]


def with_biases(queries: np.ndarray, gallery: np.ndarray, biases: list[np.ndarray]) -> list[np.ndarray]:
    """Both sides with two more columns, so that an inner product is the score less each side's bias.

    A query's own bias is the same for all its items, so each direction is ranked by the other side's alone.
    """
    unit = np.sqrt(max(abs(bias).max() for bias in biases)) or 1.0  # keeps the new columns in scale with the rest
    query_columns = np.column_stack([np.full(len(queries), unit), -biases[0] / unit])
    gallery_columns = np.column_stack([-biases[1] / unit, np.full(len(gallery), unit)])
    return [np.hstack([x, more], dtype=x.dtype) for x, more in ((queries, query_columns), (gallery, gallery_columns))]
