import copy
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info

from mirepr import create_encoder, embed
from mirepr.data import load_images
from mirepr.evaluation import knn_probe, linear_probe
from mirepr.evaluation.probes import knn
from mirepr.evaluation.search import exact as search

both_probes = pytest.mark.parametrize("probe", [knn_probe, linear_probe])


def blobs(classes=8, width=10, rows=600, spread=1.5):
    random = np.random.default_rng(0)
    y = np.arange(rows) % classes
    x = (random.normal(size=(classes, width))[y] + spread * random.normal(size=(rows, width))).astype(np.float32)
    return x[: rows // 2], y[: rows // 2], x[rows // 2 :], y[rows // 2 :]


@pytest.mark.parametrize("backend", ["faiss", "torch"])
@pytest.mark.parametrize(("k", "temperature"), [(1, 0.1), (20, 0.5), (200, 0.1), (10_000, 0.05)])
def test_knn_equals_scikit_learn(backend, k, temperature):
    train_x, train_y, test_x, test_y = arrays = blobs()
    theirs = KNeighborsClassifier(min(k, 300), metric="cosine", weights=lambda d: np.exp(-d / temperature))
    found = knn_probe(*arrays, k=k, temperature=temperature, backend=backend)
    assert found.top1 == pytest.approx(theirs.fit(train_x, train_y).score(test_x, test_y))
    if k >= 200:
        best_five = np.argsort(-theirs.predict_proba(test_x))[:, :5]
        assert found.top5 == pytest.approx((best_five == test_y[:, None]).any(1).mean())


def test_knn_gives_one_answer_for_any_chunk_size(monkeypatch):
    expected = knn_probe(*blobs())
    monkeypatch.setattr(knn, "_SCORES_AT_ONCE", 1500)
    monkeypatch.setattr(knn, "_LEAST_QUERIES", 7)
    monkeypatch.setattr(search, "_SCORES_AT_ONCE", 1000)
    assert knn_probe(*blobs()) == knn_probe(*blobs(), backend="torch") == expected


def test_a_search_on_several_threads_gives_the_same_rows_and_leaves_the_thread_counts(monkeypatch):
    import faiss

    gallery, _, queries, _ = blobs(rows=1001)
    expected = np.argsort(-(queries.astype(float) @ gallery.T), axis=1)[:, :3]
    monkeypatch.setattr(search, "_MULTIPLIES_WORTH_THREADS", 0)
    monkeypatch.setattr(faiss, "omp_get_max_threads", lambda: 3)
    monkeypatch.setattr(faiss.cvar, "distance_compute_blas_threshold", 20)
    before = threadpool_info()
    np.testing.assert_array_equal(search.exact_search(gallery, "faiss")(queries, 3)[1], expected)
    assert threadpool_info() == before


def test_macos_never_loads_faiss(monkeypatch):
    expected = knn_probe(*blobs())
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert knn_probe(*blobs()) == expected


@pytest.mark.parametrize("classes", [2, 8])
def test_linear_equals_scikit_learn_at_the_chosen_penalty(classes):
    train_x, train_y, test_x, test_y = blobs(classes)
    scales = np.logspace(-4, 4, 10)
    found = linear_probe(train_x * scales, train_y, test_x * scales, test_y)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(C=found.c)).fit(train_x, train_y)
    assert found.top1 == pytest.approx(theirs.score(test_x, test_y), abs=0.004)


def test_the_penalty_suits_the_data_and_ignores_the_test_labels():
    train_x, train_y, test_x, test_y = blobs(width=200, spread=6, rows=1200)
    noisy = linear_probe(train_x, train_y, test_x, test_y)
    assert noisy.top1 > linear_probe(train_x, train_y, test_x, test_y, cs=[100]).top1
    assert noisy.c == linear_probe(train_x, train_y, test_x, np.roll(test_y, 1)).c
    # Here the class lies in a small difference between two columns, which only a weak penalty can use.
    common, y = np.random.default_rng(0).normal(size=400), np.arange(400) % 2
    x = np.stack([common, common + 0.02 * y], 1)
    assert linear_probe(x, y, x, y).top1 > 0.95


@both_probes
@pytest.mark.parametrize(
    "names", [np.array([5, 2000]), np.array(["cat", "dog"]), np.array(["cat", "dog"], dtype=object)]
)
def test_labels_may_be_anything(probe, names):
    train_x, train_y, test_x, test_y = arrays = blobs(2)
    assert probe(train_x, names[train_y], test_x, list(names[test_y])) == probe(*arrays)


@both_probes
def test_any_tensor_is_accepted_and_left_alone(probe, device):
    train_x, train_y, test_x, test_y = (torch.from_numpy(x).to(device) for x in blobs())
    train_x, test_x = train_x.bfloat16().requires_grad_(), test_x.double().T.contiguous().T
    plain = [
        train_x.detach().float().cpu().numpy(),
        train_y.cpu().numpy(),
        test_x.float().cpu().numpy(),
        test_y.cpu().numpy(),
    ]
    before = copy.deepcopy(plain)
    assert probe(train_x, train_y, test_x, test_y) == probe(*plain)
    assert all(map(np.array_equal, plain, before))


@both_probes
@pytest.mark.parametrize("value", [0, 1])
def test_equal_embeddings_score_chance(probe, value):
    x, y = np.full((400, 3), value), np.repeat(np.arange(10), 40)
    found = probe(x, y, x, y)
    assert (found.top1, found.top5) == pytest.approx((0.1, 0.5))


@both_probes
def test_a_class_that_training_lacks_counts_as_wrong(probe):
    x = np.eye(3).repeat(5, axis=0)
    y = x.argmax(1)
    found = probe(x[:10], y[:10], x, y)
    assert (found.top1, found.top5) == pytest.approx((2 / 3, 2 / 3))


@both_probes
def test_bad_input_is_named(probe):
    train_x, train_y, test_x, test_y = blobs()
    with pytest.raises(ValueError, match=r"\(300, 10\) and test_x has shape \(300, 9\)"):
        probe(train_x, train_y, test_x[:, 1:], test_y)
    with pytest.raises(ValueError, match="train_y must have one value for each of 300 rows"):
        probe(train_x, train_y[1:], test_x, test_y)
    with pytest.raises(ValueError, match="all text or all numbers"):
        probe(train_x, train_y, test_x, np.array(list("abcdefgh"))[test_y])
    test_x[17, 2] = np.nan
    with pytest.raises(ValueError, match="test_x has NaN or infinity in row 17"):
        probe(train_x, train_y, test_x, test_y)


@pytest.mark.parametrize("normalize", [False, True])
def test_embedding_leaves_the_encoder_as_it_was(normalize, device):
    encoder = create_encoder("convnet", image_size=16, normalize=normalize).to(device)
    encoder.backbone[0].eval()
    state, modes = copy.deepcopy(encoder.state_dict()), [module.training for module in encoder.modules()]
    images = torch.randint(256, (7, 3, 16, 16), dtype=torch.uint8)
    features = embed(encoder, images, batch_size=3)
    torch.testing.assert_close(encoder.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in encoder.modules()] == modes
    np.testing.assert_allclose(features, encoder.eval()(images.to(device)).numpy(force=True), atol=1e-4)


@pytest.mark.parametrize(("taken", "given"), [(1, 3), (3, 1)])
def test_embedding_fits_images_to_the_encoder(taken, given):
    encoder = create_encoder("convnet", image_size=16, in_channels=taken).eval()
    expected = encoder(torch.full((1, taken, 16, 16), 200, dtype=torch.uint8)).detach()
    np.testing.assert_allclose(embed(encoder, np.full((1, given, 40, 50), 200, np.uint8)), expected, atol=1e-4)


def test_any_module_can_embed():
    split = load_images(np.random.default_rng(0).random((4, 3, 5, 5))).train
    np.testing.assert_allclose(embed(torch.nn.Identity(), split), split.images.flatten(1) / 255)
