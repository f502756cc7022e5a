"""Groups of near-duplicates among embeddings."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mirepr.arrays import as_features, unit_rows
from mirepr.data.tables.reading import as_table
from mirepr.evaluation.search.threads import spans
from mirepr.messages import progress_bar
from mirepr.pairs.kernels import inner_products

_TILE_SIZE = 2048
_ROUNDING = 2e-6  # so that copies reach a threshold of 1


def find_duplicates(embeddings: Any, threshold: float = 0.97) -> list[np.ndarray]:
    """The rows of each group of near-duplicates, largest group first. Every pair is compared, in bounded memory.

    Args:
        embeddings: An array, a tensor, a data frame or a file.
        threshold: Two rows are joined where their cosine is at least this, and a group is all that is joined.

    >>> [group.tolist() for group in find_duplicates([[1, 0], [0, 1], [1, 0.01]], threshold=0.99)]
    [[0, 2]]
    """
    check_threshold(threshold)
    table = as_table(embeddings, "embeddings")
    rows = torch.from_numpy(unit_rows(as_features(table.features, table.source)))
    groups, blocks = np.arange(len(rows)), spans(len(rows), _TILE_SIZE)
    with (
        progress_bar(len(blocks) * (len(blocks) + 1) // 2, "comparing", "tiles") as bar,
        torch.autocast("cpu", enabled=False),
    ):
        for index, top in enumerate(blocks):
            for left in blocks[index:]:
                is_near = inner_products(rows[top], rows[left]).numpy() >= threshold - _ROUNDING
                first, second = np.divmod(np.flatnonzero(is_near), is_near.shape[1])
                groups = _joined(groups, groups[top][first], groups[left][second])
                bar.update()
    by_group = np.argsort(groups, kind="stable")
    members = np.split(by_group, np.flatnonzero(np.diff(groups[by_group])) + 1)
    return sorted((each for each in members if len(each) > 1), key=lambda each: (-len(each), each[0]))


def check_threshold(threshold: float) -> None:
    if not -1 <= threshold <= 1:
        raise ValueError(f"the threshold is a cosine, so it must be between -1 and 1, got {threshold}")


def _joined(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Each row's group, once each of `first` is one with the group beside it in `second`."""
    if not (is_new := first != second).any():
        return groups
    edges = coo_array((np.ones(is_new.sum(), bool), (first[is_new], second[is_new])), shape=(len(groups),) * 2)
    return connected_components(edges, directed=False)[1][groups]
