import numpy as np
import pytest
from search_data import clustered

from mirepr.evaluation import Index, hubness_bias, retrieval

A, B, TRAIN_A, TRAIN_B = (clustered(60, 60, 1)[0] + 1 + clustered(60, 1, seed)[0] for seed in (2, 3, 4, 5))


def scores(x, y, metric):
    x, y = (z.astype(float) / (np.linalg.norm(z, axis=1)[:, None] if metric == "cosine" else 1) for z in (x, y))
    return x @ y.T


def csls(queries, gallery, reference, metric):
    """Twice the score, less the item's mean score with its ten nearest typical queries."""
    return 2 * scores(queries, gallery, metric) - np.sort(scores(gallery, reference, metric))[:, -10:].mean(1)


def ranks(matrix):
    return (matrix >= matrix.diagonal()[:, None]).sum(1)


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_retrieval_ranks_as_csls_does(metric):
    plain = ranks(scores(B, A, metric))
    for hubness, forward, backward in (
        ((TRAIN_A, TRAIN_B), ranks(csls(A, B, TRAIN_A, metric)), ranks(csls(B, A, TRAIN_B, metric))),
        ("queries", ranks(csls(A, B, A, metric)), ranks(csls(B, A, B, metric))),
        (TRAIN_A, ranks(csls(A, B, TRAIN_A, metric)), plain),
        (hubness_bias(B, TRAIN_A, metric=metric), ranks(csls(A, B, TRAIN_A, metric)), plain),
    ):
        result = retrieval(A, B, hubness=hubness, metric=metric)
        assert np.array_equal(result.per_query["median_rank"], forward)
        assert np.array_equal(result.reverse.per_query["median_rank"], backward)
        assert not np.array_equal(forward, ranks(scores(A, B, metric)))


def test_a_query_does_not_depend_on_the_others():
    every, one = (retrieval(A[:rows], B, np.arange(rows), np.arange(60), hubness=TRAIN_A) for rows in (60, 1))
    assert one.mrr == every.per_query["mrr"][0]


@pytest.mark.parametrize("kind", ["flat", "ivf", "hnsw"])
@pytest.mark.parametrize(("metric", "scale"), [("cosine", 1), ("dot", 1), ("dot", 1e25)])
def test_an_index_keeps_its_correction(kind, metric, scale, tmp_path):
    a, b, train = (scale * x.astype(float) for x in (A, B, TRAIN_A))
    Index(b, kind=kind, metric=metric, hubness=train).save(tmp_path / "b.index")
    found, expected = Index.load(tmp_path / "b.index").search(a, 3), csls(a, b, train, metric) / 2
    assert np.array_equal(found.rows, np.argsort(-expected)[:, :3])
    np.testing.assert_allclose(found.scores, -np.sort(-expected)[:, :3], atol=1e-4 * scale**2)


def test_an_item_is_not_its_own_neighbour_and_copies_still_tie():
    np.testing.assert_allclose(hubness_bias(A, A), np.sort(scores(A, A, "cosine"))[:, -11:-1].mean(1) / 2, atol=1e-6)
    once, twice = (retrieval(A, np.tile(B, (n, 1)), np.arange(60), np.arange(60 * n), hubness=TRAIN_A) for n in (1, 2))
    assert twice.hit_rate[1] == pytest.approx(once.hit_rate[1] / 2)
