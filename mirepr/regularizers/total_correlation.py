"""Total correlation of an ordinary embedding, where there is no density to use."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from mirepr.losses.inputs import read_rows
from mirepr.mlp import mlp
from mirepr.pairs import softplus
from mirepr.pairs.precision import without_autocast

# Keeps the penalty and its gradient finite when columns are copies of each other.
_RIDGE = 1e-4


class TotalCorrelationLoss(nn.Module):
    """How far a batch's columns are from independent, in nats. Add it to any loss, with a weight.

    Args:
        method: "gaussian" is −½ log det of the correlations, less the value that chance gives. It has no
            parameters, and sees linear dependence only. It takes at most half as many columns at once as
            there are rows, in random groups. "critic" sees any dependence, by learning to tell the batch
            from one with each column shuffled (Kim and Mnih 2018). Its parameters must go to the optimiser,
            and one backward pass trains them and the encoder against each other.
        features: The number of columns, which a critic must know.
        hidden: The width of the critic's two hidden layers.
        gather_distributed: Whether the batch is that of all ranks together.

    >>> z = torch.randn(512, 8)
    >>> TotalCorrelationLoss()(z).abs() < 0.05, TotalCorrelationLoss()(z.cumsum(1)) > 4
    (tensor(True), tensor(True))
    """

    def __init__(
        self,
        method: Literal["gaussian", "critic"] = "gaussian",
        *,
        features: int | None = None,
        hidden: int = 256,
        gather_distributed: bool = False,
    ) -> None:
        super().__init__()
        if method not in ("gaussian", "critic"):
            raise ValueError(f'method must be "gaussian" or "critic", got {method!r}')
        self.gather_distributed = gather_distributed
        self.critic = None
        if method == "critic":
            if features is None:
                raise ValueError("a critic needs features=, the width of the embedding")
            self.critic = mlp(features, hidden, hidden, 1)

    def forward(self, z: Tensor) -> Tensor:
        z = read_rows([z], gather=self.gather_distributed)[0].features
        with without_autocast(z):
            centred = z - z.mean(0)
            variance = centred.square().mean(0)
            # What is left of a constant column is rounding, which must not be scaled up.
            varies = variance > (4 * torch.finfo(z.dtype).eps * z.detach().abs().amax(0)).square()
            standard = centred * (variance.where(varies, 1).rsqrt() * varies)
            return _gaussian(standard, varies).to(z.dtype) if self.critic is None else _by_critic(self.critic, standard)


def _gaussian(standard: Tensor, varies: Tensor) -> Tensor:
    # With TF32 switched on, float32 products err by more than the ridge. Apple's GPUs have neither that nor float64.
    standard = standard if standard.is_mps else standard.double()
    rows, width = standard.shape
    groups = math.ceil(width / max(1, rows // 2))
    order = torch.randperm(width, device=standard.device) if groups > 1 else torch.arange(width, device=standard.device)
    total = standard.new_zeros(())
    for columns in order.tensor_split(groups):
        part = standard[:, columns]
        identity = torch.eye(len(columns), dtype=part.dtype, device=part.device)
        correlations = torch.lerp(part.T @ part * ((1 - _RIDGE) / rows), identity, identity)
        # For independent Gaussian columns, the k-th Cholesky pivot squared is Beta((N − k) / 2, (k − 1) / 2).
        place = varies[columns].cumsum(0).clamp_min(1).to(part.dtype)
        by_chance = ((rows - place).clamp_min(1) / 2).digamma() - part.new_full((), max(1, rows - 1) / 2).digamma()
        pivots = torch.linalg.cholesky_ex(correlations)[0].diagonal()
        total = total + (by_chance * varies[columns]).sum() / 2 - pivots.log().sum()
    return total


def _by_critic(critic: nn.Module, standard: Tensor) -> Tensor:
    fixed = standard.detach()
    shuffled = fixed.gather(0, torch.rand_like(fixed).argsort(0))
    misfit = softplus(-critic(fixed)).mean() + softplus(critic(shuffled)).mean()
    frozen = {name: x.detach() for name, x in critic.named_parameters()}
    return torch.func.functional_call(critic, frozen, standard).mean() + (misfit - misfit.detach())
