"""The information about a label: its entropy, less the cross-entropy of several classifiers' pooled predictions."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from mirepr.estimation.crossfit import BLOCK_ROWS, Fold, Training, a_quarter, encoded, folds, standard_error
from mirepr.estimation.hybrid import fit_gaussian_critic
from mirepr.estimation.learned import fit_label_network
from mirepr.estimation.result import Finding, Witness
from mirepr.estimation.samples import Observations, Sample, Values, Views
from mirepr.objectives import Estimate

# From rows to log q(class | row) − log p(class), up to a constant for each row: (rows, classes, classifiers).
Classifiers = Callable[[Views], Tensor]

MOST_CLASSES = 100
_MOST_KERNEL_ROWS = 1500
# Trees are grown for up to this many columns times classes. Beyond that they are slow, and seldom the best.
_MOST_BOOSTED = 200
# Each is a multiple of the kernel's usual sharpness, and a ridge: for clean labels, for noisy ones, for fine ones.
_KERNELS = ((1.0, 0.02), (1.0, 2.0), (4.0, 0.5))
# The pool's few weights are fitted on no more than this many scores of each classifier.
_MOST_POOLED = 500_000


def classifier(data: Observations, seed: int, training: Training) -> Finding:
    """Each distinct row of y is a class."""
    sample, parts = encoded(data), list(folds(data, seed))
    labels, log_shares = sample.y.classes, torch.tensor(data.y.class_counts / len(data)).log().float()
    a_row_of_class = sample.y.select(np.unique(labels, return_index=True)[1])

    def fit(fold: Fold) -> Classifiers:
        train, validation = sample.select(fold.train), sample.select(fold.validation)
        both = sample.select(np.r_[fold.validation, fold.train])
        gaussian = fit_gaussian_critic(train, validation)  # the only one that knows of any order among the classes
        network = fit_label_network(train, validation, log_shares, training)
        others = [_fit_logistic(both, log_shares, view, ridge) for view, ridge in _LINEAR_MODELS]
        others += [network, _fit_kernels(both.select(slice(_MOST_KERNEL_ROWS)), log_shares)]
        if len(data.x.columns) * len(log_shares) <= _MOST_BOOSTED:
            others.append(_fit_trees(both, log_shares))

        def scores(x: Views) -> Tensor:
            left, right = gaussian(x, a_row_of_class)
            return torch.dstack([(left @ right.T).float(), *(each(x) for each in others)])

        return scores

    def pooled(scores: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
        """The pointwise mutual information of each row with its label."""
        return -cross_entropy(scores @ weights + log_shares, labels, reduction="none") - log_shares[labels]

    def best_weights(scores: Tensor, labels: Tensor) -> Tensor:
        def misfit(weights: Tensor) -> Tensor:
            return weights.square().sum() / (8 * len(labels)) - pooled(scores, weights, labels).mean()

        return _minimised(misfit, torch.full(scores.shape[2:], 0.1), least=0)

    models = [fit(fold) for fold in parts]
    rows = np.concatenate([fold.held for fold in parts])
    scores = torch.cat([model(sample.x.select(fold.held)) for model, fold in zip(models, parts, strict=True)])
    some = slice(None, None, -(-scores[..., 0].numel() // _MOST_POOLED))
    weights = best_weights(scores[some], labels[rows][some])
    pointwise = np.empty(len(data))
    # The weights were fitted on these same rows, which flatters the result by about this much (Akaike 1974).
    pointwise[rows] = pooled(scores, weights, labels[rows]) - (weights > 0).sum() / (2 * data.group_count)

    linear = scores[some][..., : 1 + len(_LINEAR_MODELS)]
    by_linear = float(pooled(linear, best_weights(linear, labels[rows][some]), labels[rows][some]).mean())

    def pmi(x: Values, y: Values) -> np.ndarray:
        views, classes = data.x.encode(x), torch.tensor(data.y.classes_of(y))
        each = [pooled(model(views), weights, classes.clamp_min(0)) for model in models]
        return (torch.stack(each).mean(0) * (classes >= 0)).numpy()

    first = np.sort(parts[0].held[:BLOCK_ROWS])
    of_first = models[0](sample.x.select(first))

    def gain_from_more_rows() -> float:
        smaller = fit(Fold(a_quarter(parts[0].train, data), a_quarter(parts[0].validation, data), first))
        large, small = (
            float(pooled(each, best_weights(each, labels[first]), labels[first]).mean())
            for each in (of_first, smaller(sample.x.select(first)))
        )
        return large - small

    def score(x_rows: np.ndarray, y_rows: np.ndarray) -> float:
        # The pool's weights have seen these rows' labels, so the test takes the classifiers evenly.
        return float(of_first[first.searchsorted(x_rows), labels[y_rows]].mean())

    estimate = Estimate(float(pointwise.mean()), is_lower_bound=True)
    stderr = standard_error(pointwise, data)
    found = Finding(estimate, stderr, pmi, gain_from_more_rows, nonlinear=max(0, estimate.mi - by_linear))
    return found._replace(pointwise=pointwise, witness=Witness(first, score))


_LINEAR_MODELS: tuple[tuple[Callable[[Views], Tensor], float], ...] = (
    (lambda side: side.linear.float(), 1.0),
    (lambda side: side.with_indicators.float(), 10.0),
)


def _fit_logistic(train: Sample, log_shares: Tensor, view: Callable[[Views], Tensor], ridge: float) -> Classifiers:
    inputs = view(train.x)
    centre = inputs.mean(0)
    inputs -= centre

    def misfit(weights: Tensor) -> Tensor:
        logits = torch.addmm(weights[0] + log_shares, inputs, weights[1:])
        return cross_entropy(logits, train.y.classes) + ridge * weights.square().sum() / (2 * len(train))

    weights = _minimised(misfit, torch.zeros(inputs.shape[1] + 1, len(log_shares)))
    return lambda x: (view(x) - centre) @ weights[1:] + weights[0]


def _fit_kernels(train: Sample, log_shares: Tensor) -> Classifiers:
    """Kernel ridge regression of the classes' indicators, with each of `_KERNELS`."""
    points = train.x.scores.float()
    distances = torch.cdist(points, points).square()
    usual = distances.mean().clamp_min(1e-6)
    targets = one_hot(train.y.classes, len(log_shares)) - log_shares.exp()
    solutions = [
        torch.linalg.solve((-sharpness / usual * distances).exp() + ridge * torch.eye(len(points)), 10 * targets)
        for sharpness, ridge in _KERNELS
    ]

    def scores(rows: Tensor) -> Tensor:
        scaled = torch.cdist(rows, points).square() / usual
        return torch.dstack([(-s * scaled).exp() @ each for (s, _), each in zip(_KERNELS, solutions, strict=True)])

    return lambda x: torch.cat([scores(rows) for rows in x.scores.float().split(BLOCK_ROWS)])


def _fit_trees(train: Sample, log_shares: Tensor) -> Classifiers:
    """Boosted trees find thresholds, and pass over columns that tell nothing."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    if len(present := train.y.classes.unique()) < 2:
        return lambda x: torch.zeros(len(x.scores), len(log_shares))
    leaves = min(16, 4 + len(train) // 200)
    trees = HistGradientBoostingClassifier(
        learning_rate=0.2,
        max_iter=40,
        max_leaf_nodes=leaves,
        l2_regularization=1.0,
        early_stopping=False,
        random_state=0,
    ).fit(train.x.scores.numpy(), train.y.classes.numpy())

    def scores(x: Views) -> Tensor:
        logits = torch.zeros(len(x.scores), len(log_shares))
        logits[:, present] = (
            torch.tensor(trees.predict_proba(x.scores.numpy())).float().add(1e-6).log() - log_shares[present]
        )
        return logits

    return scores


def _minimised(function: Callable[[Tensor], Tensor], start: Tensor, least: float | None = None) -> Tensor:
    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        gradient, value = torch.func.grad_and_value(function)(torch.tensor(point).float().view_as(start))
        return float(value), gradient.double().numpy().ravel()

    bounds = None if least is None else [(least, None)] * start.numel()
    options = {"maxiter": 60, "ftol": 1e-5}
    found = minimize(value_and_gradient, start.ravel(), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return torch.tensor(found.x).float().view_as(start)
