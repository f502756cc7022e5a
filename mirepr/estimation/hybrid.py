"""The default for continuous data: a Gaussian critic, and a small network that learns what it misses."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn

from mirepr.estimation.canonical import below_one, canonical_directions, gaussian_features
from mirepr.estimation.crossfit import Fitted, Training, cross_fitted
from mirepr.estimation.gaussian import gaussian
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Observations, Sample, Views
from mirepr.mlp import mlp
from mirepr.objectives import Estimate, InfoNCE, readouts
from mirepr.pairs import Pairs
from mirepr.pairs.critics import DotCritic
from mirepr.pairs.layouts import Pairing
from mirepr.pairs.rows import Rows

# A critic as two sets of rows, whose inner products are its scores.
Features = Callable[[Views, Views], tuple[Tensor, Tensor]]

_RIDGES = (0, 0.3, 10)
_MOST_DIRECTIONS = 512
# What a further direction, or a network, must add to the log-likelihood of the validation rows.
_EVIDENCE = 2.0
# Scores made of larger terms than this lose their meaning in the float32 that the network trains in.
_LARGEST_TERM = 1e5


def hybrid(data: Observations, seed: int, training: Training) -> Finding:
    """Held-out rows read low by what the critic has yet to learn, and the rows that it trained on read high.

    So the estimate moves half-way between them, by a tenth at the most. The Gaussian formula has no such bias, and
    is taken where it reads higher still, but not far beyond the training rows.
    """
    found = cross_fitted(partial(_fit, training=training), data, seed)
    held_out, (formula, stderr) = found.estimate.mi, _significant_gaussian(data, seed)
    mi = held_out + min(found.overfit / 2, max(0, held_out) / 10)
    if formula > max(0, mi):
        mi = min(formula, held_out + found.overfit + 2 * found.stderr)
        # The formula can read high on data that is far from Gaussian.
        found = found._replace(stderr=stderr, excess=min(mi - held_out, max(0, mi) / 4) / 2)
    gain, lift = found.gain, mi - held_out
    return found._replace(
        estimate=replace(found.estimate, mi=min(mi, found.estimate.ceiling)),
        gain=lambda: gain() - lift,
        overfit=max(0, found.overfit - lift),
        nonlinear=max(0, mi - formula),
    )


def _significant_gaussian(data: Observations, seed: int) -> tuple[float, float]:
    """The Gaussian formula and its standard error, or zeros if chance may explain it."""
    x_width, y_width = (side.numbers().shape[1] for side in data.variables)
    if len(data) < 2 * (x_width + y_width):
        return 0, 0
    formula = gaussian(data, seed)
    # The formula takes the rows to be independent, and chance explains more among fewer.
    fewer = len(data) / data.independent_rows
    mi = formula.estimate.mi - x_width * y_width * (fewer - 1) / (2 * len(data))
    if mi < 1.5 * formula.stderr * math.sqrt(fewer):
        return 0, 0
    return mi, formula.stderr * math.sqrt(len(data) / data.group_count)


def fit_gaussian_critic(train: Sample, validation: Sample) -> Features:
    views: list[Callable[[Views], Tensor]] = [lambda side: side.scores, lambda side: side.linear]
    if train.x.indicators.numel() or train.y.indicators.numel():
        views.append(lambda side: side.with_indicators)
    return min((_fit_gaussian(train, validation, view) for view in views), key=partial(_misfit, rows=validation))


def _fit(train: Sample, validation: Sample, training: Training) -> Fitted:
    critic = fit_gaussian_critic(train, validation)
    if max(side.abs().max() for side in critic(train.x, train.y)) < _LARGEST_TERM:
        extended = _add_network(critic, train, validation, training)
        critic = extended if _misfit(extended, validation) + _EVIDENCE < _misfit(critic, validation) else critic
    return _calibrated(critic, validation)


def _misfit(critic: Features, rows: Sample) -> float:
    return float(InfoNCE().loss(_pairs(*critic(rows.x, rows.y), rows.ids))) * len(rows)


def _pairs(left: Tensor, right: Tensor, ids: Tensor | None) -> Pairs:
    return Pairing(DotCritic()).between(Rows(left, ids), Rows(right, ids))


def _fit_gaussian(train: Sample, validation: Sample, view: Callable[[Views], Tensor]) -> Features:
    """Directions come from the training rows. Their number and correlations come from the validation rows."""

    class Choice(NamedTuple):
        evidence: float
        features: Features

    def choice(to_x: Callable[[Tensor], Tensor], to_y: Callable[[Tensor], Tensor], on_training: Tensor) -> Choice:
        u, v = to_x(view(validation.x)), to_y(view(validation.y))
        u_scale, v_scale = (z.square().mean(0).sqrt().clamp_min(1e-6) for z in (u, v))
        # A few validation rows can agree by luck, and the training rows' correlations are too high if anything.
        correlations = below_one((u * v).mean(0) / (u_scale * v_scale)).minimum(on_training)
        gains = -len(u) / 2 * (1 - correlations.square()).log() - _EVIDENCE
        evidence, count = torch.cat([gains.new_zeros(1), gains.cumsum(0)]).max(0)

        def features(x: Views, y: Views) -> tuple[Tensor, Tensor]:
            u, v = to_x(view(x)) / u_scale, to_y(view(y)) / v_scale
            return gaussian_features(u[:, :count], v[:, :count], correlations[:count])

        return Choice(float(evidence), features)

    x, y = view(train.x), view(train.y)
    if not (x.std(0).any() and y.std(0).any()):
        return lambda x, y: (x.scores[:, :1] * 0, y.scores[:, :1] * 0)
    found = canonical_directions(x, y, ridges=_RIDGES, most=_MOST_DIRECTIONS)
    return max((choice(*each) for each in found), key=lambda each: each.evidence).features


class _Residual(nn.Module):
    """A given critic's score, rescaled, plus g(x)·h(y), which starts at zero."""

    def __init__(self, x_features: int, y_features: int, hidden: int = 64, out: int = 16) -> None:
        super().__init__()
        self.towers = nn.ModuleList(mlp(width, hidden, hidden, out) for width in (x_features, y_features))
        self.gain = nn.Parameter(torch.zeros(out))
        self.scale = nn.Parameter(torch.ones(()))

    def features(self, x: Tensor, y: Tensor, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        g, h = self.towers[0](x) * (10 * self.gain), self.towers[1](y)
        return torch.cat([left * self.scale, g], dim=1), torch.cat([right, h], dim=1)

    def forward(self, x: Tensor, y: Tensor, left: Tensor, right: Tensor, ids: Tensor | None) -> Tensor:
        return InfoNCE().loss(_pairs(*self.features(x, y, left, right), ids))


def _network_input(side: Views) -> Tensor:
    # A row's length is slow for an MLP to build, and a shared scale is a common kind of dependence.
    length = (side.scores.square().mean(1) + 0.1).log() * math.sqrt(side.scores.shape[1] / 2)
    return torch.column_stack([side.with_indicators, length]).float()


def _add_network(critic: Features, train: Sample, validation: Sample, training: Training) -> Features:
    def columns(rows: Sample) -> list[Tensor | None]:
        return [_network_input(rows.x), _network_input(rows.y), *(z.float() for z in critic(rows.x, rows.y)), rows.ids]

    network = _Residual(*(_network_input(side).shape[1] for side in (validation.x, validation.y)))
    training.until_no_gain(network, columns, train, validation)
    return lambda x, y: network.features(_network_input(x), _network_input(y), *critic(x, y))


def _calibrated(critic: Features, validation: Sample) -> Fitted:
    left, right = critic(validation.x, validation.y)

    def misfit(log_scale: float) -> float:
        # The prior holds the scale near 1 where every pair is told apart, and the rows say nothing.
        loss = InfoNCE().loss(_pairs(left * math.exp(log_scale), right, validation.ids))
        return float(loss) * len(validation) + (log_scale / 0.5) ** 2 / 2

    scale = math.exp(minimize_scalar(misfit, bounds=(-4, 1), options={"xatol": 0.02}).x)

    def pairs(rows: Sample) -> Pairs:
        left, right = critic(rows.x, rows.y)
        return _pairs(left * scale, right, rows.ids)

    def estimate(rows: Sample) -> Estimate:
        return readouts.calibrated(pairs(rows))

    offset = estimate(validation).mi - float(pairs(validation).joint.mean())
    return Fitted(lambda x, y: torch.linalg.vecdot(*critic(x, y)) * scale + offset, estimate)
