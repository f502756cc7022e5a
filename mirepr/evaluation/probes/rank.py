"""How many directions a set of features uses, which needs no labels."""

from typing import Any

import numpy as np
import torch

from mirepr.arrays import as_features

_NUMBERS_AT_ONCE = 2**22


def effective_rank(features: Any, *, center: bool = False) -> float:
    """The exponential of the entropy of the features' singular values, as shares of their sum.

    It is RankMe (Garrido et al., 2023). It runs from 1, where all rows lie along one line, up to the number of
    columns or of rows, whichever is less. A fall during training is a sign of collapse.

    Args:
        features: An array or a tensor of shape (rows, features).
        center: Whether to subtract the mean row first, which the paper does not.

    >>> round(effective_rank(np.eye(4)), 3), round(effective_rank(np.ones((4, 4))), 3)
    (4.0, 1.0)
    """
    array = as_features(features, "features")
    mean = array.mean(0, dtype=np.float64) if center else np.zeros(array.shape[1])
    tall, offset = (array, mean) if len(array) >= array.shape[1] else (array.T, mean[:, None])
    offsets, step = np.broadcast_to(offset, tall.shape), max(1, _NUMBERS_AT_ONCE // tall.shape[1])
    # The smaller Gram matrix has the squared singular values, for far less work than an SVD.
    gram = torch.zeros(tall.shape[1], tall.shape[1], dtype=torch.float64)
    for start in range(0, len(tall), step):
        block = torch.from_numpy(tall[start : start + step] - offsets[start : start + step])
        gram.addmm_(block.T, block)
    singular_values = torch.linalg.eigvalsh(gram).clamp_min(0).sqrt()
    if singular_values.sum() == 0:
        return 1.0
    return float(torch.special.entr(singular_values / singular_values.sum()).sum().exp())
