import math

import numpy as np
import pytest
import torch
from scipy import stats
from shell import mirepr, results
from sklearn.feature_selection import mutual_info_regression
from sklearn.metrics import mutual_info_score

from mirepr import estimate_mi
from mirepr.estimation.distributions import correlated_gaussians, known_distributions

pytestmark = pytest.mark.filterwarnings("ignore:.*look like copies")

KNOWN = known_distributions()
UNTRAINED = ("gaussian", "ksg", "kde")
GAUSSIAN = correlated_gaussians(1, 0.5)


@pytest.mark.parametrize("method", ["hybrid", "gaussian", "ksg", "kde", "barber-agakov", "infonce", "pcc", "tuba"])
def test_each_family_finds_a_gaussians_information_and_its_pmi(method):
    result = estimate_mi(*GAUSSIAN.sample(1500), method=method, **({} if method in UNTRAINED else {"steps": 60}))
    assert result.mi == pytest.approx(0.5, abs=0.08)
    assert 0.01 < result.stderr < 0.06
    assert result.is_lower_bound == (method in ("barber-agakov", "infonce", "tuba"))
    (x, y), rho = GAUSSIAN.sample(300, seed=1), math.sqrt(1 - math.exp(-1))
    truth = (stats.norm(rho * x, math.exp(-0.5)).logpdf(y) - stats.norm.logpdf(y))[:, 0]
    assert np.median(np.abs(result.pmi(x, y) - truth)) < 0.2


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("sine", "ksg"),
        ("counts", "ksg"),
        ("three noisy bits", "counting"),
        ("points on circles", "hybrid"),
        ("four classes", "classifier"),
    ],
)
def test_the_default_suits_itself_to_the_data(name, method):
    result = estimate_mi(*KNOWN[name].sample(1500), steps=20)
    assert (result.method, result.mi) == (method, pytest.approx(KNOWN[name].mi, abs=0.07))


def test_the_network_finds_most_of_what_a_gaussian_misses():
    known = KNOWN["xor of two signs"]
    assert estimate_mi(*known.sample(1500), method="gaussian").mi < 0.01
    assert known.mi / 2 < estimate_mi(*known.sample(1500), method="hybrid", steps=100).mi < known.mi + 0.02


def test_the_default_passes_the_ceiling_of_neighbours():
    assert estimate_mi(*correlated_gaussians(1, 6).sample(1000), steps=1).mi == pytest.approx(6, abs=0.4)


@pytest.mark.parametrize("name", ["sine", "noise that grows", "waiting times", "counts"])
def test_known_values_agree_with_scikit_learn(name):
    x, y = KNOWN[name].sample(20_000)
    assert mutual_info_regression(x[:, None], y, random_state=0)[0] == pytest.approx(KNOWN[name].mi, abs=0.025)


def test_the_classifiers_find_thresholds_on_either_side():
    known = KNOWN["xor of two signs"]
    x, y = known.sample(1000)
    result = estimate_mi(y, x, steps=1)
    assert (result.method, result.is_lower_bound) == ("classifier", True)
    assert 0.7 * known.mi < result.mi < known.mi < result.interval[1]
    assert result.pmi(*known.sample(1000, seed=1)[::-1]).mean() == pytest.approx(result.mi, abs=0.06)


def test_cross_entropy_bounds_the_information_in_labels():
    result = estimate_mi(*KNOWN["four classes"].sample(1500), method="cross-entropy")
    assert result.is_lower_bound
    assert result.mi == pytest.approx(KNOWN["four classes"].mi, abs=0.08)


def test_counting_is_the_jackknifed_plug_in_estimate():
    random = np.random.default_rng(0)
    x = random.integers(3, size=80)
    y = (x + random.integers(2, size=80)) % 4
    without = np.array([mutual_info_score(np.delete(x, row), np.delete(y, row)) for row in range(80)])
    result = estimate_mi(np.array(["a", "b", "c"])[x], y, units="bits")
    assert result.method == "counting"
    assert result.mi * math.log(2) == pytest.approx(80 * mutual_info_score(x, y) - 79 * without.mean())
    # Its variance is the jackknife's, and that of the chi-square which an even table would not show.
    stderr = math.sqrt(79 * without.var() + 1 / (2 * 80**2))
    assert (result.interval[1] - result.mi) * math.log(2) == pytest.approx(1.96 * stderr)
    ratio = ((x == 1) & (y == 2)).mean() / ((x == 1).mean() * (y == 2).mean())
    assert result.pmi(["b"], [2])[0] == pytest.approx(math.log2(ratio))


@pytest.mark.parametrize("copies", [1, 4])
@pytest.mark.parametrize("discrete", [False, True])
def test_independent_wide_inputs_read_zero_even_with_copied_rows(copies, discrete):
    x, y = np.random.default_rng(0).normal(size=(2, 200, 100)).repeat(copies, axis=1)
    result = estimate_mi(*((x > 0, y > 0) if discrete else (x, y)), steps=20)
    assert result.mi < 0.05
    assert (result.rows, result.interval[0]) == (200, 0)


@pytest.mark.parametrize("decimals", [2, 9])
@pytest.mark.parametrize("labels", [False, True])
def test_a_resample_of_two_independent_columns_reads_zero(decimals, labels):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(200, 2)).round(decimals)[random.integers(200, size=1000)].T
    assert estimate_mi(x, y > 0 if labels else y).mi < 0.05


def test_ids_keep_related_rows_from_passing_as_dependence():
    random, ids = np.random.default_rng(0), np.arange(600) % 100
    x, y = (random.normal(size=(100, 8))[ids] + 0.05 * random.normal(size=(600, 8)) for _ in range(2))
    assert estimate_mi(x, y, ids=ids, steps=60).mi < 0.1 < 1 < estimate_mi(x, y, steps=60).mi


def test_scale_tails_constants_and_copies_change_nothing():
    x, y = (z.astype(np.float64) for z in correlated_gaussians(3, 1).sample(1000))
    changed = np.column_stack([x * [1e-9, 1, 1e9] + [0, 1e6, 0], np.full(1000, 7)]), np.sinh(3 * y)
    rows = np.r_[:1000, :300]
    plain, other = estimate_mi(x, y, steps=1), estimate_mi(*(z[rows] for z in changed), steps=1)
    assert plain.mi == pytest.approx(1, abs=2 * plain.stderr)
    assert other.mi == pytest.approx(plain.mi, abs=0.03)


def test_a_function_of_x_hits_the_ceiling_and_a_constant_reads_zero():
    x = np.random.default_rng(0).normal(size=(300, 2))
    result = estimate_mi(x, 2 * x, steps=1)
    assert result.at_ceiling
    assert result.mi == pytest.approx(result.ceiling, abs=1)
    assert estimate_mi(x, np.ones(300)).mi == 0


def test_it_repeats_and_leaves_the_callers_state_alone(device):
    x, y = (torch.from_numpy(z).to(device).requires_grad_() for z in correlated_gaussians(2, 1).sample(200))
    before, state = x.detach().clone(), torch.get_rng_state()
    with torch.inference_mode():
        first = estimate_mi(x, y, steps=20, device=device)
    assert estimate_mi(x, y, steps=20, device=device).as_dict() == first.as_dict()
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.arange(99.0), {}, "x has 99 rows and y has 100"),
        (np.r_[np.arange(99.0), np.nan], {}, "row 99, column 0"),
        (np.arange(100.0), {"ids": np.arange(100) // 10}, "needs 50, and there are 10 distinct ids"),
        (np.arange(100.0), {"method": "smle"}, "did you mean 'smile'"),
        (np.arange(100.0), {"method": "counting"}, "needs discrete data"),
        (np.arange(100.0), {"method": "cross-entropy"}, "classes"),
        (np.arange(100.0), {"device": "tpu"}, "device 'tpu' is not available"),
        (np.arange(100.0), {"given": np.arange(99)}, "given has 99"),
        (np.char.add("row ", np.arange(100).astype(str)), {}, "a different text in every row"),
        (np.arange(100.0), {"steps": -1}, "steps must be"),
        (np.arange(100.0), {"stpes": 5}, "auto has no option 'stpes'"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate_mi(x, np.random.default_rng(0).normal(size=100), **options)


def test_the_command_reads_numbers_and_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = KNOWN["three noisy bits"].sample(500)
    words, expected = np.array(["no", "yes"])[y[:, 0] * 1], estimate_mi(x[:, 0], y[:, 0], units="bits").as_dict()
    np.save("x.npy", x[:, 0])
    np.save("y.npy", words)
    (tmp_path / "y.csv").write_text("\n".join(["label", *words]))
    (tmp_path / "both.csv").write_text("\n".join(["sent;got", *map("{};{}".format, x[:, 0], words)]))
    for files in (
        ["x.npy", "y.npy"],
        ["x.npy", "y.csv"],
        ["both.csv", "both.csv", "--features=sent", "--features=got"],
    ):
        assert results("estimate", *files, "--bits") == expected
    np.save("few.npy", np.random.default_rng(0).normal(size=10))
    done = mirepr("estimate", "few.npy", "few.npy")
    assert done.exit_code == 1
    assert "needs 50, and there are 10 rows" in done.stderr
