"""How a probe's predictions become scores."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mirepr.evaluation.probes.inputs import ProbeData, Task

_Z = 1.959964
_JACKKNIFE_GROUPS = 20


def _score(name: str, meaning: str) -> Any:
    def get(result: "ProbeResult") -> float:
        if name not in result.scores:
            raise AttributeError(f"this probe's task was {result.task}, so it has {', '.join(result.scores)}")
        return result.scores[name]

    return property(get, doc=meaning)


@dataclass(frozen=True)
class ProbeResult:
    """A probe's scores on the test rows. Each of `scores` is also an attribute, such as `top1`.

    Attributes:
        task: "classification", "multilabel" or "regression".
        scores: The task's scores by name. The first is its main one: `top1`, `map` or `r2`.
        interval: A 95% interval for the main score, which takes the fitted probe as fixed.
        per_class: The main score of each class, label or target column that the test rows have.
        unseen_classes: The test classes that no training row has. Their rows count as wrong.
        c: The inverse penalty that a linear probe chose.
        k: The number of neighbours that voted in a kNN probe.
        converged: Whether a linear probe's fit reached its optimum.
    """

    task: Task
    scores: dict[str, float]
    interval: tuple[float, float]
    per_class: dict[Any, float] = field(compare=False, repr=False)
    unseen_classes: tuple[Any, ...] = field(default=(), compare=False)
    c: float | None = None
    k: int | None = None
    converged: bool = True

    top1 = _score("top1", "The share of rows whose class comes first.")
    top5 = _score("top5", "The share of rows whose class is among the first five.")
    balanced_top1 = _score("balanced_top1", "The mean of the classes' accuracies.")
    majority_share = _score("majority_share", "The accuracy of always naming the commonest test class.")
    map = _score("map", "The mean of the labels' average precisions.")
    f1 = _score("f1", "The F1 over all rows and labels, where a label is predicted above a probability of a half.")
    r2 = _score("r2", "The share of the targets' variance that is explained, as a mean over their columns.")
    mae = _score("mae", "The mean absolute error, in the targets' units.")


def score_predictions(data: ProbeData, predictions: Iterable[np.ndarray], **details: Any) -> ProbeResult:
    """From each run of test rows in turn: their classes' scores, their labels' probabilities or their targets."""
    if data.task == "classification":
        return _score_classes(data, predictions, details)
    truth, predicted = data.test_y, np.concatenate(list(predictions))
    by_column = _average_precisions if data.task == "multilabel" else _explained_shares
    each = by_column(truth, predicted)
    if np.isnan(each).all():
        raise ValueError("test_y has nothing to predict: its labels are all absent, or its targets all equal")
    main = float(np.nanmean(each))
    if data.task == "multilabel":
        is_predicted = predicted > 0.5
        scores = {"map": main, "f1": float(2 * truth[is_predicted].sum() / (truth.sum() + is_predicted.sum()))}
    else:
        scores = {"r2": main, "mae": float(np.abs(truth - predicted).mean())}
    margin = _jackknife_margin(by_column, truth, predicted)
    interval = (max(main - margin, 0.0 if data.task == "multilabel" else -np.inf), min(main + margin, 1.0))
    per_class = {name: float(value) for name, value in zip(data.names, each, strict=True) if not np.isnan(value)}
    return ProbeResult(data.task, scores, interval, per_class, **details)


def count_hits(class_scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the chance that its class is first and that it is in the first five, with ties as a fair draw."""
    is_known = labels < class_scores.shape[1]
    own = np.take_along_axis(class_scores, np.where(is_known, labels, 0)[:, None], axis=1)
    above, tied = (class_scores > own).sum(1), (class_scores == own).sum(1)
    return np.stack([((k - above) / tied).clip(0, 1) * is_known for k in (1, 5)], axis=1)


def _score_classes(data: ProbeData, predictions: Iterable[np.ndarray], details: dict[str, Any]) -> ProbeResult:
    parts, start = [], 0
    for class_scores in predictions:
        parts.append(count_hits(class_scores, data.test_y[start : start + len(class_scores)]))
        start += len(class_scores)
    hits, sizes = np.concatenate(parts), np.bincount(data.test_y)
    present = np.flatnonzero(sizes)
    accuracies = np.bincount(data.test_y, hits[:, 0])[present] / sizes[present]
    top1, top5 = hits.mean(0).tolist()
    scores = {
        "top1": top1,
        "top5": top5,
        "balanced_top1": float(accuracies.mean()),
        "majority_share": float(sizes.max() / len(hits)),
    }
    per_class = dict(zip([data.names[code] for code in present], accuracies.tolist(), strict=True))
    unseen = tuple(data.names[data.outputs :])
    return ProbeResult(data.task, scores, _wilson_interval(top1, len(hits)), per_class, unseen, **details)


def _wilson_interval(share: float, rows: int) -> tuple[float, float]:
    centre = (share * rows + _Z**2 / 2) / (rows + _Z**2)
    margin = _Z * (share * (1 - share) * rows + _Z**2 / 4) ** 0.5 / (rows + _Z**2)
    return max(0.0, min(centre - margin, share)), min(1.0, max(centre + margin, share))


def _average_precisions(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Of each label, or NaN for one that no row has. Rows of equal score share the precision of the last."""
    precisions = np.full(truth.shape[1], np.nan)
    for column in np.flatnonzero(truth.any(0)):
        ranked, positives = np.sort(predicted[:, column]), np.sort(predicted[truth[:, column] == 1, column])
        found = len(positives) - positives.searchsorted(positives)
        precisions[column] = (found / (len(ranked) - ranked.searchsorted(positives))).mean()
    return precisions


def _explained_shares(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """R² of each column, or NaN for one that is constant."""
    variances = np.where(np.ptp(truth, axis=0) > 0, truth.var(0), np.nan)
    return 1 - np.square(truth - predicted).mean(0) / variances


def _jackknife_margin(by_column: Callable[..., np.ndarray], truth: np.ndarray, predicted: np.ndarray) -> float:
    """Half of a 95% interval, from how the score moves as each of some random groups of rows is left out."""
    from scipy.special import stdtrit

    count = min(_JACKKNIFE_GROUPS, len(truth))
    if count < 3:
        return float("inf")
    groups = np.random.default_rng(0).permutation(len(truth)) % count
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a group may hold all that varies
        values = [np.nanmean(by_column(truth[groups != group], predicted[groups != group])) for group in range(count)]
    return float(stdtrit(count - 1, 0.975) * np.sqrt((count - 1) * np.nanvar(values)))
