"""Regularizers that rest on a learned q(target | z): to keep a code in z, or to remove a nuisance from it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, Normal

from mirepr.mlp import mlp

# A q that is sure of a continuous target would give unbounded gradients.
_SMALLEST_STD = 1e-3


class _Predictor(nn.Module):
    """An MLP for q(target | z)."""

    def __init__(self, features: int, *, classes: int | None = None, dims: int | None = None, hidden: int = 128):
        """The network's parameters must go to the optimiser.

        Args:
            features: The width of z.
            classes: For a discrete target: whole numbers from 0 to this less 1.
            dims: For a continuous one, which q takes to be Gaussian with a diagonal covariance.
            hidden: The width of the two hidden layers.
        """
        super().__init__()
        if (classes is None) == (dims is None):
            raise ValueError("give classes= for a discrete target, or dims= for a continuous one")
        self.classes, self.dims = classes, dims
        outputs = classes or 2 * (dims or 0)
        self.network = mlp(features, hidden, hidden, outputs)

    def log_q(self, z: Tensor, target: Tensor) -> Tensor:
        """log q(target | z) for each row."""
        return self._distribution(self.network(z)).log_prob(self._checked(target, z))

    def _distribution(self, outputs: Tensor) -> Any:
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.classes:
            return Categorical(logits=outputs, validate_args=False)
        mean, log_std = outputs.chunk(2, dim=1)
        std = log_std.clamp_max(20).exp() + _SMALLEST_STD
        return Independent(Normal(mean, std, validate_args=False), 1, validate_args=False)

    def _checked(self, target: Tensor, z: Tensor) -> Tensor:
        target = torch.as_tensor(target, device=z.device)
        if self.classes and target.is_floating_point():
            raise TypeError(f"with classes=, the target must be whole numbers, got {target.dtype}")
        shape = (len(z),) if self.classes else (len(z), self.dims)
        target = target[:, None] if self.dims == target.ndim == 1 else target
        if target.shape != shape:
            raise ValueError(f"the target must have shape {shape}, got {tuple(target.shape)}")
        return target.long() if self.classes else target


class BarberAgakovLoss(_Predictor):
    """−E log q(code | z). H(code) less this is a lower bound on I(z; code), so minimising it raises that.

    The bound is Barber and Agakov's (2003). In InfoGAN, z is the generator's output, or features of that.

    >>> loss = BarberAgakovLoss(16, classes=10)
    >>> loss(torch.randn(8, 16), torch.arange(8)).backward()
    """

    def forward(self, z: Tensor, code: Tensor) -> Tensor:
        return -self.log_q(z, code).mean()


class AdversarialLoss(_Predictor):
    """−E log q(nuisance | z) behind a reversed gradient: q learns to predict, and z to defeat it.

    This lowers a lower bound on the information, which need not lower the information (Ganin et al. 2016).

    >>> AdversarialLoss(16, classes=2)(torch.randn(8, 16), torch.arange(8) % 2, strength=0.5).backward()
    """

    def forward(self, z: Tensor, nuisance: Tensor, strength: float = 1.0) -> Tensor:
        return -self.log_q(reverse_gradient(z, strength), nuisance).mean()


class CLUBLoss(_Predictor):
    """E_P log q − E_Q log q, which is above I(z; nuisance) where q is accurate (Cheng et al. 2020).

    One backward pass does both jobs: z gets the gradient of the bound, and q that of its own likelihood.

    >>> CLUBLoss(16, dims=1)(torch.randn(8, 16), torch.randn(8)).backward()
    """

    def forward(self, z: Tensor, nuisance: Tensor) -> Tensor:
        nuisance = self._checked(nuisance, z)
        frozen = {name: x.detach() for name, x in self.network.named_parameters()}
        q = self._distribution(torch.func.functional_call(self.network, frozen, z))
        # Over all N² pairs, the N that match add nothing to the difference.
        bound = (q.log_prob(nuisance) - self._mean_over_targets(q, nuisance)).sum() / max(1, len(z) - 1)
        misfit = -self.log_q(z.detach(), nuisance).mean()
        return bound + (misfit - misfit.detach())

    def _mean_over_targets(self, q: Any, targets: Tensor) -> Tensor:
        """Each row's mean log q over all the targets, in linear time."""
        if self.classes:
            shares = q.logits.new_zeros(self.classes).index_add_(0, targets, q.logits.new_ones(len(targets)))
            return (q.logits * shares).sum(1) / len(targets)
        variance, mean = torch.var_mean(targets.to(q.mean.dtype), dim=0, correction=0)
        return q.log_prob(mean) - (variance / q.variance).sum(1) / 2


def reverse_gradient(x: Tensor, strength: float = 1.0) -> Tensor:
    """x itself, whose gradient is multiplied by −strength on its way back.

    >>> x = torch.ones(1, requires_grad=True)
    >>> torch.autograd.grad(reverse_gradient(x, 2.0), x)
    (tensor([-2.]),)
    """
    return x.detach() - strength * (x - x.detach())
