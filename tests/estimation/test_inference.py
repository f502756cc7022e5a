"""Intervals, p-values and conditional estimates. The seeds are fixed, and each bound allows for chance."""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats
from scipy.signal import lfilter
from sklearn.metrics import mutual_info_score

from mirepr import estimate_mi
from mirepr.estimation.distributions import correlated_gaussians, known_distributions


@pytest.mark.parametrize(("name", "rows"), [("sine", 200), ("waiting times", 500), ("three noisy bits", 1000)])
def test_intervals_cover_the_truth_and_two_standard_errors_cover_them(name, rows):
    known = known_distributions()[name]
    found = [estimate_mi(*known.sample(rows, seed)) for seed in range(40)]
    assert sum(each.interval[0] <= known.mi <= each.interval[1] for each in found) >= 35
    assert all(x.mi - 2 * x.stderr <= x.interval[0] <= x.interval[1] <= x.mi + 2 * x.stderr for x in found)


def test_the_interval_reaches_up_to_what_few_rows_cannot_find():
    known = known_distributions()["2 directions of 60"]
    result = estimate_mi(*known.sample(100), steps=1)
    assert result.mi < known.mi / 2 < known.mi < result.interval[1] <= result.ceiling


def test_a_p_value_agrees_with_going_through_every_order():
    x, y = np.repeat([0, 1], 6), np.array([0, 0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1])
    places = itertools.combinations(range(12), 6)
    exact = np.mean([mutual_info_score(x, np.isin(range(12), at)) >= mutual_info_score(x, y) - 1e-9 for at in places])
    found = [estimate_mi(x, y, method="counting", seed=seed, serial=False).p_value for seed in range(20)]
    assert np.mean(found) == pytest.approx(exact / 0.8, rel=0.15)  # a fifth of the level is kept for a second test


def _independent(random):
    return random.normal(size=(2, 100)), {}


def _groups(random):
    ids = np.repeat(np.arange(60), random.integers(2, 12, size=60))
    return random.normal(size=(2, 60, 2))[:, ids] + 0.1 * random.normal(size=(2, len(ids), 2)), {"ids": ids}


def _series(random):
    return lfilter([1], [1, -0.9], random.normal(size=(2, 1500))), {}


def _confounded(random):
    z = random.normal(size=300)
    return np.sin(2 * z) + 0.5 * random.normal(size=(2, 300)), {"given": z}


@pytest.mark.parametrize("draw", [_independent, _groups, _series, _confounded])
def test_p_values_keep_their_level_and_find_dependence(draw):
    def p_value(seed, mixed):
        (x, y), options = draw(np.random.default_rng(seed))
        return estimate_mi(x, y + mixed * x, method="gaussian", **options).p_value

    assert sum(p_value(seed, 0) <= 0.1 for seed in range(40)) <= 8
    assert p_value(0, 1) < 0.01


def test_a_p_value_finds_what_only_the_estimate_shows():
    bits = np.random.default_rng(0).integers(2, size=(3000, 8))
    result = estimate_mi(bits, bits.sum(1) % 2)
    assert result.mi == pytest.approx(math.log(2), abs=0.01)
    assert result.p_value < 0.01


@pytest.mark.parametrize(("method", "width"), [("auto", 1), ("gaussian", 3), ("auto", 4)])
def test_conditional_information_of_gaussians(method, width):
    random, options = np.random.default_rng(0), {"steps": 1} if method == "auto" else {}
    z, (a, b) = random.normal(size=(1500, width)), random.normal(size=(2, 1500))
    x, y = z[:, 0] + a, z[:, 0] + b
    assert estimate_mi(x, y, given=z, method=method, **options).mi < 0.03
    result = estimate_mi(x, y + a, given=z, method=method, **options)
    assert result.mi == pytest.approx(math.log(2) / 2, abs=0.05)
    assert result.pmi(x, y + a, given=z).mean() == pytest.approx(result.mi, abs=0.08)


def test_conditional_counting_is_the_jackknife_of_the_mean_over_what_is_given():
    def plug_in(x, y, z):
        return sum(np.mean(z == value) * mutual_info_score(x[z == value], y[z == value]) for value in (0, 1))

    random = np.random.default_rng(0)
    x, z = random.integers(2, size=(2, 60))
    rows = np.array([x, x ^ z ^ (random.random(60) < 0.2), z])
    without = np.mean([plug_in(*np.delete(rows, row, axis=1)) for row in range(60)])
    result = estimate_mi(*rows[:2], given=np.array(["no", "yes"])[z], method="counting")
    assert result.mi == pytest.approx(60 * plug_in(*rows) - 59 * without)
    assert result.p_value < 0.01


def test_a_category_can_be_given_for_numbers():
    x, y = correlated_gaussians(1, 0.5).sample(2000)
    signs = np.random.default_rng(1).choice([-1, 1], size=(2000, 1))
    result = estimate_mi(x, y * signs, given=np.where(signs > 0, "up", "down"))
    assert result.mi == pytest.approx(estimate_mi(x, y).mi, abs=0.03)
    assert result.p_value < 0.01


@pytest.mark.parametrize(("columns", "given"), [(1, 0), (2, 0), (1, 1), (0, 0)])
def test_ksg_equals_a_loop_over_all_distances(columns, given):
    """With no column of numbers, x is a category."""
    random, n, k = np.random.default_rng(0), 200, 4
    x = random.normal(size=(n, columns)) if columns else random.integers(3, size=(n, 1))
    y, z = x[:, :1] + random.normal(size=(n, 1)), random.normal(size=(n, given))
    scores = [
        stats.norm.ppf((stats.rankdata(side, axis=0) - 0.5) / n) * (1 if columns or side is not x else 99)
        for side in (x, y, z)
    ]
    terms = []
    for row in range(n):
        in_x, in_y, in_z = (np.delete(np.abs(side - side[row]).max(1, initial=0), row) for side in scores)
        radius = np.sort(np.max([in_x, in_y, in_z], axis=0))[k - 1] - 1e-10
        nearer = [np.sum(np.maximum(gaps, in_z) < radius) + 1 for gaps in (in_z, in_x, in_y)]
        terms.append(special.digamma(k) + special.digamma(nearer) @ [1, -1, -1])
    assert estimate_mi(x, y, given=z if given else None, method="ksg", k=k).mi == pytest.approx(
        np.mean(terms), abs=1e-9
    )
