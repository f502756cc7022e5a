"""Whitening: the linear map that evens out the variance of features and removes their correlations."""

from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

# More rows than this change the fit too little to be worth their time.
FIT_ROWS = 20_000
MAX_FEATURES = 8192


class Whitening(nn.Module):
    """Centres features, and scales each principal axis of variance λ by (λ + shrinkage · mean λ)^(-1/2).

    A few axes hold most of the variance of an encoder's features, and so decide every cosine. Whitening gives
    the others a say. It needs no labels, keeps the width, and is the identity until it is fitted.

    Args:
        num_features: The width of the features.

    >>> features = torch.randn(500, 2) @ torch.tensor([[3.0, 2.0], [0.0, 1.0]])
    >>> whitened = Whitening(2).fit(features, shrinkage=0)(features)
    >>> torch.allclose(whitened.T.cov(correction=0), torch.eye(2), atol=1e-3)
    True
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, num_features: int) -> None:
        super().__init__()
        if not 1 <= num_features <= MAX_FEATURES:
            raise ValueError(f"whitening takes from 1 to {MAX_FEATURES:,} features, got {num_features:,}")
        self.register_buffer("mean", torch.zeros(num_features))
        self.register_buffer("matrix", torch.eye(num_features))

    def forward(self, features: Tensor) -> Tensor:
        # Half precision would round away the small axes, which are the ones that get magnified.
        with torch.autocast(features.device.type, enabled=False):
            return (features.to(self.mean.dtype) - self.mean) @ self.matrix

    @torch.no_grad()
    def fit(self, features: Tensor | ArrayLike, shrinkage: float | None = None) -> Self:
        """Fit the map in place, and return it.

        Args:
            features: Training features, of shape (N, num_features).
            shrinkage: 0 whitens fully, and a large value only centres. By default it is chosen from the features.
        """
        if shrinkage is not None and not 0 <= shrinkage < float("inf"):
            raise ValueError(f"shrinkage must be a finite number of at least 0, got {shrinkage}")
        rows = self._read(features)
        mean = rows.mean(0)
        rows = rows - mean
        variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
        if shrinkage is None:
            shrinkage = max(0.03, len(mean) / len(rows))
        shrunk = variances.clamp_min(0) + max(shrinkage, 1e-9) * variances.mean()
        gains = shrunk.rsqrt() if variances[-1] > 0 else torch.ones_like(shrunk)
        self.mean.copy_(mean)
        self.matrix.copy_(axes * gains @ axes.T)
        return self

    def _read(self, features: Tensor | ArrayLike) -> Tensor:
        rows = features if isinstance(features, Tensor) else torch.tensor(features)
        if rows.ndim != 2 or rows.shape[1] != len(self.mean) or not len(rows):
            raise ValueError(f"whitening is fitted on shape (N, {len(self.mean)}), got {tuple(rows.shape)}")
        if not rows.isfinite().all():
            raise ValueError("cannot fit a whitening on features that hold NaN or infinity")
        chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:FIT_ROWS]
        return rows[chosen].cpu().double()
