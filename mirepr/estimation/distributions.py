"""Distributions whose mutual information is known, to check an estimator against."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import stats

_Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Distribution:
    mi: float  # in nats
    draw: Callable[[Generator, int], _Pair]

    def sample(self, rows: int, seed: int | Generator = 0) -> _Pair:
        return self.draw(np.random.default_rng(seed), rows)


def correlated_gaussians(dims: int, mi: float, *, cubic: bool = False) -> Distribution:
    """y = ρx + √(1 − ρ²)ε in each dimension, or the cube of that.

    >>> x, y = correlated_gaussians(20, mi=4).sample(128)
    >>> x.shape, y.shape
    ((128, 20), (128, 20))
    """
    unexplained = math.exp(-2 * mi / dims)

    def draw(random: Generator, rows: int) -> _Pair:
        x, noise = random.standard_normal((2, rows, dims), dtype=np.float32)
        y = math.sqrt(1 - unexplained) * x + math.sqrt(unexplained) * noise
        return x, y * y * y if cubic else y

    return Distribution(mi, draw)


def known_distributions() -> dict[str, Distribution]:
    """Kinds of dependence that defeat one estimator or another."""
    flipped_bit = math.log(2) - stats.bernoulli(0.1).entropy()
    signal = channel(stats.bernoulli(0.5), lambda x: stats.norm(2.5 * x), np.linspace(-8, 11, 2000))
    return {
        "independent": Distribution(0, lambda random, rows: tuple(random.standard_t(3, (2, rows, 10)))),
        "sine": channel(stats.uniform(-3, 6), lambda x: stats.norm(np.sin(2 * x), 0.3), np.linspace(-4, 4, 2000)),
        "noise that grows": channel(stats.uniform(0.2, 3), lambda x: stats.laplace(0, x), np.linspace(-60, 60, 6001)),
        "counts": channel(stats.gamma(2), lambda x: stats.poisson(3 * x), np.arange(200)),
        "waiting times": Distribution(stats.gamma(3).entropy() - 1, _waiting_times),
        "points on circles": Distribution(math.log(2 * math.pi) - stats.vonmises(4).entropy(), _points_on_circles),
        "three noisy bits": Distribution(3 * flipped_bit, _noisy_bits),
        "xor of two signs": Distribution(flipped_bit, _xor_of_signs),
        "four classes": Distribution(2 * signal.mi, lambda random, rows: _classes(signal, random, rows)),
        "2 directions of 60": Distribution(1, _hidden_directions),
    }


def channel(source: Any, given: Callable[[np.ndarray], Any], grid: np.ndarray) -> Distribution:
    """One x from SciPy's distribution `source` and one y from ``given(x)``, integrated over an even grid of y."""
    conditional = given(source.ppf((np.arange(2000) + 0.5) / 2000)[:, None])
    table = conditional.pmf(grid) if hasattr(conditional, "pmf") else conditional.pdf(grid)

    def draw(random: Generator, rows: int) -> _Pair:
        x = source.rvs(rows, random_state=random)
        return x, given(x).rvs(random_state=random)

    return Distribution(float(stats.entropy(table.mean(0)) - stats.entropy(table, axis=1).mean()), draw)


def _waiting_times(random: Generator, rows: int) -> _Pair:
    x = random.gamma(2, size=rows)
    return x, x + random.exponential(size=rows)


def _points_on_circles(random: Generator, rows: int) -> _Pair:
    first = random.uniform(0, 2 * math.pi, rows)
    second = first + random.vonmises(0, 4, rows)
    return np.column_stack([np.cos(first), np.sin(first)]), np.column_stack([np.cos(second), np.sin(second)])


def _noisy_bits(random: Generator, rows: int) -> _Pair:
    x = random.random((rows, 3)) < 0.5
    return x, x ^ (random.random((rows, 3)) < 0.1)


def _xor_of_signs(random: Generator, rows: int) -> _Pair:
    x = random.standard_normal((rows, 5))
    return x, (x[:, 0] * x[:, 1] > 0) ^ (random.random(rows) < 0.1)


def _classes(signal: Distribution, random: Generator, rows: int) -> _Pair:
    (high, first), (low, second) = signal.draw(random, rows), signal.draw(random, rows)
    return np.column_stack([first, second, random.standard_normal((rows, 6))]), np.array(list("abcd"))[2 * high + low]


def _hidden_directions(random: Generator, rows: int) -> _Pair:
    x, y = (
        np.column_stack([shared, random.standard_normal((rows, 58))]) @ stats.ortho_group.rvs(60, random_state=side)
        for side, shared in enumerate(correlated_gaussians(2, 1).draw(random, rows))
    )
    return x, y
