"""From a pair's cosine to its pointwise mutual information."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from mirepr.pairs import softplus

# The curve bends where these shares of the matching pairs score lower.
_BENDS = (0.05, 0.3, 0.7)
_MAX_NEGATIVES = 400_000


class Calibration(nn.Module):
    """A rising, piecewise linear curve, so it keeps the order of cosines."""

    cosines: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cosines", torch.linspace(-1, 1, len(_BENDS) + 2))
        self.register_buffer("values", torch.zeros(len(_BENDS) + 2))

    def forward(self, cosines: np.ndarray) -> np.ndarray:
        return np.interp(cosines, self.cosines.numpy(force=True), self.values.numpy(force=True))

    def fit(self, x: Tensor, y: Tensor, steepness: float = 1) -> None:
        """By logistic regression on held-out unit rows, in random order: is this pair a match or not?

        `steepness` says how many times as steep as that of towers alone the curve is expected to be.
        """
        positives = (x * y).sum(1).double()
        shifts = range(1, min(len(x), 1 + _MAX_NEGATIVES // len(x)))
        negatives = torch.cat([(x * y.roll(shift, 0)).sum(1) for shift in shifts]).double()
        knots = torch.tensor([-1.001, *np.quantile(positives, _BENDS), 1.001])
        # How far along each piece a cosine is, from the middle bend, so that slopes and level are fitted apart.
        matching, other, at_knots = (
            steepness * (z[:, None].clamp(knots[:-1], knots[1:]) - knots[2].clamp(knots[:-1], knots[1:]))
            for z in (positives, negatives, knots)
        )
        level, log_slopes = knots.new_zeros((), requires_grad=True), knots.new_ones(len(knots) - 1, requires_grad=True)
        optimizer = torch.optim.LBFGS([level, log_slopes], max_iter=60, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            # With K others per match, the log odds of a match are the PMI less log K.
            slopes, offset = log_slopes.clamp_max(8).exp(), level - math.log(len(shifts))
            misfit = softplus(-(matching @ slopes + offset)).sum() + softplus(other @ slopes + offset).sum()
            # Weak priors: slopes stay finite if the pairs separate without error, and alike where pairs are few.
            value = (misfit + (slopes / 30).square().mean() + log_slopes.diff().square().sum()) / len(x)
            value.backward()
            return value

        optimizer.step(closure)
        self.cosines.copy_(knots)
        self.values.copy_((at_knots @ log_slopes.exp() + level).detach())
