"""The mutual information of a Gaussian with the normal scores' covariance."""

import math

import numpy as np
import torch
from scipy.special import digamma
from torch import Tensor

from mirepr.estimation.canonical import canonical_directions, gaussian_features
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Observations, Values, Variable
from mirepr.objectives import Estimate


def gaussian(data: Observations, seed: int) -> Finding:
    """−½ Σ log(1 − ρ²) over the canonical correlations, less its exact bias. What is given is regressed out first."""
    x, y, *given = sides = [torch.from_numpy(side.numbers()) for side in data.variables]
    width = sum(side.shape[1] for side in sides)
    if len(data) < width + 2:
        raise ValueError(f"the Gaussian formula needs more rows than columns, got {len(data)} and {width}")
    n, slopes = len(data), []
    if given:
        centred = given[0] - given[0].mean(0)
        slopes = [torch.linalg.lstsq(centred, side, driver="gelsd").solution for side in (x, y)]
        n -= int(torch.linalg.matrix_rank(centred))

    def unexplained(x: Tensor, y: Tensor, *given: Tensor) -> list[Tensor]:
        return [x - given[0] @ slopes[0], y - given[0] @ slopes[1]] if given else [x, y]

    left, right = unexplained(x, y, *given)
    if min(left.std(0).max(), right.std(0).max()) < 1e-6:
        return Finding.nothing()
    ((to_x, to_y, correlations),) = canonical_directions(left, right, ridges=[0], most=n)

    def log_det_bias(size: int) -> float:
        return float(digamma((n - np.arange(1, size + 1)) / 2).sum())

    def pmi(*values: Values) -> np.ndarray:
        u, v = unexplained(*map(torch.from_numpy, map(Variable.numbers, data.variables, values)))
        return torch.linalg.vecdot(*gaussian_features(to_x(u), to_y(v), correlations)).numpy()

    widths = to_x.rank, to_y.rank
    bias = (sum(map(log_det_bias, widths)) - log_det_bias(sum(widths))) / 2
    mi = float(-(1 - correlations.square()).log().sum() / 2) - bias
    by_chance = math.prod(widths) / (2 * n * (n - sum(widths) + 1))
    variance = float(correlations.square().sum()) / n - math.prod(widths) / n**2
    return Finding(Estimate(mi), math.sqrt(max(variance, 0) + by_chance), pmi)
