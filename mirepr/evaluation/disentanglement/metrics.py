"""Disentanglement metrics, by the protocols of disentanglement_lib (Locatello et al. 2019).

Each takes `latents` of shape (rows, latents) and `factors` of shape (rows, factors), for any subset of a data
set. Constant factors are left out, and continuous ones are cut into 20 bins. A latent whose SD is below 1e-5,
and below 1e-5 of the largest, counts as constant.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.stats import entropy
from sklearn.metrics import mutual_info_score

from mirepr.evaluation.disentanglement.factors import read_codes


@dataclass(frozen=True)
class Disentanglement:
    """A score from 0 to 1, and the latent × factor matrix that it comes from.

    `factors` gives the caller's column for each of the matrix's.
    """

    score: float
    matrix: np.ndarray = field(repr=False)
    factors: list[int] = field(repr=False)


@dataclass(frozen=True)
class DCI(Disentanglement):
    """`score` is the D, disentanglement. `informativeness` is the trees' mean accuracy on held-out rows."""

    completeness: float
    informativeness: float


def mig(latents: Any, factors: Any, *, samples: int = 10_000, bins: int = 20, seed: int = 0) -> Disentanglement:
    """The mutual information gap (Chen et al. 2018). The matrix has each MI over its factor's entropy.

    >>> factors = np.random.default_rng(0).integers(10, size=(5000, 2))
    >>> round(mig(factors, factors).score, 2), round(mig(factors @ [[1, 1], [1, -1]], factors).score, 2)
    (1.0, 0.01)
    """
    codes = read_codes(latents, factors)
    (latents, factors), _ = codes.sample(samples, 0, seed)
    binned = [np.digitize(latent, np.histogram_bin_edges(latent, bins)[:-1]) for latent in latents.T.astype(float)]
    information = np.array([[mutual_info_score(latent, factor) for factor in factors.T] for latent in binned])
    matrix = information / np.maximum([entropy(np.bincount(factor)) for factor in factors.T], 1e-12)
    return Disentanglement(_mean_gap(matrix), matrix, codes.columns)


def sap(latents: Any, factors: Any, *, train: int = 10_000, test: int = 5000, seed: int = 0) -> Disentanglement:
    """Separated attribute predictability (Kumar et al. 2018), from a linear SVM's accuracy on each latent."""
    from sklearn.svm import LinearSVC

    codes = read_codes(latents, factors)
    (train_x, train_y), (test_x, test_y) = codes.sample(train, test, seed)
    matrix = np.ones((train_x.shape[1], train_y.shape[1]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        for latent, factor in np.ndindex(matrix.shape):
            if np.ptp(train_y[:, factor]):
                model = LinearSVC(C=0.01, class_weight="balanced").fit(train_x[:, [latent]], train_y[:, factor])
                matrix[latent, factor] = model.score(test_x[:, [latent]], test_y[:, factor])
    return Disentanglement(_mean_gap(matrix), matrix, codes.columns)


def dci(latents: Any, factors: Any, *, train: int = 10_000, test: int = 5000, seed: int = 0) -> DCI:
    """Disentanglement, completeness and informativeness (Eastwood and Williams 2018).

    The matrix has each latent's importance to gradient-boosted trees that predict the factor.
    """
    from mirepr.evaluation.disentanglement.boosting import boosted_importances

    codes = read_codes(latents, factors)
    (train_x, train_y), (test_x, test_y) = codes.sample(train, test, seed)
    importances, predictions = zip(*(boosted_importances(train_x, y, test_x) for y in train_y.T), strict=True)
    matrix, accuracy = np.column_stack(importances), float((np.column_stack(predictions) == test_y).mean())
    return DCI(_concentration(matrix), matrix, codes.columns, _concentration(matrix.T), accuracy)


def factorvae_score(
    latents: Any, factors: Any, *, train: int = 10_000, test: int = 5000, batch_size: int = 64, seed: int = 0
) -> Disentanglement:
    """How often the latent that varies least tells which factor was held fixed (Kim and Mnih 2018).

    `train` and `test` count votes, and the matrix has the training votes. Latents whose SD is below 0.05
    take no part.
    """
    codes, random = read_codes(latents, factors), np.random.default_rng(seed)
    spread = codes.latents.std(0, ddof=1, dtype=np.float64)
    active = np.flatnonzero(spread >= 0.05)
    votes = np.zeros((2, len(spread), len(codes.columns)))
    if not active.size:
        return Disentanglement(0.0, votes[0], codes.columns)
    standard = codes.latents[:, active] / spread[active]
    fixed = random.integers(len(codes.columns), size=train + test)
    for factor, classes in enumerate(codes.factors.T):
        by_class, sizes = np.argsort(classes), np.bincount(classes)
        turns = np.flatnonzero(fixed == factor)
        for some in np.array_split(turns, 1 + len(turns) * batch_size * len(active) // 2**22):
            held = random.choice(classes, (len(some), 1))
            rows = by_class[(sizes.cumsum() - sizes)[held] + random.integers(sizes[held], size=(len(some), batch_size))]
            cells: Any = ((some >= train).astype(int), active[standard[rows].var(1).argmin(1)], factor)
            np.add.at(votes, cells, 1)
    right = np.take_along_axis(votes[1], votes[0].argmax(1, keepdims=True), 1)
    return Disentanglement(float(right.sum() / test), votes[0], codes.columns)


def _mean_gap(matrix: np.ndarray) -> float:
    second, first = np.sort(matrix, axis=0)[-2:]
    return float((first - second).mean())


def _concentration(matrix: np.ndarray) -> float:
    """One less each row's normalised entropy, weighted by the row's share of the whole."""
    if matrix.shape[1] == 1 or not matrix.any():
        return float(matrix.any())
    return float(np.average(1 - entropy(matrix + 1e-11, base=matrix.shape[1], axis=1), weights=matrix.sum(1)))
