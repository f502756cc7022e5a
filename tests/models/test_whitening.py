import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power

from mirepr.evaluation import knn_probe
from mirepr.models.whitening import FIT_ROWS, MAX_FEATURES, Whitening


def correlated(rows, width, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(rows, width)) @ generator.normal(size=(width, width)) + 5


def knn_before_and_after(x, y, rows):
    whitened = Whitening(x.shape[1]).fit(x[:rows])(torch.as_tensor(x)).numpy()
    return [knn_probe(each[:rows], y[:rows], each[rows:], y[rows:]).top1 for each in (x, whitened)]


@pytest.mark.parametrize("shrinkage", [0, 0.3])
def test_it_is_the_inverse_root_of_the_shrunk_covariance(shrinkage):
    x = correlated(200, 6)
    covariance = np.cov(x.T, bias=True)
    root = fractional_matrix_power(covariance + shrinkage * np.trace(covariance) / 6 * np.eye(6), -0.5)
    found = Whitening(6).fit(x, shrinkage)(torch.as_tensor(x))
    np.testing.assert_allclose(found, (x - x.mean(0)) @ root, atol=1e-3)


def test_it_finds_classes_under_a_few_loud_axes():
    generator, y = np.random.default_rng(0), np.arange(1500) % 5
    x = generator.normal(size=(1500, 64)) * 30 / np.arange(1, 65) ** 1.5
    x[:, 10:15] += 2.5 * np.eye(5)[y]
    before, after = knn_before_and_after(x, y, 1000)
    assert after > before + 0.15


@pytest.mark.parametrize("rows", [60, 1000])
@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_it_does_not_magnify_axes_of_noise(rows, noise):
    generator, y = np.random.default_rng(0), np.arange(rows + 1000) % 5
    x = noise * generator.normal(size=(len(y), 300))
    x[:, :5] += 3 * np.eye(5)[y] + generator.normal(size=(len(y), 5))
    before, after = knn_before_and_after(x, y, rows)
    assert after > before - 0.02


@pytest.mark.parametrize("shrinkage", [None, 0])
@pytest.mark.parametrize(
    "x",
    [correlated(1, 8), correlated(3, 8), np.full((30, 8), 0.1), np.tile(correlated(30, 2), 4), correlated(30, 1)],
    ids=["one row", "few rows", "constant", "rank two", "one feature"],
)
def test_degenerate_features_stay_finite(x, shrinkage):
    found = Whitening(x.shape[1]).fit(x, shrinkage)(torch.as_tensor(x))
    assert found.abs().max() < 100


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_the_features_unit_does_not_matter(unit):
    x = torch.as_tensor(correlated(100, 8)).float()
    torch.testing.assert_close(Whitening(8).fit(x * unit)(x * unit), Whitening(8).fit(x)(x), atol=1e-4, rtol=0)


def test_fitting_changes_neither_the_features_nor_the_random_state():
    x, state = correlated(FIT_ROWS + 5, 3), torch.get_rng_state()
    for features in (x, torch.from_numpy(x), x[::-1]):
        Whitening(3).fit(features)
    np.testing.assert_array_equal(x, correlated(FIT_ROWS + 5, 3))
    assert torch.equal(state, torch.get_rng_state())


def test_autocast_does_not_round_it():
    x = torch.as_tensor(correlated(50, 4)).float()
    whitening = Whitening(4).fit(x)
    with torch.autocast("cpu", torch.bfloat16):
        found = whitening(x)
    assert torch.equal(found, whitening(x))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="features, got"):
        Whitening(MAX_FEATURES + 1)
    for features, message in [(np.ones((4, 3)), "shape"), (np.ones((0, 2)), "shape"), ([[1, np.nan]], "NaN")]:
        with pytest.raises(ValueError, match=message):
            Whitening(2).fit(features)
    with pytest.raises(ValueError, match="shrinkage"):
        Whitening(2).fit(np.ones((4, 2)), -1)
