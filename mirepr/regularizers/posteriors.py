"""Bounds on information for an encoder p(y | x) that is a diagonal Gaussian (Poole et al. 2019).

Its density is known, so log p(y | x) serves as the critic, and there is none to train. Each function takes
the batch's posteriors, a `Normal` of shape (rows, latents), and `codes`, one draw from each. Values are in
nats, and memory is linear in the rows.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from mirepr.mlp import mlp
from mirepr.objectives import JS, InfoNCE
from mirepr.pairs import Pairs
from mirepr.pairs.critics import DotCritic
from mirepr.pairs.layouts import Pairing
from mirepr.pairs.rows import Rows


def batch_lower_bound(posterior: Normal, codes: Tensor) -> Tensor:
    """A lower bound on I(X;Y): the mean of log p(y | x) over its average in the batch. At most log N.

    Args:
        posterior: Each row's p(y | x), of shape (rows, latents).
        codes: One draw from each.

    >>> posterior = Normal(torch.randn(64, 4), 0.5)
    >>> batch_lower_bound(posterior, posterior.rsample()) <= math.log(64)
    tensor(True)
    """
    pairs = _pairs(*(side.flatten(1) for side in _log_density_features(posterior, codes)))
    return (math.log(len(codes)) - InfoNCE().loss(pairs)).to(_precision(codes))


def leave_one_out_upper_bound(posterior: Normal, codes: Tensor, *, each_latent: bool = False) -> Tensor:
    """An upper bound on I(X;Y): the mean of log p(y | x) over its average among the batch's other rows.

    Args:
        posterior: Each row's p(y | x), of shape (rows, latents).
        codes: One draw from each.
        each_latent: Whether to bound each I(X;Y_i) instead.

    >>> posterior = Normal(torch.randn(64, 4), 0.5)
    >>> leave_one_out_upper_bound(posterior, posterior.rsample(), each_latent=True).shape
    torch.Size([4])
    """

    def bound(of_codes: Tensor, of_posteriors: Tensor) -> Tensor:
        pairs = _pairs(of_codes, of_posteriors)
        return pairs.joint.mean() - pairs.marginal.logsumexp_by_anchor().mean() + math.log(len(codes) - 1)

    sides = _log_density_features(posterior, codes)
    if each_latent:
        return torch.stack(list(map(bound, *(side.unbind(1) for side in sides)))).to(_precision(codes))
    return bound(*(side.flatten(1) for side in sides)).to(_precision(codes))


def total_correlation_bound(posterior: Normal, codes: Tensor, information: Tensor | None = None) -> Tensor:
    """An upper bound on TC(Y) = Σ I(X;Y_i) − I(X;Y).

    It is loose once the codes carry much more than log N. For those, `TotalCorrelationLoss` suits.

    Args:
        posterior: Each row's p(y | x), of shape (rows, latents).
        codes: One draw from each.
        information: A lower bound on I(X;Y). The default is `batch_lower_bound`.

    >>> posterior = Normal(torch.randn(64, 4), 0.5)
    >>> total_correlation_bound(posterior, posterior.rsample()).shape
    torch.Size([])
    """
    information = batch_lower_bound(posterior, codes) if information is None else information
    return leave_one_out_upper_bound(posterior, codes, each_latent=True).sum() - information


def smoothness_penalty(posterior: Normal, perturbed: Normal) -> Tensor:
    """E KL(p(y | x) ‖ p(y | x′)), from the posteriors of a batch and those of its perturbed copy.

    >>> smoothness_penalty(Normal(torch.zeros(8, 4), 1.0), Normal(torch.ones(8, 4), 1.0))
    tensor(2.)
    """
    # Written out, since torch.compile cannot trace kl_divergence.
    variance_ratio = (posterior.scale / perturbed.scale).pow(2)
    distance = ((posterior.loc - perturbed.loc) / perturbed.scale).pow(2)
    return (0.5 * (variance_ratio + distance - 1 - variance_ratio.log())).sum(1).mean()


def bottleneck_penalty(posterior: Normal) -> Tensor:
    """E KL(p(y | x) ‖ N(0, I)), an upper bound on I(X;Y): the information bottleneck's rate (Alemi et al. 2017).

    >>> bottleneck_penalty(Normal(torch.ones(8, 4), 1.0))
    tensor(2.)
    """
    zero = posterior.loc.new_zeros(())
    return smoothness_penalty(posterior, Normal(zero, zero + 1, validate_args=False))


class MarginalLowerBound(nn.Module):
    """A lower bound on I(X;Y) with no cap, from f = log p(y | x) − log q(y) for a learned, unnormalised q.

    The value is the NWJ bound at f + 1. The gradient is the JS objective's, which is far less noisy.
    The parameters of q must go to the optimiser.

    Args:
        latents: The width of a code.
        hidden: The width of the two hidden layers of q.

    >>> posterior = Normal(torch.randn(64, 4), 0.5)
    >>> MarginalLowerBound(4)(posterior, posterior.rsample()).backward()
    """

    def __init__(self, latents: int, hidden: int = 128) -> None:
        super().__init__()
        self.correction = mlp(latents, hidden, hidden, 1)

    def forward(self, posterior: Normal, codes: Tensor) -> Tensor:
        of_codes, of_posteriors = (side.flatten(1) for side in _log_density_features(posterior, codes))
        # q starts near the Gaussian that fits the codes, so that the network need not follow their scale.
        std, mean = torch.std_mean(codes.detach().to(_precision(codes)), dim=0)
        log_q = (
            Normal(mean, std, validate_args=False).log_prob(codes).sum(1) + self.correction((codes - mean) / std)[:, 0]
        )
        ones = of_posteriors.new_ones(len(codes), 1)
        pairs = _pairs(torch.column_stack([of_codes, -log_q]), torch.cat([of_posteriors, ones], dim=1))
        with torch.no_grad():
            value = 1 + pairs.joint.mean() - pairs.marginal.log_mean_exp(1)[0].exp()
        trained = JS().loss(pairs)
        return (value - trained + trained.detach()).to(_precision(codes))


LowerBound = Callable[[Normal, Tensor], Tensor]


def _precision(codes: Tensor) -> torch.dtype:
    return torch.promote_types(codes.dtype, torch.float32)


def _log_density_features(posterior: Normal, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Two tensors of shape (rows, latents, 3). A code's times a posterior's adds up to the log density."""
    if codes.ndim != 2 or len(codes) < 2 or posterior.batch_shape != codes.shape:
        raise ValueError(
            "the posteriors and their codes must both have shape (rows, latents), with two rows or more, "
            f"got {tuple(posterior.batch_shape)} and {tuple(codes.shape)}"
        )
    # The terms cancel where posteriors are narrow, which float64 can afford. Apple's GPUs lack it.
    dtype = torch.float32 if codes.is_mps else torch.float64
    centre = codes.detach().to(dtype).mean(0)
    y, mean, std = codes.to(dtype) - centre, posterior.loc.to(dtype) - centre, posterior.scale.to(dtype)
    precision = std.pow(-2)
    constant = -(mean.square() * precision + math.log(2 * math.pi)) / 2 - std.log()
    return (
        torch.stack([y.square(), y, torch.ones_like(y)], dim=2),
        torch.stack([-precision / 2, mean * precision, constant], dim=2),
    )


def _pairs(of_codes: Tensor, of_posteriors: Tensor) -> Pairs:
    return Pairing(DotCritic()).one_way(Rows(of_codes), Rows(of_posteriors))
