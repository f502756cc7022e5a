"""Distributions of known mutual information on which no setting of `estimate_mi` was chosen."""

import math

import numpy as np
from scipy import special, stats

from mirepr.estimation.distributions import Distribution, channel, correlated_gaussians


def unseen_distributions():
    return {
        "a weak pair": correlated_gaussians(1, 0.03),
        "parabola": channel(stats.norm(), lambda x: stats.logistic(x**2, 0.4), np.linspace(-8, 24, 3000)),
        "rare events": channel(stats.norm(), lambda x: stats.bernoulli(special.expit(2 * x - 3)), np.arange(2)),
        "zeros together": Distribution(stats.bernoulli(0.3).entropy() + 0.3 * 0.4, _zeros_together),
        "20 named categories": _named_categories(),
        "noisy typewriter": Distribution(math.log(12 / 3), _noisy_typewriter),
        "shared scale, 3 + 3": _shared_scale(3, freedom=4),
        "product of 2 in 4": _product(),
        "logistic in 15": _logistic(15),
        "log-normal, 8 + 8": Distribution(1.5, lambda *draw: np.exp(correlated_gaussians(8, 1.5).draw(*draw))),
    }


def _zeros_together(random, rows):
    return np.exp(correlated_gaussians(1, 0.4).draw(random, rows)) * (random.random((rows, 1)) < 0.3)


def _named_categories():
    known = channel(stats.randint(0, 20), lambda x: stats.laplace(2 * np.sin(x)), np.linspace(-16, 16, 3000))

    def draw(random, rows):
        x, y = known.draw(random, rows)
        return np.char.add("kind ", x.astype(str)), y

    return Distribution(known.mi, draw)


def _noisy_typewriter(random, rows):
    x = random.integers(12, size=rows)
    return x, (5 * x + random.integers(3, size=rows)) % 12


def _shared_scale(columns, freedom):
    def student(size):
        return stats.multivariate_t(np.zeros(size), df=freedom)

    def draw(random, rows):
        return np.hsplit(student(2 * columns).rvs(rows, random_state=random), 2)

    return Distribution(float(2 * student(columns).entropy() - student(2 * columns).entropy()), draw)


def _product():
    # Given the first factor, y is Gaussian. So its density is a mixture over that factor's quantiles.
    grid, first = np.linspace(-25, 25, 5001), stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    density = stats.norm(0, np.hypot(first, 0.7)).pdf(grid[:, None]).mean(1)

    def draw(random, rows):
        x = random.standard_normal((rows, 4))
        return x, x[:, 0] * x[:, 1] + 0.7 * random.standard_normal(rows)

    return Distribution(float(special.entr(density).sum() * (grid[1] - grid[0]) - stats.norm(0, 0.7).entropy()), draw)


def _logistic(columns):
    def draw(random, rows):
        x = random.standard_normal((rows, columns))
        return x, random.random(rows) < special.expit(3 * x.sum(1) / math.sqrt(columns))

    return Distribution(channel(stats.norm(), lambda x: stats.bernoulli(special.expit(3 * x)), np.arange(2)).mi, draw)
