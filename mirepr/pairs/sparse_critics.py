"""Critics that favour pairs which differ in few of their features (Zimmermann et al., 2021).

A cosine or a squared distance is the same along any axes. These are not, so they pick the axes in which
neighbours differ in the fewest ways.
"""

import math

import torch
from torch import Tensor, nn

from mirepr.pairs.critics import Critic, PairScorer


class _SparseScorer(PairScorer):
    floats_per_pair = 32

    def __init__(self, weight: float, features: int | None, *, is_logarithmic: bool) -> None:
        super().__init__()
        if not 0 < weight < math.inf:
            raise ValueError(f"weight must be positive and finite, got {weight}")
        self.weight, self.is_logarithmic = weight, is_logarithmic
        self.log_gains = None if features is None else nn.Parameter(torch.zeros(features))

    def distances(self, x: Tensor, y: Tensor) -> Tensor:
        gaps = (x - y).abs()
        weights = self.weight if self.log_gains is None else self.weight * self.log_gains.to(gaps.dtype).exp()
        return (gaps.log1p() if self.is_logarithmic else gaps) * weights

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.distances(x, y).sum(-1)


class SparseCritic(Critic):
    """A score that is minus the sum of a distance along each feature."""

    symmetric = True
    scorer: _SparseScorer

    def distances(self, x: Tensor, y: Tensor) -> Tensor:
        """Each feature's part in the score, for two tensors that broadcast together."""
        return self.scorer.distances(x, y)

    def embed(self, z: Tensor, side: int) -> Tensor:
        gains = self.scorer.log_gains
        if gains is not None and z.shape[1] != len(gains):
            raise ValueError(f"the critic takes {len(gains)} features, got shape {tuple(z.shape)}")
        return z


class L1Critic(SparseCritic):
    """f = −weight · Σ |xᵢ − yᵢ|.

    Args:
        weight: The inverse of a temperature.

    >>> from mirepr import InfoNCELoss
    >>> InfoNCELoss(critic=L1Critic(), negatives="cross")(torch.eye(2), torch.eye(2))
    tensor(0.1269)
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.scorer = _SparseScorer(weight, None, is_logarithmic=False)


class LogCritic(SparseCritic):
    """f = −weight · Σ log(1 + |xᵢ − yᵢ|). One large change costs far less than many small ones.

    Args:
        weight: The inverse of a temperature.
        features: If given, each of this many features learns a weight of its own, which starts at `weight`.

    >>> from mirepr import PCCLoss
    >>> PCCLoss(critic=LogCritic(features=8))(*torch.randn(2, 16, 8)).backward()
    """

    def __init__(self, weight: float = 2.0, *, features: int | None = None) -> None:
        super().__init__()
        self.scorer = _SparseScorer(weight, features, is_logarithmic=True)
