import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch
from pair_data import SMALL, paired

import mirepr
from mirepr.evaluation import retrieval
from mirepr.models.aligner import standardisation
from mirepr.training.tasks.align.canonical import Sample, solve_heads
from mirepr.training.tasks.align.contrast import Trial, best_contrast
from mirepr.training.tasks.align.covariances import Covariances, Weighting, moments_of

WEAK_TOWERS = SMALL | {"dim": None, "epochs": 1}


def ridge_cca(a, b, ridge):
    """From the definition: the SVD of the cross-covariance between the whitened sides."""
    x, y = a - a.mean(0), b - b.mean(0)
    own = [z.T @ z / len(z) + ridge * z.var(0).mean() * np.eye(z.shape[1]) for z in (x, y)]
    left, right = (scipy.linalg.fractional_matrix_power(each, -0.5).real for each in own)
    u, correlations, v = np.linalg.svd(left @ (x.T @ y / len(x)) @ right, full_matrices=False)
    return left @ u, right @ v.T, correlations


@pytest.mark.parametrize("widths", [(6, 4), (3, 5)])
def test_the_directions_are_those_of_ridge_cca(widths):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(50, width)) @ random.normal(size=(width, width)) + 2 for width in widths)
    covariances = Covariances(moments_of(torch.tensor(a).float(), torch.tensor(b).float()))
    x, y = map(torch.matmul, covariances.axes, covariances.directions((-1, -1), Weighting(False, 1)))
    left, right, correlations = ridge_cca(a, b, 1 / 4)
    np.testing.assert_allclose(x @ y.T, left * (correlations / correlations[0]) ** 2 @ right.T, atol=1e-4)


def test_the_contrast_is_the_best_that_a_slow_search_finds():
    def slow(trials, weights):
        logs = []
        for scores, keys in trials:
            blended = torch.tensordot(torch.as_tensor(weights).float(), scores, 1)
            for matrix in (blended, blended.T):
                logs += [row.log_softmax(0)[keys == key].mean() for row, key in zip(matrix, keys, strict=True)]
        return 2 * float((torch.stack(logs) / 2).exp().mean().log())

    keys = [torch.arange(14) // 2, torch.arange(20)]
    trials = [
        Trial(torch.randn(2, len(k), len(k)) + (k[:, None] == k) * torch.tensor([[[1]], [[0.5]]]), k) for k in keys
    ]
    contrast, weights = best_contrast(trials)
    assert contrast == pytest.approx(slow(trials, weights), abs=0.01)
    assert all(slow(trials, [x, y]) < contrast + 0.01 for x in (0.5, 1, 1.5, 2, 3) for y in (0, 0.5, 1, 1.5))


def test_few_wide_pairs_do_as_well_as_ridge_cca_tuned_on_the_new_rows(tmp_path):
    random = np.random.default_rng(0)
    causes = random.normal(size=(650, 8))
    a, b = (causes @ random.normal(size=(8, width)) + 6 * random.normal(size=(650, width)) for width in (200, 100))
    model = mirepr.load_aligner(mirepr.align(a[:150], b[:150], out=tmp_path, test=0, **WEAK_TOWERS))
    best = 0
    for left, right, correlations in (ridge_cca(a[:150], b[:150], ridge) for ridge in (0.3, 3, 30)):
        x, y = ((z[150:] - z[:150].mean(0)) @ w * correlations for z, w in ((a, left), (b, right)))
        best = max(best, *(retrieval(x[:, :count], y[:, :count]).mrr for count in (4, 16, 64)))
    assert retrieval(model.embed_a(a[150:]), model.embed_b(b[150:])).mrr > 0.97 * best > 0.1


def test_a_relation_that_no_linear_map_sees_goes_to_the_kernel(tmp_path):
    a = np.random.default_rng(0).normal(size=(300, 3))
    run = mirepr.align(a, np.abs(a), out=tmp_path, **WEAK_TOWERS | {"lr": 0})
    assert run.metrics["kernel_cca_share"] > 0.8
    assert run.metrics["hit_rate@1"] > 0.7


def test_sides_that_are_in_one_space_already_lose_nothing(tmp_path):
    a, noise = np.random.default_rng(0).normal(size=(2, 100, 300))
    run = mirepr.align(a, a + 2 * noise, out=tmp_path, test=0.5, **WEAK_TOWERS)
    assert run.metrics["inputs_share"] > 0.8
    assert run.metrics["hit_rate@1"] == 1


@pytest.mark.parametrize("dim", [None, 40])
def test_unit_rows_carry_the_correction_for_hubs(dim, tmp_path):
    (a, b), new = paired(120, noise=0.5), paired(30, noise=0.5, seed=1)
    model = mirepr.load_aligner(mirepr.align(a, b, out=tmp_path, test=0, **WEAK_TOWERS | {"dim": dim}))
    x, y = model.embed_a(new[0]), model.embed_b(new[1])
    np.testing.assert_allclose(np.linalg.norm([x, y], axis=2), 1, rtol=1e-5)
    assert dim in (None, x.shape[1])

    u, v, known_u, known_v = (rows[:, :-4] * 1.5**0.5 for rows in (x, y, model.embed_a(a), model.embed_b(b)))
    sharpness = float(model.mixtures[0].sharpness)
    hub_u, hub_v = (
        scipy.special.logsumexp(sharpness * np.sort(rows @ known.T)[:, :-1], axis=1) / sharpness
        for rows, known in ((u, known_v), (v, known_u))
    )
    bias_u, bias_v = (mixture.hubness * hub for mixture, hub in zip(model.mixtures, (hub_u, hub_v), strict=True))
    assert np.ptp(1.5 * x @ y.T - (u @ v.T - bias_u[:, None] - bias_v)) < 1e-4 < bias_u.std()
    with torch.autocast("cpu"):
        assert np.array_equal(model.embed_a(new[0]), x)


@pytest.mark.parametrize("a", [np.ones((40, 2)), np.arange(40)[:, None] % 2], ids=["constant", "binary"])
def test_features_with_little_in_them_give_finite_scores(a, tmp_path):
    model = mirepr.load_aligner(mirepr.align(a, paired(40)[1], out=tmp_path, **WEAK_TOWERS))
    assert np.abs(model.pmi(a, paired(40, seed=1)[1]).mean()) < 2


def test_dead_and_quiet_columns_are_not_magnified():
    a, b = paired(100)
    b[:, :2] *= 1e-33, 1e-7
    sample = Sample([a.astype(np.float32), b.astype(np.float32)], np.arange(100), np.arange(100), [np.arange(20)])
    (heads,) = solve_heads(sample)
    woken = torch.tensor(b).float() + torch.tensor([1e-6, 1e-6, 0, 0, 0, 0])
    torch.testing.assert_close(heads.final[1](woken), heads.final[1](torch.tensor(b).float()), atol=0.01, rtol=0.01)
    assert standardisation(b)[1][0] == 0


def test_towers_do_not_displace_cca_where_validation_is_too_easy_to_tell(tmp_path):
    (a, b), new = paired(150, noise=0.01), paired(1000, noise=0.01, seed=1)
    run = mirepr.align(a, np.arctanh(100 * b[:, :5]), out=tmp_path, test=0, **SMALL | {"dim": None})
    model = mirepr.load_aligner(run)
    assert "towers_share" not in run.metrics
    assert retrieval(model.embed_a(new[0]), model.embed_b(np.arctanh(100 * new[1][:, :5]))).hit_rate[1] > 0.985
