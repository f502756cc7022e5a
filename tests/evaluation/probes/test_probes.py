import copy
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mirepr.evaluation import effective_rank, knn_probe, linear_probe
from mirepr.evaluation.probes import knn, solver

both_probes = pytest.mark.parametrize("probe", [knn_probe, linear_probe])
exact_logistic = partial(LogisticRegression, tol=1e-9, max_iter=5000)


def halves(x, y):
    middle = len(x) // 2
    return x[:middle], y[:middle], x[middle:], y[middle:]


def blobs(classes=8, width=10, rows=600, spread=1.5):
    random = np.random.default_rng(0)
    y = np.arange(rows) % classes
    x = random.normal(size=(classes, width))[y] + spread * random.normal(size=(rows, width))
    return halves(x.astype(np.float32), y)


def measurements(columns, rows=400, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 6))
    return x, x[:, :columns] + x[:, -1:] + random.normal(size=(rows, columns))


def by_cosine(estimator, k, temperature=0.1):
    return estimator(k, metric="cosine", weights=lambda distances: np.exp(-distances / temperature))


@pytest.mark.parametrize("backend", ["faiss", "torch"])
@pytest.mark.parametrize(("k", "temperature"), [(1, 0.1), (20, 0.5), (200, 0.1), (10_000, 0.05)])
def test_knn_equals_scikit_learn(backend, k, temperature):
    train_x, train_y, test_x, test_y = arrays = blobs()
    theirs = by_cosine(KNeighborsClassifier, min(k, 300), temperature).fit(train_x, train_y)
    found = knn_probe(*arrays, k=k, temperature=temperature, backend=backend)
    assert found.top1 == pytest.approx(theirs.score(test_x, test_y))
    if k >= 200:
        best_five = np.argsort(-theirs.predict_proba(test_x))[:, :5]
        assert found.top5 == pytest.approx((best_five == test_y[:, None]).any(1).mean())


def test_knn_gives_one_answer_for_any_chunk_size_and_device(monkeypatch, device):
    expected = knn_probe(*blobs())
    for name, value in {"_SCORES_AT_ONCE": 1500, "_LEAST_QUERIES": 7, "_SCORES_PER_JOB": 700}.items():
        monkeypatch.setattr(knn, name, value)
    assert knn_probe(*blobs(), device=device) == expected


def test_the_selection_for_accelerators_equals_the_one_for_cpus():
    cosines = torch.randn(20, 50).round(decimals=1)
    np.testing.assert_equal(knn._select(cosines, 7), knn._select_on_cpu(cosines.numpy(), 7))


def test_rows_that_tie_for_the_last_place_share_one_vote():
    train_x, train_y = [[1, 0], *[[1, 0.1]] * 10], ["near", *["far"] * 10]
    assert knn_probe(train_x, train_y, [[1, 0]], ["near"], k=2).top1 == 1
    assert knn_probe(train_x, train_y, [[1, 0]], ["near"], k=3).top1 == 0


def test_knn_needs_no_faiss(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert knn_probe(*blobs()).top1 > 0.5


@pytest.mark.parametrize("sizes", [(80, 20), (2000, 10), (3, 3, 3)])
def test_the_default_k_lets_a_small_class_win(sizes):
    y = np.repeat(np.arange(len(sizes)), sizes)
    train_x, test_x = 10 + np.eye(3)[y] + 0.05 * np.random.default_rng(0).normal(size=(2, len(y), 3))
    assert knn_probe(train_x, y, test_x, y).balanced_top1 == 1


def test_the_default_k_is_the_usual_one_on_large_data():
    x, y = np.random.default_rng(0).normal(size=(40_000, 2)), np.arange(40_000) % 100
    assert knn_probe(x, y, x[:5], y[:5]).k == 200


@pytest.mark.parametrize(("classes", "width"), [(2, 10), (8, 10), (4, 400)])
def test_linear_equals_scikit_learn_at_the_chosen_penalty(classes, width, device):
    train_x, train_y, test_x, test_y = blobs(classes, width, spread=width**0.5 / 2)
    scales = np.logspace(-4, 25, width)
    found = linear_probe(train_x * scales, train_y, test_x * scales, test_y, device=device)
    theirs = make_pipeline(StandardScaler(), exact_logistic(C=found.c)).fit(train_x, train_y)
    assert found.top1 == pytest.approx(theirs.score(test_x, test_y), abs=0.004)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("c", [1e-3, 10])
@pytest.mark.parametrize("widest", [4096, 16])
def test_the_solver_finds_scikit_learns_probabilities_on_correlated_features(classes, c, widest, monkeypatch):
    monkeypatch.setattr(solver, "_WIDEST_COVARIANCE", widest)
    x, y, _, _ = blobs(classes, width=20, spread=3)
    x = StandardScaler().fit_transform(x.cumsum(1))
    rows, start = torch.from_numpy(x), torch.zeros(classes, 21)
    axes = solver.principal_axes(rows)
    weights, converged = solver.fit_linear(rows, torch.from_numpy(y), "classification", start, axes, c, 1e-6, bool)
    assert converged
    expected = exact_logistic(C=c).fit(x.astype(float), y).predict_proba(x)
    np.testing.assert_allclose(solver.outputs_of(rows, weights).softmax(0).T, expected, atol=0.01)


def test_a_fit_that_does_not_converge_is_reported(monkeypatch):
    assert linear_probe(*blobs()).converged
    monkeypatch.setattr(solver, "MAX_ITERATIONS", 1)
    with pytest.warns(UserWarning, match="did not converge"):
        assert not linear_probe(*blobs()).converged


def test_the_penalty_suits_the_data_and_ignores_the_test_labels():
    train_x, train_y, test_x, test_y = blobs(width=200, spread=6, rows=1200)
    noisy = linear_probe(train_x, train_y, test_x, test_y)
    assert noisy.top1 > linear_probe(train_x, train_y, test_x, test_y, cs=[100]).top1
    assert noisy.c == linear_probe(train_x, train_y, test_x, np.roll(test_y, 1)).c
    # Here the class lies in a small difference between two columns, which only a weak penalty can use.
    common, y = np.random.default_rng(0).normal(size=400), np.arange(400) % 2
    x = np.stack([common, common + 0.02 * y], 1)
    assert linear_probe(x, y, x, y).top1 > 0.95


def test_the_scores_of_unequal_classes_equal_scikit_learns_and_scipys():
    train_x, train_y, test_x, test_y = blobs(3, spread=3)
    kept = (test_y == 0) | (np.arange(300) < 60)
    test_x, test_y = test_x[kept], test_y[kept]
    found = knn_probe(train_x, train_y, test_x, test_y, k=9)
    predicted = by_cosine(KNeighborsClassifier, 9).fit(train_x, train_y).predict(test_x)
    assert found.balanced_top1 == pytest.approx(metrics.balanced_accuracy_score(test_y, predicted))
    assert found.per_class == pytest.approx(dict(enumerate(metrics.recall_score(test_y, predicted, average=None))))
    assert found.majority_share == pytest.approx(100 / 140)
    assert found.interval == pytest.approx(binomtest((predicted == test_y).sum(), 140).proportion_ci(method="wilson"))


@pytest.mark.parametrize("columns", [1, 3])
def test_continuous_targets_are_regressed_as_scikit_learn_does(columns):
    x, y = measurements(columns)
    train_x, train_y, test_x, test_y = arrays = halves(x, (1e6 + 40 * y).squeeze())
    linear, nearest = linear_probe(*arrays), knn_probe(*arrays, k=15)
    ridge = make_pipeline(StandardScaler(), Ridge(1 / linear.c))
    for found, theirs in ((linear, ridge), (nearest, by_cosine(KNeighborsRegressor, 15))):
        predicted = theirs.fit(train_x, train_y).predict(test_x)
        assert found.r2 == pytest.approx(metrics.r2_score(test_y, predicted), abs=1e-3)
        assert found.mae == pytest.approx(metrics.mean_absolute_error(test_y, predicted), rel=1e-3)
    with pytest.raises(AttributeError, match="regression, so it has r2, mae"):
        _ = linear.top1


def test_whole_numbers_can_be_regressed_on_request():
    x, y = measurements(1)
    ages = (40 + 10 * y[:, 0]).astype(int)
    assert linear_probe(*halves(x, ages), task="regression").r2 > 0.5
    with pytest.warns(UserWarning, match='task="regression"'):
        knn_probe(*halves(x, ages))


def test_the_interval_of_r2_holds_the_truth_about_95_times_in_100():
    train_x, train_y = measurements(1, rows=2000, seed=1000)
    found = [linear_probe(train_x, train_y, *measurements(1, 200, seed), cs=[100]).interval for seed in range(150)]
    assert 0.89 < np.mean([low < 2 / 3 < high for low, high in found]) < 0.995


def test_sets_of_labels_are_scored_as_scikit_learn_does():
    x, y = measurements(3)
    train_x, train_y, test_x, test_y = arrays = halves(x, (y > [0, 1, 2]).astype(int))
    linear, nearest = linear_probe(*arrays), knn_probe(*arrays, k=15)
    logistic = make_pipeline(StandardScaler(), OneVsRestClassifier(exact_logistic(C=linear.c))).fit(train_x, train_y)
    votes = by_cosine(KNeighborsRegressor, 15).fit(train_x, train_y)
    for found, chances in ((linear, logistic.predict_proba(test_x)), (nearest, votes.predict(test_x).round(12))):
        expected = metrics.average_precision_score(test_y, chances, average=None)
        assert [found.map, *found.per_class.values()] == pytest.approx([expected.mean(), *expected], abs=2e-3)
        assert found.f1 == pytest.approx(metrics.f1_score(test_y, chances > 0.5, average="micro"), abs=5e-3)
        assert found.interval[0] < found.map < found.interval[1]

    train_sets, test_sets = ([list(np.array(["a", "b", "c"])[row == 1]) for row in y] for y in (train_y, test_y))
    by_name = linear_probe(train_x, train_sets, test_x, pd.Series(test_sets))
    assert (by_name, list(by_name.per_class)) == (linear, ["a", "b", "c"])
    frames = pd.DataFrame(train_y, columns=list("abc")), pd.DataFrame(test_y, columns=list("abc"))[list("cab")]
    assert linear_probe(train_x, frames[0], test_x, frames[1]) == linear
    assert linear_probe(train_x, 2 * train_y - 1, test_x, 2 * test_y - 1) == linear
    unlabelled = np.concatenate([train_x, test_x]), np.concatenate([train_y, np.full_like(test_y, -1)])
    assert linear_probe(*unlabelled, test_x, test_y) == linear


@both_probes
def test_few_shots_use_that_many_rows_of_each_class(probe):
    # Each training row is the only one in its direction, so a probe is sure of just the rows that it saw.
    x, y = np.eye(60), np.arange(60) % 3
    options = {"k": 1} if probe is knn_probe else {}
    found = [probe(x, y, x, y, shots=5, seed=seed, **options) for seed in (0, 1)]
    assert [each.top1 for each in found] == pytest.approx([(15 + 45 / 3) / 60] * 2)
    assert probe(*blobs(), shots=2, seed=0) != probe(*blobs(), shots=2, seed=1)
    assert probe(*blobs(), shots=1000) == probe(*blobs())


@both_probes
@pytest.mark.parametrize(
    "names", [np.array([5, 2000]), np.array(["cat", "dog"]), np.array(["cat", "dog"], dtype=object), np.eye(2)]
)
def test_labels_may_be_anything(probe, names):
    train_x, train_y, test_x, test_y = arrays = blobs(2)
    assert probe(train_x, names[train_y], test_x, names[test_y].tolist()) == probe(*arrays)


@both_probes
@pytest.mark.parametrize(("names", "gap"), [([0, 1, 2], -1), ([0.0, 1.0, 2.0], np.nan), (["a", "b", "c"], np.nan)])
def test_rows_with_no_label_are_left_out(probe, names, gap):
    train_x, train_y, test_x, test_y = blobs(3)
    train, test = ([names[label] for label in y[:30]] + [gap] * 270 for y in (train_y, test_y))
    assert probe(train_x, train, test_x, test) == probe(train_x[:30], train_y[:30], test_x[:30], test_y[:30])


@both_probes
@settings(max_examples=8)
@given(order=st.permutations(range(10)), seed=st.integers(0, 100))
def test_frames_are_matched_by_their_names_and_their_index(probe, order, seed):
    train_x, train_y, test_x, test_y = arrays = blobs(3, rows=60)
    names, index = [f"f{column}" for column in range(10)], [f"row {row}" for row in range(30)]
    train, test = pd.DataFrame(train_x, index, names), pd.DataFrame(test_x, columns=names).iloc[:, order]
    labels = pd.Series(train_y, index).sample(frac=1, random_state=seed)
    assert probe(train, labels, test.rename(columns=str.upper), test_y) == probe(*arrays)


@both_probes
def test_frames_that_could_be_paired_in_two_ways_are_refused(probe):
    train_x, train_y, test_x, test_y = blobs()
    train, test = pd.DataFrame(train_x).add_prefix("f"), pd.DataFrame(test_x).add_prefix("f")
    with pytest.raises(ValueError, match="by index, or .* by position"):
        probe(train[::-1], pd.Series(train_y), test, test_y)
    with pytest.raises(ValueError, match="'f3'"):
        probe(train, train_y, test.rename(columns={"f3": "other"}), test_y)


@both_probes
def test_any_tensor_is_accepted_and_left_alone(probe, device):
    train_x, train_y, test_x, test_y = (torch.from_numpy(x).to(device) for x in blobs())
    train_x, test_x = train_x.bfloat16().requires_grad_(), test_x.double().T.contiguous().T
    plain = [each.numpy(force=True) for each in (train_x.float(), train_y, test_x.float(), test_y)]
    before = copy.deepcopy(plain)
    with torch.autocast(device.type):
        found = probe(train_x, train_y, test_x, test_y)
    assert found == probe(*plain)
    assert all(map(np.array_equal, plain, before))


@both_probes
@pytest.mark.parametrize("value", [0, 0.1])
def test_equal_embeddings_score_chance(probe, value):
    x, y = np.full((400, 3), value), np.repeat(np.arange(10), 40)
    found = probe(x, y, x, y)
    assert (found.top1, found.top5) == pytest.approx((0.1, 0.5))


@both_probes
def test_a_class_that_training_lacks_is_named(probe):
    x, y = np.eye(3).repeat(5, axis=0), np.repeat(["cat", "dog", "ant"], 5)
    with pytest.warns(UserWarning, match="5 test rows count as wrong.*: ant$"):
        found = probe(x[:10], y[:10], x, y)
    assert (found.top1, found.top5) == pytest.approx((2 / 3, 2 / 3))
    assert (found.per_class, found.unseen_classes) == ({"cat": 1, "dog": 1, "ant": 0}, ("ant",))


@both_probes
def test_bad_input_is_named(probe):
    train_x, train_y, test_x, test_y = blobs()
    with pytest.raises(ValueError, match=r"\(300, 10\) and test_x has shape \(300, 9\)"):
        probe(train_x, train_y, test_x[:, 1:], test_y)
    with pytest.raises(ValueError, match="train_y must have one value for each of 300 rows"):
        probe(train_x, train_y[1:], test_x, test_y)
    with pytest.raises(ValueError, match="all text or all numbers"):
        probe(train_x, train_y, test_x, np.array(list("abcdefgh"))[test_y])
    with pytest.raises(ValueError, match="test_y has no labelled row"):
        probe(train_x, train_y, test_x, np.full(300, -1))
    with pytest.raises(ValueError, match="needs classes"):
        probe(train_x, train_x[:, 0], test_x, test_x[:, 0], shots=3)
    with pytest.raises(ValueError, match="'tpu' is not available"):
        probe(train_x, train_y, test_x, test_y, device="tpu")
    test_x[17, 2] = np.nan
    with pytest.raises(ValueError, match="test_x has NaN or infinity in row 17"):
        probe(train_x, train_y, test_x, test_y)


@pytest.mark.parametrize("shape", [(300, 12), (12, 300)])
@pytest.mark.parametrize("center", [False, True])
def test_effective_rank_is_rankme(shape, center):
    x = 1 + np.random.default_rng(0).normal(size=shape) * np.geomspace(1, 1e-3, shape[1])
    values = np.linalg.svd(x - center * x.mean(0), compute_uv=False)
    shares = values / values.sum() + 1e-30
    assert effective_rank(1e20 * x, center=center) == pytest.approx(np.exp(-(shares * np.log(shares)).sum()), rel=1e-4)
    assert effective_rank(np.zeros(shape), center=center) == 1
