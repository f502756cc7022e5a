"""InfoMax under constraints on total correlation and smoothness (Poole et al. 2019, section 4.2)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from mirepr.regularizers.perturbations import AffineWarp
from mirepr.regularizers.posteriors import LowerBound, batch_lower_bound, smoothness_penalty, total_correlation_bound


class Constraint(nn.Module):
    """Multiplies a penalty by a weight. With a budget, the weight is a Lagrange multiplier.

    That rises at each training step while the penalty is over the budget, and falls while it is under. It
    is a buffer that updates itself, so the optimiser need not know of it.

    Args:
        weight: The weight, or with a budget where it starts.
        budget: The value that the penalty should settle at.
        rate: The most that the weight's logarithm moves in a step.

    >>> Constraint(2.0, budget=1.0)(torch.tensor(3.0))
    tensor(6.)
    """

    weight: Tensor

    def __init__(self, weight: float, budget: float | None = None, *, rate: float = 0.02) -> None:
        super().__init__()
        if not 0 <= weight < math.inf or (budget is not None and not (budget > 0 and weight > 0)):
            raise ValueError(f"a weight must be at least 0, and with a budget both above 0, got {weight} and {budget}")
        self.budget, self.rate = budget, rate
        self.register_buffer("weight", torch.tensor(float(weight)))

    def forward(self, penalty: Tensor) -> Tensor:
        weighted = self.weight.clone() * penalty
        if self.budget is not None and self.training and torch.is_grad_enabled():
            excess = (penalty.detach() / self.budget - 1).clamp(-1, 1).nan_to_num(0)
            self.weight.mul_((self.rate * excess).exp().to(self.weight)).clamp_(1e-4, 1e4)
        return weighted


class InfoMaxTCLoss(nn.Module):
    """−I(X;Y) + tc_weight · TC(Y) + smoothness_weight · E KL(p(y | x) ‖ p(y | x′)), with no decoder.

    It is the objective of Poole et al. (2019), section 4.2.

    Args:
        tc_weight: The weight of the total correlation.
        smoothness_weight: The weight of the divergence.
        tc_budget: δ. If given, `tc_weight` is only where a learned multiplier starts.
        smoothness_budget: γ, likewise.
        perturbation: Makes x′ from a batch x. The default is `AffineWarp()`, for images. `PixelNoise` takes
            any data, as does any function of yours.
        lower_bound: On I(X;Y). The default is capped at log N, and a `MarginalLowerBound` is not.

    Attributes:
        terms: The last call's "information", "total_correlation" and "smoothness", in nats.

    >>> encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 4))
    >>> InfoMaxTCLoss()(encoder, torch.rand(32, 1, 8, 8)).backward()
    """

    def __init__(
        self,
        tc_weight: float = 1.0,
        smoothness_weight: float = 1.0,
        *,
        tc_budget: float | None = None,
        smoothness_budget: float | None = None,
        perturbation: Callable[[Tensor], Tensor] | None = None,
        lower_bound: LowerBound = batch_lower_bound,
    ) -> None:
        super().__init__()
        self.tc = Constraint(tc_weight, tc_budget)
        self.smoothness = Constraint(smoothness_weight, smoothness_budget)
        self.perturbation = perturbation or AffineWarp()
        self.lower_bound = lower_bound
        self.terms: dict[str, Tensor] = {}

    def forward(self, encoder: Callable[[Tensor], Any], x: Tensor, *, tc_scale: float = 1.0) -> Tensor:
        """`tc_scale` multiplies the TC term, so that it can be brought in slowly.

        The encoder returns means of shape (rows, latents), whose variance is then 1, or the pair (means,
        log variances), or a `Normal`.
        """
        both = _as_normal(encoder(torch.cat([x, self.perturbation(x)])))
        posterior, perturbed = (
            Normal(*halves, validate_args=False) for halves in zip(both.loc.chunk(2), both.scale.chunk(2), strict=True)
        )
        if len(x) < 2:  # an epoch's last batch, which has nothing to compare its row with
            return self.smoothness(smoothness_penalty(posterior, perturbed))
        codes = posterior.rsample()
        information = self.lower_bound(posterior, codes)
        tc = total_correlation_bound(posterior, codes, information)
        smoothness = smoothness_penalty(posterior, perturbed)
        terms = {"information": information, "total_correlation": tc, "smoothness": smoothness}
        self.terms = {name: value.detach() for name, value in terms.items()}
        return tc_scale * self.tc(tc) + self.smoothness(smoothness) - information


def _as_normal(output: Any) -> Normal:
    if isinstance(output, Normal):
        mean, std = output.loc, output.scale
    elif isinstance(output, Tensor):
        mean, std = output, torch.ones_like(output)
    else:
        mean, std = output[0], (output[1].to(torch.promote_types(output[1].dtype, torch.float32)) / 2).exp()
    if mean.ndim != 2:
        raise ValueError(f"the encoder must return shape (rows, latents), got {tuple(mean.shape)}")
    dtype = torch.promote_types(mean.dtype, torch.float32)
    return Normal(mean.to(dtype), std.to(dtype), validate_args=False)
