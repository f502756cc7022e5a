"""Dividing rows, by class or by group."""

import numpy as np

# Of each class, for scoring data that comes with no test split.
TEST_SHARE = 0.2


def hold_out(labels: np.ndarray, fraction: float, seed: int, groups: np.ndarray | None = None) -> np.ndarray:
    """A mask of about `fraction` of each class. Every class keeps a row, and one of two or more gives one.

    Rows with equal `groups` count as one row, of the first one's class, and so stay on one side.
    """
    if groups is not None:
        _, firsts, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
        in_order = np.sort(firsts)
        return hold_out(labels[in_order], fraction, seed)[in_order.searchsorted(firsts[group_of_row])]
    if not 0 < fraction < 1:
        raise ValueError(f"the held-out fraction must be between 0 and 1, got {fraction}")
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
    quotas = np.minimum(np.maximum(1, np.round(sizes * fraction)), sizes - 1)
    held = np.empty(len(labels), dtype=bool)
    held[by_class] = np.arange(len(labels)) < np.repeat(starts + quotas, sizes)
    return held


def divide_groups(groups: np.ndarray, shares: list[float], seed: int) -> list[np.ndarray]:
    """The rows of random parts with about these shares, then the rest. No group is in two parts."""
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(sizes))
    middles = np.empty(len(sizes))
    middles[order] = (np.cumsum(sizes[order]) - sizes[order] / 2) / len(groups)
    part_of_row = np.cumsum(shares).searchsorted(middles)[group_of_row]
    return [np.flatnonzero(part_of_row == part) for part in range(len(shares) + 1)]
