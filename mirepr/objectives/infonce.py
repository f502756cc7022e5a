"""InfoNCE, also called CPC (van den Oord et al. 2018), and the estimators that build on its rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mirepr.objectives.base import Estimate, Objective
from mirepr.pairs import Pairs, log, softplus


@dataclass(frozen=True)
class InfoNCE(Objective):
    """The cross-entropy of picking each positive from among its anchor's negatives."""

    def loss(self, pairs: Pairs) -> Tensor:
        # −log(e^f / (e^f + Σ e^negative)), in a form that cannot overflow
        return pairs.joint.mean(lambda f, rivals: softplus(rivals - f), pairs.marginal.logsumexp_by_anchor())

    def estimate(self, pairs: Pairs) -> Estimate:
        ceiling = _log_candidates(pairs)
        return Estimate(ceiling - float(InfoNCE.loss(self, pairs)), ceiling, is_lower_bound=True)


@dataclass(frozen=True)
class SupCon(InfoNCE):
    """InfoNCE with all of an anchor's positives in each denominator (Khosla et al. 2020). It reads out as InfoNCE."""

    def loss(self, pairs: Pairs) -> Tensor:
        everyone = torch.logaddexp(pairs.joint.logsumexp_by_anchor(), pairs.marginal.logsumexp_by_anchor())
        return pairs.joint.mean(lambda f, everyone: everyone - f, everyone)


@dataclass(frozen=True)
class DCL(InfoNCE):
    """InfoNCE with no positive in the denominator (Yeh et al. 2022). That is no bound, so it reads out as InfoNCE."""

    def loss(self, pairs: Pairs) -> Tensor:
        rivals, counts = pairs.marginal.logsumexp_by_anchor(), pairs.marginal.count_by_anchor
        if not isinstance(counts, Tensor):
            return pairs.joint.mean(lambda f, rivals: rivals - f, rivals)
        return pairs.joint.mean(lambda f, rivals, has_any: (rivals - f) * has_any, rivals, counts.clamp_max(1))


@dataclass(frozen=True)
class AnchoredInfoNCE(Objective):
    """InfoNCE with a further class, "none of these", of score 0. The best f is then the PMI (Ryu et al. 2025)."""

    def loss(self, pairs: Pairs) -> Tensor:
        positive, rivals = pairs.positive_by_anchor, pairs.marginal.logsumexp_by_anchor()
        with_match = positive.mean() - pairs.marginal.mean(_log_sum_without, rivals, softplus(positive))
        with_none = -softplus(rivals).mean()
        k = pairs.negatives_per_positive
        return -(k * with_match + with_none) / (k + 1)

    def estimate(self, pairs: Pairs) -> Estimate:
        return Estimate(float(pairs.joint.mean()))


@dataclass(frozen=True)
class Interpolated(Objective):
    """TUBA whose baseline is α · (a mean of K values of e^f) + (1 − α) · q (Poole et al. 2019).

    It goes from TUBA at α near 0 to about InfoNCE at α near 1.
    """

    alpha: float = 0.01
    uses_baseline = True

    def __post_init__(self) -> None:
        if not 0 < self.alpha < 1:
            raise ValueError(f"alpha must be between 0 and 1, got {self.alpha}")

    def loss(self, pairs: Pairs) -> Tensor:
        assert pairs.log_baseline is not None
        positive, rivals = pairs.positive_by_anchor, pairs.marginal.logsumexp_by_anchor()
        share = math.log(self.alpha) - log(pairs.negatives_per_positive)
        # Baselines are in units of α / K, so that each e^f adds to them as it is.
        learned = pairs.log_baseline + math.log1p(-self.alpha) - share
        under_p = pairs.marginal.mean(_log_sum_without, rivals, torch.logaddexp(positive, learned))
        under_q = (rivals - torch.logaddexp(rivals, learned)).exp().mean() / self.alpha
        return -(1 + positive.mean() - under_p - share - under_q)

    def estimate(self, pairs: Pairs) -> Estimate:
        ceiling = 1 + _log_candidates(pairs) - math.log(self.alpha)
        return Estimate(-float(self.loss(pairs)), ceiling, is_lower_bound=True)


def _log_candidates(pairs: Pairs) -> float:
    """log(K + 1), as a mean over the anchors."""
    return float(torch.as_tensor(pairs.marginal.count_by_anchor, dtype=torch.float64, device="cpu").log1p().mean())


def _log_sum_without(dropped: Tensor, rivals: Tensor, added: Tensor) -> Tensor:
    """log(e^rivals − e^dropped + e^added), where `dropped` is one of the scores in `rivals`."""
    whole = torch.logaddexp(rivals, added)
    others = (rivals - whole).exp() - (dropped - whole).clamp_max(0).exp()
    return whole + (others.clamp_min(0) + (added - whole).exp()).clamp_min(1e-30).log()
