"""Critics: how two embeddings make a score."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirepr.mlp import mlp
from mirepr.pairs.handles import Findable


class PairScorer(nn.Module):
    """Scores two tensors of features that broadcast together, in place of their inner product.

    It must be deterministic, since backward scores each tile again.
    """

    floats_per_pair = 1  # that scoring holds at once, which sets the tile size


class Critic(Findable):
    """A score in two steps: `embed` each side once, then pair the features.

    Features pair by inner product unless there is a `scorer`, and `bias` is added if there is one.
    """

    symmetric = False  # whether f(x, y) = f(y, x), which negatives="all" needs

    def __init__(self) -> None:
        super().__init__()
        self.scorer: PairScorer | None = None
        self.bias: float | Tensor | None = None

    @property
    def bound(self) -> float | None:
        """A limit on the size of a score before the bias, if one is known."""
        return None

    def embed(self, z: Tensor, side: int) -> Tensor:
        """The features of x (side 0) or y (side 1)."""
        raise NotImplementedError


class CosineCritic(Critic):
    """f = cos(x, y) / T. The default, which has no parameters."""

    symmetric = True

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    @property
    def temperature(self) -> float:
        return self._temperature

    @temperature.setter
    def temperature(self, value: float) -> None:
        if isinstance(value, Tensor) and value.requires_grad:
            raise TypeError("a temperature gets no gradient: to learn it, use critic=LearnedCosineCritic()")
        self._temperature = _checked_temperature(float(value))
        # A compiled graph takes a tensor as an input, so a schedule does not make it recompile.
        self._length = torch.tensor(math.sqrt(self.bound), dtype=torch.float64, device="cpu")

    @property
    def bound(self) -> float:
        return 1 / self._temperature

    def embed(self, z: Tensor, side: int) -> Tensor:
        return _with_length(z, self._length.to(z.dtype) if torch.compiler.is_compiling() else math.sqrt(self.bound))

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"


class DotCritic(Critic):
    """f = scale · x·y + bias, with the features as given.

    Args:
        scale: A number, or a tensor of the caller's, which then gets a gradient.
        bias: Likewise. With None, PCC takes its offset from the batch.

    >>> from mirepr import InfoNCELoss
    >>> InfoNCELoss(critic=DotCritic(2.0))(torch.eye(2), torch.eye(2))
    tensor(0.1269)
    """

    def __init__(self, scale: float | Tensor = 1.0, bias: float | Tensor | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.bias = bias

    def embed(self, z: Tensor, side: int) -> Tensor:
        return z if side else z * self.scale


class LearnedCosineCritic(Critic):
    """f = cos(x, y) / T + bias, with T learned, as in CLIP and SigLIP.

    Args:
        temperature: Where T starts.
        bias: Where a learned bias starts. With None there is no bias.

    >>> [name for name, _ in LearnedCosineCritic(0.1, bias=-10).named_parameters()]
    ['log_scale', 'bias']
    """

    symmetric = True

    def __init__(self, temperature: float = 0.1, *, bias: float | None = None) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(-math.log(_checked_temperature(temperature))))
        if bias is not None:
            self.bias = nn.Parameter(torch.tensor(float(bias)))

    @property
    def temperature(self) -> Tensor:
        return (-self.log_scale.detach()).exp()

    def embed(self, z: Tensor, side: int) -> Tensor:
        return _with_length(z, (self.log_scale.to(z.dtype) / 2).exp())


class BilinearCritic(Critic):
    """f = xᵀ W y, with W learned, as in CPC (van den Oord et al. 2018).

    Args:
        x_features: The width of the first view.
        y_features: The width of the second, if it differs.

    >>> BilinearCritic(128, 32).weight.shape
    torch.Size([128, 32])
    """

    def __init__(self, x_features: int, y_features: int | None = None) -> None:
        super().__init__()
        y_features = y_features or x_features
        self.weight = nn.Parameter(torch.randn(x_features, y_features) / math.sqrt(x_features * y_features))

    def embed(self, z: Tensor, side: int) -> Tensor:
        _check_width(z, side, self.weight.shape[side])
        return z if side else z @ self.weight.to(z.dtype)


class SeparableCritic(Critic):
    """f = g(x)·h(y), for two learned MLPs (Poole et al. 2019).

    Args:
        x_features: The width of the first view.
        y_features: The width of the second, if it differs.
        hidden: The width of each hidden layer.
        depth: The number of hidden layers.
        out: The width of g(x) and h(y).

    >>> from mirepr import JSLoss
    >>> JSLoss(critic=SeparableCritic(8, 4))(torch.randn(16, 8), torch.randn(16, 4)).backward()
    """

    def __init__(
        self, x_features: int, y_features: int | None = None, *, hidden: int = 256, depth: int = 2, out: int = 32
    ) -> None:
        super().__init__()
        self.widths = (x_features, y_features or x_features)
        self.towers = nn.ModuleList(
            mlp(width, *_hidden_widths(hidden, depth), out, activation=nn.ReLU) for width in self.widths
        )

    def embed(self, z: Tensor, side: int) -> Tensor:
        _check_width(z, side, self.widths[side])
        return _in_own_precision(self.towers[side], z)


class ConcatCritic(Critic):
    """f = MLP([x, y]) (Poole et al. 2019). The most general critic, and the slowest.

    Args:
        x_features: The width of the first view.
        y_features: The width of the second, if it differs.
        hidden: The width of each hidden layer.
        depth: The number of hidden layers.

    >>> from mirepr import JSLoss
    >>> JSLoss(critic=ConcatCritic(8, 4, hidden=16))(torch.randn(16, 8), torch.randn(16, 4)).backward()
    """

    def __init__(self, x_features: int, y_features: int | None = None, *, hidden: int = 256, depth: int = 2) -> None:
        super().__init__()
        self.widths = (x_features, y_features or x_features)
        # The first layer is linear in x and in y, so it runs once per row instead of once per pair.
        self.first_layer = nn.ModuleList(
            [nn.Linear(self.widths[0], hidden), nn.Linear(self.widths[1], hidden, bias=False)]
        )
        self.scorer = _MLPScorer(hidden, depth)

    def embed(self, z: Tensor, side: int) -> Tensor:
        _check_width(z, side, self.widths[side])
        return _in_own_precision(self.first_layer[side], z)


class _MLPScorer(PairScorer):
    def __init__(self, hidden: int, depth: int) -> None:
        super().__init__()
        self.floats_per_pair = hidden
        self.layers = nn.Sequential(nn.ReLU(), *mlp(*_hidden_widths(hidden, depth), 1, activation=nn.ReLU))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return _in_own_precision(self.layers, x + y).squeeze(-1)


def _hidden_widths(hidden: int, depth: int) -> list[int]:
    if depth < 1:
        raise ValueError(f"depth must be at least 1, got {depth}")
    return [hidden] * depth


def _in_own_precision(layers: nn.Module, z: Tensor) -> Tensor:
    return layers(z.to(next(layers.parameters()).dtype)).to(z.dtype)


def _with_length(z: Tensor, length: float | Tensor) -> Tensor:
    squares = (z * z).sum(1, keepdim=True)
    # A row of zeros has no direction. Dividing it by 1, not by an epsilon, keeps its gradient ordinary.
    return z * (F.threshold(squares, 1e-24, 1).rsqrt() * length)


def _checked_temperature(temperature: float) -> float:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    return temperature


def _check_width(z: Tensor, side: int, expected: int) -> None:
    if z.shape[1] != expected:
        raise ValueError(f"the critic takes {expected} features for {'xy'[side]}, got shape {tuple(z.shape)}")
