"""Density-ratio fitting (Tsai et al. 2020)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mirepr.objectives.base import Estimate
from mirepr.pairs import Pairs

# A least-squares fit can leave the range of a ratio, and its logarithm must stay finite.
RATIO_FLOOR = 1e-3


@dataclass(frozen=True)
class DRFC:
    """A least-squares fit of the score r to p / (α·p + (1 − α)·q)."""

    alpha: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.alpha < 1:
            raise ValueError(f"alpha must be in [0, 1), got {self.alpha}")

    def loss(self, pairs: Pairs) -> Tensor:
        fit = pairs.joint.mean(lambda r: r - self.alpha / 2 * r.square())
        return (1 - self.alpha) / 2 * pairs.marginal.mean_square() - fit

    def estimate(self, pairs: Pairs) -> Estimate:
        bound = pairs.score_bound
        ceiling = math.inf if math.isinf(bound) else float(self._log_ratio(torch.tensor(bound, dtype=torch.float64)))
        return Estimate(float(pairs.joint.mean(self._log_ratio)), ceiling)

    def _log_ratio(self, r: Tensor) -> Tensor:
        return ((1 - self.alpha) * r).clamp_min(RATIO_FLOOR).log() - (1 - self.alpha * r).clamp_min(RATIO_FLOOR).log()
