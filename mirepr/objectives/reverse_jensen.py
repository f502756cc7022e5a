"""The reverse Jensen estimator (Wunder et al. 2021), derived from the paper's Theorem 1.

With m = E_Q e^f and ρ = E_Q e^(2f) / m², the theorem gives, for ρ ≤ b < a,

    E_P f + log(1/m + a) − a / (1 − √(b/a)) · E_Q softplus(f)  ≤  E_P f − log m.

The paper's printed form (a) differs from this and is NaN; docs/reverse-jensen.md lists the differences.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mirepr.objectives.base import Estimate, Objective
from mirepr.pairs import Pairs, softplus


@dataclass(frozen=True)
class RJE(Objective):
    """Form "a" takes b = ρ and a = cρ from the batch. Form "b" fixes a and b."""

    form: Literal["a", "b"] = "a"
    c: float = 2.0
    k: float = 2.0
    a: float = 4.0
    b: float = 2.0

    def __post_init__(self) -> None:
        if self.form not in ("a", "b"):
            raise ValueError(f'form must be "a" or "b", got {self.form!r}')
        if not 1 < self.c < math.inf:
            raise ValueError(f"c must be above 1, got {self.c}")
        if not 0 < self.b < self.a < math.inf:
            raise ValueError(f"a and b must satisfy 0 < b < a, got a={self.a} and b={self.b}")
        if not math.isfinite(self.k):
            raise ValueError(f"k must be finite, got {self.k}")

    def loss(self, pairs: Pairs) -> Tensor:
        if self.form == "b":
            return -self._form_b(pairs, *pairs.marginal.log_mean_exp(1))
        return -self._form_a(pairs, *_log_m_and_rho(pairs))

    def estimate(self, pairs: Pairs) -> Estimate:
        log_m, log_rho = _log_m_and_rho(pairs)
        # Form (b) has no upper limit once ρ passes b, so form (a) reads out in its place.
        if self.form == "b" and log_rho <= math.log(self.b):
            return Estimate(float(self._form_b(pairs, log_m)))
        return Estimate(float(self._form_a(pairs, log_m, log_rho)))

    def _form_a(self, pairs: Pairs, log_m: Tensor, log_rho: Tensor) -> Tensor:
        # The bound tightens as the scores fall. This offset keeps the gap near 4.8·e^(−k) for any ρ.
        target_log_m = -log_rho - self.k
        return _bound(pairs.shifted(target_log_m - log_m), target_log_m, log_rho + math.log(self.c), 1 / self.c)

    def _form_b(self, pairs: Pairs, log_m: Tensor) -> Tensor:
        return _bound(pairs, log_m, torch.full_like(log_m, math.log(self.a)), self.b / self.a)


@dataclass(frozen=True)
class TightRJE(RJE):
    """RJE for estimation: at k = 6 it is within 0.012 of Donsker-Varadhan. As a loss, `RJE`'s k = 2 trains better."""

    k: float = 6.0


def _log_m_and_rho(pairs: Pairs) -> tuple[Tensor, Tensor]:
    log_m, log_second_moment = pairs.marginal.log_mean_exp(1, 2)
    return log_m, log_second_moment - 2 * log_m


def _bound(pairs: Pairs, log_m: Tensor, log_a: Tensor, b_over_a: float) -> Tensor:
    slope = log_a.exp() / (1 - math.sqrt(b_over_a))
    return pairs.joint.mean() + torch.logaddexp(-log_m, log_a) - slope * pairs.marginal.mean(softplus)
