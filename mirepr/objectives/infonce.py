"""InfoNCE, also called CPC (van den Oord et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mirepr.objectives.base import Estimate
from mirepr.pairs import Pairs, softplus


@dataclass(frozen=True)
class InfoNCE:
    """The cross-entropy of picking each positive from among its anchor's negatives."""

    def loss(self, pairs: Pairs) -> Tensor:
        # −log(e^f / (e^f + Σ e^negative)), in a form that cannot overflow
        return pairs.joint.mean(lambda f, rivals: softplus(rivals - f), pairs.marginal.logsumexp_by_anchor())

    def estimate(self, pairs: Pairs) -> Estimate:
        negatives = torch.as_tensor(pairs.marginal.count_by_anchor, dtype=torch.float64, device="cpu")
        ceiling = float(negatives.log1p().mean())
        return Estimate(ceiling - float(self.loss(pairs)), ceiling, is_lower_bound=True)
