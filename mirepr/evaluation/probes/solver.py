"""Fitting a penalised linear model by L-BFGS, preconditioned with the features' covariance.

An encoder's features are strongly correlated, so plain L-BFGS needs hundreds of passes over them. This needs tens.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mirepr.evaluation.probes.inputs import Task
from mirepr.pairs.kernels import inner_products

MAX_ITERATIONS = 1000
_HISTORY, _MOST_HALVINGS = 10, 30
_ROWS_AT_ONCE = 2048
_WIDEST_COVARIANCE, _COVARIANCE_ROWS = 4096, 50_000


class Axes(NamedTuple):
    """The principal axes of some features, as columns, with the variance along each and in any direction left."""

    directions: Tensor
    variances: Tensor
    remainder: Tensor


class _Point(NamedTuple):
    weights: Tensor
    objective: float
    gradient: Tensor
    curvature: Tensor  # the loss's mean second derivative in each output


def principal_axes(x: Tensor) -> Axes:
    """Of centred rows. Only the speed of a fit depends on them, so a sample will do."""
    if x.shape[1] <= min(len(x), _WIDEST_COVARIANCE):
        sample = x[:: -(-len(x) // _COVARIANCE_ROWS)]
        covariance = sum(inner_products(part.T, part.T) for part in sample.split(_ROWS_AT_ONCE)) / len(sample)
        variances, directions = torch.linalg.eigh(covariance)
    else:
        sample = x[:: -(-2 * len(x) // _WIDEST_COVARIANCE)]
        _, lengths, transposed = torch.linalg.svd(sample, full_matrices=False)
        variances, directions = lengths.square() / len(sample), transposed.T
    variances = variances.clamp_min(1e-6 * variances.max())
    return Axes(directions, variances, variances.median())


def outputs_of(x: Tensor, weights: Tensor) -> Tensor:
    """Of shape (outputs, rows). The last column of the weights is the intercept."""
    return inner_products(weights[:, :-1].contiguous(), x) + weights[:, -1:]


def pointwise_loss(task: Task, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss summed over rows, and its first and second derivative in each output."""
    if task == "regression":
        errors = outputs - y.T
        return errors.square().sum() / 2, errors, torch.ones_like(errors)
    if task == "multilabel":
        chances = outputs.sigmoid()
        loss = F.binary_cross_entropy_with_logits(outputs, y.T, reduction="sum")
        return loss, chances - y.T, chances * (1 - chances)
    logs = outputs.log_softmax(0)
    chances = logs.clamp_min(-60).exp()  # products of denormal numbers are very slow
    errors = chances.scatter_add(0, y[None], torch.full_like(chances[:1], -1))
    return -logs.gather(0, y[None]).sum(), errors, chances * (1 - chances)


def fit_linear(
    x: Tensor, y: Tensor, task: Task, start: Tensor, axes: Axes, c: float, tolerance: float, on_pass: Callable[[], None]
) -> tuple[Tensor, bool]:
    """The weights that minimise c · loss + |weights|² / 2, and whether they are within `tolerance` of its least."""
    # Two classes have one weight vector in the usual form, which a softmax splits into two halves.
    penalty = (2 if task == "classification" and len(start) == 2 else 1) / (c * len(x))
    point = _evaluate(x, y, task, start, penalty)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=_HISTORY)
    for _ in range(MAX_ITERATIONS):
        direction = _direction(point, history, axes, penalty)
        promised = _dot(direction, point.gradient)
        if promised <= 2 * tolerance * point.objective:
            return point.weights, True
        for halvings in range(_MOST_HALVINGS):
            trial = _evaluate(x, y, task, point.weights - direction / 2**halvings, penalty)
            on_pass()
            if trial.objective < point.objective - 1e-4 * promised / 2**halvings:
                break
        else:  # rounding hides any gain that is left
            return point.weights, promised <= 1e-3 * max(point.objective, 1e-3)
        step, change = trial.weights - point.weights, trial.gradient - point.gradient
        if (overlap := _dot(step, change)) > 0:
            history.append((step, change, overlap))
        point = trial
    return point.weights, False


def _evaluate(x: Tensor, y: Tensor, task: Task, weights: Tensor, penalty: float) -> _Point:
    gradient, curvature, losses = torch.zeros_like(weights), torch.zeros_like(weights[:, :1]), []
    # Both products use a block of rows while it is in the cache.
    for rows, targets in zip(x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True):
        loss, errors, second = pointwise_loss(task, outputs_of(rows, weights), targets)
        gradient[:, :-1] += inner_products(errors, rows.T)
        gradient[:, -1] += errors.sum(1)
        curvature += second.sum(1, keepdim=True)
        losses.append(loss)
    slopes = weights[:, :-1]
    gradient /= len(x)
    gradient[:, :-1] += penalty * slopes
    objective = sum(torch.stack(losses).tolist()) / len(x) + penalty * _dot(slopes, slopes) / 2
    return _Point(weights, objective, gradient, curvature / len(x) + 1e-9)


def _direction(point: _Point, history: deque[tuple[Tensor, Tensor, float]], axes: Axes, penalty: float) -> Tensor:
    """L-BFGS's two loops, around the inverse of the Hessian that equal curvature in every row would give."""

    def precondition(gradient: Tensor) -> Tensor:
        slopes, along = gradient[:, :-1], gradient[:, :-1] @ axes.directions
        gains = 1 / (point.curvature * axes.variances + penalty)
        is_complete = axes.directions.shape[0] == axes.directions.shape[1]
        other_gain = 0 if is_complete else 1 / (point.curvature * axes.remainder + penalty)
        slopes = (along * (gains - other_gain)) @ axes.directions.T + slopes * other_gain
        return torch.cat([slopes, gradient[:, -1:] / point.curvature], dim=1)

    direction, shares = point.gradient.clone(), []
    for step, change, overlap in reversed(history):
        shares.append(_dot(step, direction) / overlap)
        direction.sub_(change, alpha=shares[-1])
    direction = precondition(direction)
    if history:
        _, change, overlap = history[-1]
        direction *= overlap / _dot(change, precondition(change))
    for (step, change, overlap), share in zip(history, reversed(shares), strict=True):
        direction.add_(step, alpha=share - _dot(change, direction) / overlap)
    return direction


def _dot(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum())
