"""Canonical correlations, and the pointwise mutual information of a Gaussian that has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# 1 − ρ² stays above this, which float64 still resolves. It allows 12 nats in one direction.
_LEAST_UNEXPLAINED = 1e-11


@dataclass(frozen=True)
class Projection:
    mean: Tensor
    weights: Tensor
    rank: int  # of the rows that it was fitted on

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.weights


def canonical_directions(
    x: Tensor, y: Tensor, *, ridges: Sequence[float], most: int
) -> Iterator[tuple[Projection, Projection, Tensor]]:
    """For each ridge, maps of x and y to pairs of unit variance, and the pairs' correlations, largest first.

    A ridge is relative to the mean variance. Only the `most` leading principal axes of a side are used.
    """
    means = [x.mean(0), y.mean(0)]
    axes, variances, rotated = zip(
        *(principal_axes(z - m, most) for z, m in zip((x, y), means, strict=True)), strict=True
    )
    cross = rotated[0].T @ rotated[1] / len(x)
    for ridge in ridges:
        scales = [(variance + ridge * variance.mean()).rsqrt() for variance in variances]
        left, _, right = torch.linalg.svd(scales[0][:, None] * cross * scales[1], full_matrices=False)
        weights = [scale[:, None] * turn for scale, turn in zip(scales, (left, right.T), strict=True)]
        weights = [w / (variance @ w.square()).sqrt() for w, variance in zip(weights, variances, strict=True)]
        to_x, to_y = (Projection(m, a @ w, len(w)) for m, a, w in zip(means, axes, weights, strict=True))
        yield to_x, to_y, below_one((weights[0] * (cross @ weights[1])).sum(0))


def below_one(correlations: Tensor) -> Tensor:
    return correlations.clamp(0, (1 - _LEAST_UNEXPLAINED) ** 0.5)


def gaussian_features(u: Tensor, v: Tensor, correlations: Tensor) -> tuple[Tensor, Tensor]:
    """Rows whose inner product is the PMI of u and v, whose columns pair up with these correlations."""
    unexplained = 1 - correlations.square()
    cross, own = (correlations / unexplained).sqrt(), -correlations.square() / (2 * unexplained)
    constant = -unexplained.log().sum() / 2
    return (
        torch.column_stack([u * cross, u.square() @ own + constant, u.new_ones(len(u), 1)]),
        torch.column_stack([v * cross, v.new_ones(len(v), 1), v.square() @ own]),
    )


def principal_axes(centred: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The axes that have any variance, their variances, and the rows along them."""
    if centred.shape[1] > most:
        _, lengths, axes = torch.svd_lowrank(centred, min(most, len(centred)))
        variances = lengths.square() / len(centred)
    else:
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    kept = variances > 1e-12 * variances.max()
    return axes[:, kept], variances[kept], centred @ axes[:, kept]
