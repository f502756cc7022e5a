"""Estimators that need no training: counting, the Gaussian formula, and nearest neighbours."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import digamma, ndtri, xlogy

from mirepr.estimation.canonical import canonical_directions, gaussian_features
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import FEW_VALUES, Sample, Views, codes_of_rows
from mirepr.objectives import Estimate

# Trees search more dimensions than this no faster than a scan, and neighbours there say little.
MAX_NEIGHBOUR_COLUMNS = 100


def _cells(x: Views, y: Views) -> list[np.ndarray]:
    """A code for each row of x, of y, and of the two together."""
    sides = [codes_of_rows([side.codes.numpy()]) for side in (x, y)]
    return [*sides, codes_of_rows(sides)]


def unrepeated_share(sample: Sample) -> float:
    """Of the rows. It estimates the chance that a new row is like none of these (Good 1953)."""
    cells = codes_of_rows([sample.x.codes.numpy(), sample.y.codes.numpy()])
    return float((np.bincount(cells) == 1).sum() / len(sample))


def counting(sample: Sample, seed: int) -> Finding:
    """From the table of counts, with the jackknife's correction of its bias and its standard error."""
    if unrepeated_share(sample) > 0.5:
        raise ValueError("counting needs discrete data, and most of these rows occur only once")
    n, cells = len(sample), _cells(sample.x, sample.y)
    counts = [np.bincount(codes) for codes in cells]
    signs = (-1, -1, 1)
    total = sum(sign * xlogy(c, c).sum() for sign, c in zip(signs, counts, strict=True))
    changes = [(xlogy(c - 1, c - 1) - xlogy(c, c))[codes] for c, codes in zip(counts, cells, strict=True)]
    without_each = (total + np.dot(signs, changes)) / (n - 1) + math.log(n - 1)
    mi = n * (total / n + math.log(n)) - (n - 1) * without_each.mean()

    def pmi(x: Views, y: Views) -> np.ndarray:
        together = [Views(*map(torch.cat, zip(*sides, strict=True))) for sides in ((sample.x, x), (sample.y, y))]
        in_x, in_y, in_both = (np.bincount(c[:n], minlength=c.max() + 1)[c[n:]] for c in _cells(*together))
        # A pair that was never seen counts as half of one, unless independence would have it rarer still.
        expected = np.maximum(in_x * in_y / n, 1e-300)
        return np.log(np.where(in_both > 0, in_both, np.minimum(0.5, expected)) / expected)

    return Finding(Estimate(mi), math.sqrt((n - 1) * without_each.var()), pmi)


def gaussian(sample: Sample, seed: int) -> Finding:
    """−½ Σ log(1 − ρ²) over the canonical correlations of the normal scores, less its exact bias."""
    x, y, n = sample.x.scores, sample.y.scores, len(sample)
    if n < x.shape[1] + y.shape[1] + 2:
        raise ValueError(f"the Gaussian formula needs more rows than columns, got {n} and {x.shape[1] + y.shape[1]}")
    ((to_x, to_y, correlations),) = canonical_directions(x, y, ridges=[0], most=n)

    def log_det_bias(size: int) -> float:
        return float(digamma((n - np.arange(1, size + 1)) / 2).sum())

    widths = to_x.rank, to_y.rank
    bias = (sum(map(log_det_bias, widths)) - log_det_bias(sum(widths))) / 2
    mi = float(-(1 - correlations.square()).log().sum() / 2) - bias
    variance = float(correlations.square().sum()) / n - math.prod(widths) / (2 * n**2)

    def pmi(x: Views, y: Views) -> np.ndarray:
        return torch.linalg.vecdot(*gaussian_features(to_x(x.scores), to_y(y.scores), correlations)).numpy()

    return Finding(Estimate(mi), math.sqrt(max(variance, math.prod(widths) / (2 * n**2))), pmi)


def ksg(sample: Sample, seed: int, *, k: int = 5) -> Finding:
    """Kraskov, Stögbauer and Grassberger's first estimator, on normal scores."""
    n, random = len(sample), np.random.default_rng(seed)
    if not 1 <= k < n:
        raise ValueError(f"k must be from 1 to {n - 1}, got {k}")
    if (width := sample.x.scores.shape[1] + sample.y.scores.shape[1]) > MAX_NEIGHBOUR_COLUMNS:
        raise ValueError(f"ksg takes up to {MAX_NEIGHBOUR_COLUMNS} columns in all, got {width}")

    def spaces(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        # Noise far below the gaps between ranks breaks ties, and changes no information.
        sides = [side + 1e-9 * random.standard_normal(side.shape) for side in (x, y)]
        return [*sides, np.hstack(sides)]

    own = spaces(*(_spread_ties(side, np.random.default_rng([seed, i])) for i, side in enumerate((sample.x, sample.y))))
    joint, marginals = KDTree(own[2]), [_counter(side) for side in own[:2]]

    def pointwise(points: list[np.ndarray], k: int, *, in_sample: bool) -> np.ndarray:
        radii = np.nextafter(joint.query(points[2], [k + in_sample], p=np.inf, workers=-1)[0][:, 0], 0)
        nearer = [count(side, radii) + (not in_sample) for count, side in zip(marginals, points, strict=False)]
        return digamma(k) + digamma(n + (not in_sample)) - digamma(nearer).sum(0)

    values = pointwise(own, k, in_sample=True)
    estimate = Estimate(float(values.mean()), float(digamma(n) - digamma(k)))

    def pmi(x: Views, y: Views) -> np.ndarray:
        # No mean over rows smooths a single pair's value, so it takes more neighbours.
        return pointwise(spaces(x.scores.numpy(), y.scores.numpy()), max(k, math.isqrt(n) // 2), in_sample=False)

    return Finding(estimate, float(values.std() / math.sqrt(n)), pmi)


def _counter(rows: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function that counts the rows within each radius of each point."""
    if rows.shape[1] > 1:
        return partial(KDTree(rows).query_ball_point, p=np.inf, return_length=True, workers=-1)
    line = np.sort(rows[:, 0])

    def count(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
        # A neighbour lies just past each radius, and rounding the sum must not take it in.
        centres = points[:, 0]
        radii = (radii - 2 * np.spacing(np.abs(centres) + radii)).clip(min=0)
        return line.searchsorted(centres + radii, "right") - line.searchsorted(centres - radii)

    return count


def _spread_ties(side: Views, random: np.random.Generator) -> np.ndarray:
    """Scores in which a rounded column's ties take their ranks at random. Left as small clumps, they read high."""
    scores, codes = side.scores.numpy(), side.codes.numpy()
    if (codes.max(0) == len(codes) - 1).all():
        return scores
    ranks = (codes + random.random(codes.shape)).argsort(0).argsort(0)
    return np.where(codes.max(0) < FEW_VALUES, scores, ndtri((ranks + 0.5) / len(ranks)))
