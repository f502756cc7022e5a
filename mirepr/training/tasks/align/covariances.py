"""The linear algebra of ridge CCA: from two sides' moments to their weighted canonical directions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_DIRECTIONS = 512
_RIDGE_STEP = 4.0

# A side's ridge is `_RIDGE_STEP` to this power, times its mean variance.
Ridges = tuple[int, int]


class Weighting(NamedTuple):
    """Directions are weighted by a power of their fitted correlations, or by those measured on held-out rows."""

    is_measured: bool
    power: float


def leading_axes(symmetric: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
    """The eigenvalues that float32 resolves, largest first, and their vectors. There is always one."""
    values, axes = torch.linalg.eigh(symmetric)
    count = max(1, int((values > 1e-6 * values[-1]).sum()))
    return values.flip(0)[:count][:most].clamp_min(1e-12), axes.flip(1)[:, :count][:, :most]


def moments_of(x: Tensor, y: Tensor) -> list[Tensor]:
    """Sums over the rows, so those of a part can be taken from those of the whole."""
    return [part.double() for part in (torch.tensor(len(x)), x.sum(0), y.sum(0), x.T @ x, y.T @ y, x.T @ y)]


class _Directions(NamedTuple):
    """Canonical directions in terms of each side's axes, and their correlations as the ridges shrink them."""

    sides: list[Tensor]
    correlations: Tensor


class Covariances:
    """The principal axes of two sides, and the covariance between them."""

    def __init__(self, moments: Sequence[Tensor]) -> None:
        x, y, xx, yy, xy = (moment / moments[0] for moment in moments[1:])
        self.means = x.float(), y.float()
        own = [leading_axes((second - mean.outer(mean)).float()) for second, mean in ((xx, x), (yy, y))]
        self.variances, self.axes = zip(*own, strict=True)
        self.cross = self.axes[0].T @ (xy - x.outer(y)).float() @ self.axes[1]
        self._solved: dict[Ridges, _Directions] = {}

    def directions(self, ridges: Ridges, choice: Weighting, measured: Tensor | None = None) -> list[Tensor]:
        """Each side's weighted directions. `measured` has their correlations on held-out rows."""
        if ridges not in self._solved:
            self._solved[ridges] = self._solve(ridges)
        sides, fitted = self._solved[ridges]
        if not choice.is_measured:
            return [side * (fitted / fitted[0]) ** choice.power for side in sides]
        unit = [w / (v @ w.square()).sqrt().clamp_min(1e-12) for w, v in zip(sides, self.variances, strict=True)]
        if measured is None:
            return unit
        # A Gaussian's PMI weighs the product along a direction by ρ / (1 − ρ²).
        weights = (measured / (1 - measured.square()))[: len(fitted)] ** choice.power
        return [side[:, : len(weights)] * weights for side in unit]

    def _solve(self, ridges: Ridges) -> _Directions:
        scales = [(v + _RIDGE_STEP**power * v.mean()).rsqrt() for v, power in zip(self.variances, ridges, strict=True)]
        left, correlations, right = _leading_svd(scales[0][:, None] * self.cross * scales[1])
        return _Directions([scales[0][:, None] * left, scales[1][:, None] * right], correlations)


def _leading_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By way of the smaller Gram matrix, which is several times as fast as a full SVD."""
    if matrix.shape[0] < matrix.shape[1]:
        return _leading_svd(matrix.T)[::-1]
    squares, right = leading_axes(matrix.T @ matrix, _MOST_DIRECTIONS)
    return F.normalize(matrix @ right, dim=0), squares.sqrt(), right
