"""The other methods that `cross_fitted` runs: a named objective, a likelihood, or a kernel density."""

import math
from collections.abc import Callable
from typing import Any

import torch
from scipy.stats import gaussian_kde
from torch import Tensor

from mirepr.estimation.canonical import canonical_directions
from mirepr.estimation.crossfit import BLOCK_ROWS, Fitted, Training, mean_of
from mirepr.estimation.neural import NeuralEstimator
from mirepr.estimation.samples import Sample, Views
from mirepr.objectives import Estimate, readouts
from mirepr.pairs.critics import SeparableCritic
from mirepr.regularizers.likelihood import BarberAgakovLoss

MAX_KERNEL_COLUMNS = 10
MAX_CLASSES = 10_000
_MOST_KERNELS = 5000


def _inputs(side: Views) -> Tensor:
    return side.with_indicators.float()


def fit_critic(train: Sample, validation: Sample, *, method: str, training: Training, **options: Any) -> Fitted:
    widths = [_inputs(side).shape[1] for side in (validation.x, validation.y)]
    estimator = NeuralEstimator(method, *widths, critic=SeparableCritic(*widths, hidden=64), **options)
    training.until_no_gain(_WithIds(estimator), lambda z: [_inputs(z.x), _inputs(z.y), z.ids], train, validation)
    pairs = estimator.pmi_pairs(_inputs(validation.x), _inputs(validation.y), validation.ids)
    offset = readouts.calibrated(pairs).mi - float(pairs.joint.mean())

    def estimate(rows: Sample) -> Estimate:
        return estimator.estimate(_inputs(rows.x), _inputs(rows.y), ids=rows.ids)

    return Fitted(lambda x, y: estimator.pmi(_inputs(x), _inputs(y)) + offset, estimate)


class _WithIds(torch.nn.Module):
    def __init__(self, estimator: NeuralEstimator) -> None:
        super().__init__()
        self.estimator = estimator

    def forward(self, x: Tensor, y: Tensor, ids: Tensor | None) -> Tensor:
        return self.estimator(x, y, ids=ids)


def fit_label_network(
    train: Sample, validation: Sample, log_shares: Tensor, training: Training
) -> Callable[[Views], Tensor]:
    """A network's log q(class | row) − log p(class), for every class of y."""
    classifier = BarberAgakovLoss(_inputs(validation.x).shape[1], classes=len(log_shares), hidden=64)
    _start_from(classifier, log_shares)
    training.until_no_gain(classifier, lambda z: [_inputs(z.x), z.y.classes], train, validation)
    return lambda x: classifier.network(_inputs(x)).log_softmax(1) - log_shares


def fit_cross_entropy(train: Sample, validation: Sample, *, counts: Tensor, training: Training) -> Fitted:
    """H(Y) less the cross-entropy of a network. `counts` has one for each of y's classes."""
    network = fit_label_network(train, validation, (counts / counts.sum()).log().float(), training)

    def pmi(x: Views, y: Views) -> Tensor:
        blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, len(y.classes), BLOCK_ROWS)]
        scores = [network(x.select(rows)).gather(1, y.classes[rows, None].clamp_min(0)) for rows in blocks]
        return torch.cat(scores)[:, 0] * (y.classes >= 0)

    return mean_of(pmi, is_lower_bound=True)


def fit_regression(train: Sample, validation: Sample, *, training: Training) -> Fitted:
    """Barber and Agakov's bound with a Gaussian q(y | x), taking H(Y) to be that of a Gaussian.

    That is exact for one continuous column, whose normal scores are Gaussian. For more it can read high.
    """
    ((_, whitened, _),) = canonical_directions(train.y.scores, train.y.scores, ridges=[0], most=len(train))
    width = whitened.weights.shape[1]
    regression = BarberAgakovLoss(_inputs(validation.x).shape[1], dims=width, hidden=64)
    _start_from(regression, torch.zeros(2 * width))
    training.until_no_gain(regression, lambda z: [_inputs(z.x), whitened(z.y.scores).float()], train, validation)

    def pmi(x: Views, y: Views) -> Tensor:
        target = whitened(y.scores).float()
        return regression.log_q(_inputs(x), target) + (target.square() + math.log(2 * math.pi)).sum(1) / 2

    return mean_of(pmi, is_lower_bound=width == 1)


def _start_from(predictor: BarberAgakovLoss, outputs: Tensor) -> None:
    """Start at the marginal, so that stopping at once reads 0."""
    predictor.network[-1].load_state_dict({"weight": 0 * predictor.network[-1].weight, "bias": outputs})  # type: ignore[operator]


def fit_kernel_density(train: Sample, validation: Sample) -> Fitted:
    """A Gaussian kernel density of the pairs over its own two marginals, at the likeliest bandwidth."""

    def joined(x: Views, y: Views) -> Any:
        return torch.cat([x.scores, y.scores], dim=1).numpy().T

    points, held = joined(train.x, train.y)[:, :_MOST_KERNELS], joined(validation.x, validation.y)
    if len(points) > MAX_KERNEL_COLUMNS:
        raise ValueError(f"kde takes up to {MAX_KERNEL_COLUMNS} columns in all, got {len(points)}")
    # Without this, columns that are functions of each other would have no density.
    points = points + 1e-3 * torch.randn(points.shape).numpy()
    scott = points.shape[1] ** (-1 / (len(points) + 4))
    joint = max((gaussian_kde(points, scott * f) for f in (0.35, 0.5, 0.7, 1, 1.4)), key=lambda k: k.logpdf(held).sum())
    sides = [range(train.x.scores.shape[1]), range(train.x.scores.shape[1], len(points))]

    def pmi(x: Views, y: Views) -> Tensor:
        rows = joined(x, y)
        return torch.from_numpy(joint.logpdf(rows) - sum(joint.marginal(at).logpdf(rows[at]) for at in sides))

    return mean_of(pmi)
