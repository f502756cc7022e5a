"""Dividing labelled rows."""

import numpy as np

# Of each class, for scoring data that comes with no test split.
TEST_SHARE = 0.2


def hold_out(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask of about `fraction` of each class. Every class keeps a row, and one of two or more gives one."""
    if not 0 < fraction < 1:
        raise ValueError(f"the held-out fraction must be between 0 and 1, got {fraction}")
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
    quotas = np.minimum(np.maximum(1, np.round(sizes * fraction)), sizes - 1)
    held = np.empty(len(labels), dtype=bool)
    held[by_class] = np.arange(len(labels)) < np.repeat(starts + quotas, sizes)
    return held
