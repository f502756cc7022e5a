"""The linear probe."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from mirepr.data.splits import hold_out
from mirepr.evaluation.probes.inputs import ProbeResult, count_hits, read_probe_data

_MAX_ITERATIONS = 1000


def linear_probe(
    train_x: Any,
    train_y: Any,
    test_x: Any,
    test_y: Any,
    *,
    cs: Sequence[float] = (1e-4, 1e-3, 1e-2, 1e-1, 1, 10, 100),
    validation: float = 0.2,
    seed: int = 0,
) -> ProbeResult:
    """Accuracy of logistic regression on standardised features.

    The inverse penalty is the one of `cs` that does best on a `validation` share of the training rows.
    The model is then fitted on all of them. Features are arrays or tensors, and labels numbers or text.

    >>> x, y = [[-2.0], [-1], [1], [2]], ["low", "low", "high", "high"]
    >>> linear_probe(x, y, [[-3.0], [3]], ["low", "high"]).top1
    1.0
    """
    if len(cs) == 0 or min(cs) <= 0:
        raise ValueError(f"cs must be positive numbers, got {cs}")
    data = read_probe_data(train_x, train_y, test_x, test_y)
    if data.train_y.max() == 0:
        raise ValueError("train_y has one class, and a linear probe needs two or more")
    scaler = StandardScaler().fit(data.train_x)
    x, y = scaler.transform(data.train_x), data.train_y

    # Each fit starts from the one before, so the path from strong to weak penalties costs little more than one.
    model = LogisticRegression(max_iter=_MAX_ITERATIONS, warm_start=True)
    # NumPy's and SciPy's thread pools take turns in L-BFGS, and each spins while the other works.
    with warnings.catch_warnings(), threadpool_limits(1, "blas"):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        _choose_penalty(model, x, y, sorted(cs), hold_out(y, validation, seed))
        model.fit(x, y)
    hits = count_hits(_class_scores(model, scaler.transform(data.test_x)), data.test_y)
    top1, top5 = (hits / len(data.test_y)).tolist()
    return ProbeResult(top1, top5, model.C)


def _choose_penalty(model: LogisticRegression, x: np.ndarray, y: np.ndarray, cs: list[float], held: np.ndarray) -> None:
    """Leaves the model at the best penalty, with the weights that it had there."""
    if len(cs) == 1 or not held.any():
        model.C = cs[len(cs) // 2]
        return
    fit_x, fit_y, held_x, held_y = x[~held], y[~held], x[held], y[held]
    trials = []
    for model.C in cs:
        scores = _class_scores(model.fit(fit_x, fit_y), held_x)
        log_likelihood = (scores[np.arange(len(held_y)), held_y] - np.logaddexp.reduce(scores, axis=1)).sum()
        trials.append(((count_hits(scores, held_y)[0], log_likelihood), model.C, model.coef_, model.intercept_))
        # Once both measures fall, weaker penalties only overfit further, and they are the slow ones to fit.
        if len(trials) > 1 and all(new < old for new, old in zip(trials[-1][0], trials[-2][0], strict=True)):
            break
    _, model.C, model.coef_, model.intercept_ = max(trials, key=lambda trial: trial[0])


def _class_scores(model: LogisticRegression, x: np.ndarray) -> np.ndarray:
    scores = model.decision_function(x)
    return np.stack([np.zeros_like(scores), scores], axis=1) if scores.ndim == 1 else scores
