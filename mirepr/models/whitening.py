"""Whitening: the linear map that evens out the variance of features and removes their correlations."""

import math
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

# More rows than this change the fit too little to be worth their time.
FIT_ROWS = 20_000
MAX_FEATURES = 8192

_AXES_PER_ROOT_OF_ROWS = 3
_LEAST_SHRINKAGE = 0.03
_NEGLIGIBLE = 1e-9  # of the mean variance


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
            shrinkage: 0 whitens fully, and a large value only centres. By default it is greater for
                fewer rows, and where the smaller axes look like noise.
        """
        if shrinkage is not None and not 0 <= shrinkage < float("inf"):
            raise ValueError(f"shrinkage must be a finite number of at least 0, got {shrinkage}")
        all_rows = self._read(features)
        chosen = torch.randperm(len(all_rows), generator=torch.Generator().manual_seed(0))[:FIT_ROWS]
        rows = all_rows[chosen].cpu().double()
        mean = rows[0] + (rows - rows[0]).mean(0)  # exact for a constant feature, whose rounding would be magnified
        rows -= mean
        variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
        gains = torch.ones_like(variances)
        if variances[-1] > 0:
            if shrinkage is None:
                shrinkage = _choose_shrinkage(variances / variances.mean(), len(all_rows))
            gains = (variances.clamp_min(0) + max(shrinkage, _NEGLIGIBLE) * variances.mean()).rsqrt()
        self.mean.copy_(mean)
        self.matrix.copy_(axes * gains @ axes.T)
        return self

    def _read(self, features: Tensor | ArrayLike) -> Tensor:
        rows = (
            features
            if isinstance(features, Tensor)
            else torch.from_numpy(np.require(features, requirements=["C", "W"]))
        )
        if rows.ndim != 2 or rows.shape[1] != len(self.mean) or not len(rows):
            raise ValueError(f"whitening is fitted on shape (N, {len(self.mean)}), got {tuple(rows.shape)}")
        if not rows.isfinite().all():
            raise ValueError("cannot fit a whitening on features that hold NaN or infinity")
        return rows


def _choose_shrinkage(variances: Tensor, rows: int) -> float:
    """The least that leaves no more effective axes, Σ λ / (λ + shrinkage), than the rows can vouch for."""
    variances = variances[variances > _NEGLIGIBLE]
    most_axes = min(_axes_above_noise(variances, min(rows, FIT_ROWS)), _AXES_PER_ROOT_OF_ROWS * math.sqrt(rows))
    candidates = _LEAST_SHRINKAGE * torch.logspace(0, 5, 201, dtype=variances.dtype, device=variances.device)
    effective_axes = (variances / (variances + candidates[:, None])).sum(1)
    too_weak = int((effective_axes[:-1] > most_axes).sum())
    return float(candidates[too_weak])


def _axes_above_noise(variances: Tensor, rows: int) -> int:
    """If the median axis is noise, the Marchenko–Pastur law says how large the largest axis of noise would be."""
    aspect = len(variances) / rows
    noise = variances.median() / (1 - aspect / 3)  # close to the law's median for a variance of 1
    return int((variances > noise * (1 + math.sqrt(aspect)) ** 2).sum())
