"""Density-ratio fitting (Tsai et al. 2020), and relative predictive coding (Tsai et al. 2021)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mirepr.objectives.base import Estimate, Objective
from mirepr.pairs import Pairs

# A least-squares fit can leave the range of a ratio, and its logarithm must stay finite.
RATIO_FLOOR = 1e-3


@dataclass(frozen=True)
class RPC(Objective):
    """A least-squares fit of the score f to (r − α) / (β·r + γ), for the ratio r = p / q."""

    alpha: float = 1.0
    beta: float = 0.001
    gamma: float = 1.0

    def __post_init__(self) -> None:
        if not (0 <= self.alpha < math.inf and 0 <= self.beta < math.inf and 0 < self.gamma < math.inf):
            raise ValueError(f"alpha and beta must be at least 0, and gamma above 0, got {self}")

    def loss(self, pairs: Pairs) -> Tensor:
        fit = pairs.joint.mean(lambda f: f - self.beta / 2 * f.square())
        loss = self.gamma / 2 * pairs.marginal.mean_square() - fit
        return loss + self.alpha * pairs.marginal.mean_score() if self.alpha else loss

    def estimate(self, pairs: Pairs) -> Estimate:
        bound = pairs.score_bound
        ceiling = math.inf if math.isinf(bound) else float(self.pmi(torch.tensor(bound, dtype=torch.float64)))
        return Estimate(float(pairs.joint.mean(self.pmi)), ceiling)

    def pmi(self, scores: Tensor) -> Tensor:
        above, below = self.gamma * scores + self.alpha, 1 - self.beta * scores
        return above.clamp_min(RATIO_FLOOR).log() - below.clamp_min(RATIO_FLOOR).log()


@dataclass(frozen=True)
class DRFC(Objective):
    """A least-squares fit of the score r to p / (α·p + (1 − α)·q)."""

    alpha: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.alpha < 1:
            raise ValueError(f"alpha must be in [0, 1), got {self.alpha}")

    @property
    def _as_rpc(self) -> RPC:
        return RPC(0, self.alpha, 1 - self.alpha)

    def loss(self, pairs: Pairs) -> Tensor:
        return self._as_rpc.loss(pairs)

    def estimate(self, pairs: Pairs) -> Estimate:
        return self._as_rpc.estimate(pairs)

    def pmi(self, scores: Tensor) -> Tensor:
        return self._as_rpc.pmi(scores)
