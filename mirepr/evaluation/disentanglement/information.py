"""InfoMEC, which scores modularity apart from compactness, and so allows an angle or a hue to take two latents."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import entropy

from mirepr.evaluation.disentanglement.factors import read_codes

_NEIGHBOURS = 10
_LEAST_RANGE = 1 / 20  # of the widest latent's, for a latent to be active


@dataclass(frozen=True)
class InfoMEC:
    """Three scores from 0 to 1, and the latent × factor matrix of MI over each factor's entropy.

    Attributes:
        modularity: How far each active latent tells of one factor only.
        compactness: How far each factor is held by one latent only.
        explicitness: The share of each factor's entropy that a logistic regression on the latents removes.
        factors: The caller's column for each of the matrix's.
    """

    modularity: float
    compactness: float
    explicitness: float
    matrix: np.ndarray = field(repr=False)
    factors: list[int] = field(repr=False)


def infomec(latents: Any, factors: Any, *, samples: int = 10_000, seed: int = 0) -> InfoMEC:
    """Information modularity, explicitness and compactness (Hsu et al., 2023).

    The MI is Ross's nearest-neighbour estimate, which needs no bins. A latent whose range is under a twentieth
    of the widest is inactive, and takes no part in modularity or compactness.

    Args:
        latents: Of shape (rows, latents).
        factors: The true factors, of shape (rows, factors).
        samples: The most rows to use.
        seed: The seed that picks them.

    >>> factors = np.random.default_rng(0).integers(4, size=(1000, 2))
    >>> result = infomec(np.column_stack([factors, factors[:, 0]]), factors)
    >>> round(result.modularity, 1), round(result.compactness, 1)
    (1.0, 0.6)
    """
    from sklearn.feature_selection import mutual_info_classif

    codes = read_codes(latents, factors)
    (latents, factors), _ = codes.sample(samples, 0, seed)
    ranges = np.ptp(latents, axis=0)
    matrix, varying = np.zeros((latents.shape[1], factors.shape[1])), latents[:, ranges > 0].astype(np.float64)
    if not varying.size:
        return InfoMEC(0.0, 0.0, 0.0, matrix, codes.columns)
    standard = (varying - varying.mean(0)) / varying.std(0)
    for column, factor in enumerate(factors.T):
        if np.bincount(factor).max() > 1 and np.ptp(factor):
            information = mutual_info_classif(standard, factor, n_neighbors=_NEIGHBOURS, random_state=seed)
            matrix[ranges > 0, column] = information / entropy(np.bincount(factor))
    active = matrix[ranges > _LEAST_RANGE * ranges.max()]
    explicitness = np.mean([_share_predicted(standard, factor) for factor in factors.T if np.ptp(factor)] or [0])
    return InfoMEC(_exclusiveness(active), _exclusiveness(active.T), float(explicitness), matrix, codes.columns)


def _exclusiveness(matrix: np.ndarray) -> float:
    """The mean share that each row's largest entry has of its sum, rescaled so that an even or empty row gives 0."""
    width, sums = matrix.shape[1], matrix.sum(1)
    if width == 1:
        return float((sums > 0).mean())
    shares = np.divide(matrix.max(1), sums, out=np.full(len(matrix), 1 / width), where=sums > 0)
    return float((shares.mean() - 1 / width) / (1 - 1 / width))


def _share_predicted(latents: np.ndarray, factor: np.ndarray) -> float:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    with warnings.catch_warnings():
        # With no penalty the weights of a separable factor grow for ever, long after the score has settled.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        model = LogisticRegression(C=1e12).fit(latents, factor)
    return max(0.0, 1 - log_loss(factor, model.predict_proba(latents)) / entropy(np.bincount(factor)))
