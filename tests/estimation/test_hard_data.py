"""Data on which an estimator can be confidently wrong: repeats, categories, groups and series."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter
from sklearn.datasets import load_digits, load_iris

from mirepr import estimate_mi

pytestmark = pytest.mark.filterwarnings("error:.*look like copies")

FLIPPED_BIT = math.log(2) - stats.bernoulli(0.1).entropy()


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.mark.parametrize(("share", "columns"), [(0.5, 1), (0.03, 1), (0.5, 2)])
def test_a_shared_point_mass_tells_its_entropy(random, share, columns):
    is_on = random.random((1000, 1)) < share
    result = estimate_mi(*random.exponential(size=(2, 1000, columns)) * is_on, steps=20)
    assert result.mi == pytest.approx(stats.bernoulli(is_on.mean()).entropy(), abs=0.05)
    assert result.rows == 1000


def test_clipped_values_are_point_masses(random):
    x, y = random.normal(size=(2, 3000)).clip(-0.5, 0.5)
    assert estimate_mi(x, y).mi < 0.02
    assert estimate_mi(x, x > 0).mi == pytest.approx(math.log(2), abs=0.02)


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("width", [1, 8, 100])
def test_categories_written_as_floats_give_what_their_numbers_give(random, noise, width):
    kinds = random.integers(100, size=5000)
    labels = (kinds % 2) ^ (random.random(5000) < noise)
    result = estimate_mi(random.normal(size=(100, width))[kinds], labels)
    assert result.mi == pytest.approx(estimate_mi(kinds, labels).mi)
    assert result.mi == pytest.approx(FLIPPED_BIT if noise else math.log(2), abs=0.03)


@pytest.mark.parametrize("written", [lambda x: x / 99, np.log1p, lambda x: x.astype(str)])
def test_a_discrete_variable_tells_its_own_entropy(random, written):
    shares = 1 / np.arange(1, 101)
    x = written(random.choice(100, 2000, p=shares / shares.sum()))
    result = estimate_mi(x, x)
    assert result.interval[0] < stats.entropy(shares) < result.interval[1]
    assert result.mi == pytest.approx(result.ceiling)
    assert not result.at_ceiling


@pytest.mark.parametrize("written", [lambda x: x, lambda x: x / 7, lambda x: np.char.add("kind ", x.astype(str))])
def test_categories_have_no_order(random, written):
    kinds = random.integers(100, size=2000)
    y = random.permutation(np.linspace(-1.73, 1.73, 100))[kinds] + random.normal(size=2000)
    result = estimate_mi(written(kinds), y)
    assert result.mi == pytest.approx(0.348, abs=0.07)
    assert estimate_mi(written(random.permutation(100)[kinds]), y).mi == pytest.approx(result.mi)


@pytest.mark.parametrize(("x_levels", "y_levels"), [(100, 100), (1000, 2), (400, 10), (2000, 2)])
@pytest.mark.parametrize("kind", [int, object])
def test_independent_sparse_tables_read_zero(random, x_levels, y_levels, kind):
    x, y = (random.integers(levels, size=2000) for levels in (x_levels, y_levels))
    assert estimate_mi(*(z if kind is int else np.char.add("a", z.astype(str)) for z in (x, y))).mi < 0.04


@pytest.mark.parametrize("method", ["gaussian", "auto"])
def test_rare_categories_do_not_give_away_the_order_of_a_sorted_table(random, method):
    words = np.char.add("word ", random.zipf(1.2, 1000).astype(str))
    assert estimate_mi(words, np.sort(random.normal(size=1000)), method=method).mi < 0.05


@pytest.mark.parametrize("seed", [0, 1, [0, 0], [0, 1]])
def test_data_from_the_same_seed_is_not_replayed(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=500)
    y = 0.6 * x + 0.8 * random.normal(size=500)
    assert estimate_mi((2 * x).round(), (2 * y).round()).mi == pytest.approx(0.21, abs=0.08)
    assert estimate_mi(*(30 * np.random.default_rng(seed).random((2, 500))).round()).mi < 0.06


@pytest.mark.parametrize("method", ["ksg", "gaussian", "counting"])
def test_every_method_respects_ids(random, method):
    ids = random.permutation(1000) // 10
    x, y = random.normal(size=(2, 100))[:, ids] + 0.05 * random.normal(size=(2, 1000))
    x, y = (x.round(), y.round()) if method == "counting" else (x, y)
    result = estimate_mi(x, y, ids=ids, method=method)
    assert result.mi < 0.12
    assert result.interval[0] == 0


@pytest.mark.parametrize("persistence", [0.99, -0.99])
def test_independent_series_read_zero(random, persistence, caplog):
    x, y = lfilter([1], [1, -persistence], random.normal(size=(2, 2000)))
    result = estimate_mi(x, y, steps=20)
    assert result.mi < 0.05
    assert result.interval[0] == 0
    assert "neighbouring rows depend on each other" in caplog.text
    assert estimate_mi(x, y, serial=False).mi > 0.1
    with pytest.raises(ValueError, match="too long a memory"):
        estimate_mi(x, y, method="ksg")


def test_series_that_do_depend_on_each_other_are_found(random):
    x, noise = lfilter([1], [1, -0.9], random.normal(size=(2, 3000)))
    result = estimate_mi(x, x + noise, steps=1)
    assert result.mi == pytest.approx(math.log(2) / 2, abs=0.08)
    assert result.p_value < 0.01


def test_a_sorted_table_is_not_a_series(random, caplog):
    x = np.sort(random.normal(size=1000))
    assert estimate_mi(x, x + random.normal(size=1000)).mi == pytest.approx(math.log(2) / 2, abs=0.06)
    assert "neighbouring" not in caplog.text
    length, width = load_iris().data[:, 2:].T  # sorted by a third column, the species
    assert estimate_mi(length, width, steps=1).mi > 0.75 * estimate_mi(length, width, serial=False).mi


def test_digits_tell_more_of_their_labels_than_a_logistic_regression_shows():
    result = estimate_mi(*load_digits(return_X_y=True), steps=1)
    assert 2.2 < result.mi <= result.ceiling == pytest.approx(math.log(10), abs=0.005)
    assert not result.at_ceiling


def test_a_point_mass_keeps_its_share_when_copies_are_dropped(random):
    x, y = np.tile(random.exponential(size=(2, 1000)) * (random.random(1000) < 0.5), 3)
    with pytest.warns(UserWarning, match="2,000 rows look like copies"):
        assert estimate_mi(x, y).mi == pytest.approx(math.log(2), abs=0.04)


@pytest.mark.parametrize("copies", [2, 30])
@pytest.mark.parametrize("written", [lambda x: x, lambda x: (1e5 * x).astype(int)])
def test_copies_are_dropped_unless_the_caller_says_that_they_are_draws(random, copies, written):
    x, y = written(random.normal(size=(2, 300))).repeat(copies, axis=1)[:, random.permutation(300 * copies)]
    with pytest.warns(UserWarning, match="copies=False"):
        assert estimate_mi(x, y).mi < 0.05
    assert estimate_mi(x, y, copies=False).mi == pytest.approx(math.log(300), abs=0.5)


@pytest.mark.parametrize("decimals", [1, 2, 3, 4])
def test_repeats_from_rounding_are_not_copies(decimals):
    x, noise = np.random.default_rng(0).normal(size=(2, 5000))
    truth = stats.bernoulli(0.5).entropy() - stats.bernoulli(stats.norm.cdf(x / 0.3)).entropy().mean()
    result = estimate_mi(x.round(decimals), x + 0.3 * noise > 0)
    assert result.rows == 5000
    assert result.mi == pytest.approx(truth, abs=0.03)
