"""Objectives that hold E_Q e^f in check: the bounds of Poole et al. (2019), and density matching."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mirepr.objectives import readouts
from mirepr.objectives.base import Estimate, Objective
from mirepr.pairs import Pairs, log


def _log_partition(pairs: Pairs) -> Tensor:
    """log E_Q e^f."""
    return pairs.marginal.log_mean_exp(1)[0]


def _safe_exp(x: Tensor) -> Tensor:
    """e^x, continued along its tangent from where an optimiser could no longer square it: e^40 in float32.

    A critic that has run away then gets a finite loss, and a gradient that brings it back.
    """
    below = x.clamp_max(math.log(torch.finfo(x.dtype).max) / 2 - 4)
    return below.exp() * (1 + (x - below))


@dataclass(frozen=True)
class DV(Objective):
    """E_P f − log E_Q e^f (Donsker and Varadhan 1983)."""

    def loss(self, pairs: Pairs) -> Tensor:
        return _log_partition(pairs) - pairs.joint.mean()

    def estimate(self, pairs: Pairs) -> Estimate:
        return readouts.dv(pairs)


@dataclass
class MINE(Objective):
    """DV, with a moving average in place of E_Q e^f where the gradient divides by it (Belghazi et al. 2018)."""

    momentum: float = 0.9
    _log_average: Tensor | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.momentum < 1:
            raise ValueError(f"momentum must be between 0 and 1, got {self.momentum}")

    def loss(self, pairs: Pairs) -> Tensor:
        log_mean = _log_partition(pairs)
        now = log_mean.detach()
        before = now if self._log_average is None else self._log_average
        average = torch.logaddexp(before + math.log(self.momentum), now + math.log1p(-self.momentum))
        if log_mean.requires_grad:
            self._log_average = average
        return now + (log_mean - now) * (now - average).exp() - pairs.joint.mean()

    def estimate(self, pairs: Pairs) -> Estimate:
        return readouts.dv(pairs)


@dataclass(frozen=True)
class NWJ(Objective):
    """E_P f − E_Q e^(f − 1) (Nguyen, Wainwright and Jordan 2010)."""

    def loss(self, pairs: Pairs) -> Tensor:
        return _safe_exp(_log_partition(pairs) - 1) - pairs.joint.mean()

    def estimate(self, pairs: Pairs) -> Estimate:
        return readouts.tangent_bound(pairs.joint.mean() - 1, _log_partition(pairs) - 1)

    def pmi(self, scores: Tensor) -> Tensor:
        return scores - 1


@dataclass(frozen=True)
class TUBA(Objective):
    """1 + E_P[f − log a] − E_Q[e^f / a], for a learned baseline a of the anchor."""

    uses_baseline = True

    def loss(self, pairs: Pairs) -> Tensor:
        under_p, log_under_q = self._terms(pairs)
        return _safe_exp(log_under_q) - under_p - 1

    def estimate(self, pairs: Pairs) -> Estimate:
        return readouts.tangent_bound(*self._terms(pairs))

    def _terms(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        assert pairs.log_baseline is not None
        log_sum = (pairs.marginal.logsumexp_by_anchor() - pairs.log_baseline).logsumexp(0)
        return pairs.joint.mean() - pairs.log_baseline.mean(), log_sum - log(pairs.marginal.count)


@dataclass(frozen=True)
class DensityMatchingI(Objective):
    """E_P f − λ(E_Q e^f − 1) (Tsai et al. 2020). At λ = 1, the multiplier's best value, f is the PMI."""

    multiplier: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.multiplier < math.inf:
            raise ValueError(f"multiplier must be positive and finite, got {self.multiplier}")

    def loss(self, pairs: Pairs) -> Tensor:
        return self.multiplier * (_safe_exp(_log_partition(pairs)) - 1) - pairs.joint.mean()

    def estimate(self, pairs: Pairs) -> Estimate:
        return Estimate(readouts.mean(pairs).mi + math.log(self.multiplier))

    def pmi(self, scores: Tensor) -> Tensor:
        return scores + math.log(self.multiplier)


@dataclass(frozen=True)
class DensityMatchingII(Objective):
    """E_P f − η(log E_Q e^f)² (Tsai et al. 2020). The best f is 1 / (2η) above the PMI."""

    eta: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.eta < math.inf:
            raise ValueError(f"eta must be positive and finite, got {self.eta}")

    def loss(self, pairs: Pairs) -> Tensor:
        return self.eta * _log_partition(pairs).square() - pairs.joint.mean()

    def estimate(self, pairs: Pairs) -> Estimate:
        return readouts.dv(pairs)

    def pmi(self, scores: Tensor) -> Tensor:
        return scores - 1 / (2 * self.eta)
