import itertools
import json
import math

import numpy as np
import pytest
import pytrec_eval
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from mirepr.evaluation import Index, retrieval
from mirepr.evaluation.search import counting, ranking, sorting

KS = (1, 3, 10)


@pytest.fixture(params=["counted", "small tiles", "sorted"])
def any_method(request, monkeypatch):
    if request.param == "small tiles":
        monkeypatch.setattr(counting, "TILE_SHAPE", (11, 17))
    if request.param == "sorted":
        monkeypatch.setattr(ranking, "MAX_COUNTED", 0)
        monkeypatch.setattr(sorting, "SCORES_AT_ONCE", 500)


def clustered(rows, ids, seed, width=8):
    codes = np.random.default_rng(seed).integers(ids, size=rows)
    centres = np.random.default_rng(99).normal(size=(ids, width))
    return (centres[codes] + np.random.default_rng(seed).normal(size=(rows, width))).astype(np.float32), codes


def means(result):
    return {name: value for name, value in result.as_dict().items() if name not in ("intervals", "reverse")}


def trec_eval(scores, query_ids, gallery_ids, leave_out=False):
    kept = [[j for j in range(len(gallery_ids)) if not (leave_out and i == j)] for i in range(len(query_ids))]
    relevant = {str(i): {str(j): 1 for j in row if gallery_ids[j] == query_ids[i]} for i, row in enumerate(kept)}
    # trec_eval rounds scores to float32, so it is given their order.
    run = {str(i): {str(j): float(np.sum(scores[i] < scores[i, j])) for j in row} for i, row in enumerate(kept)}
    names = {"mrr": "recip_rank", "map": "map", "ndcg": "ndcg"}
    for ours, theirs in (("hit_rate", "success"), ("recall", "recall"), ("ndcg", "ndcg_cut")):
        names |= {f"{ours}@{k}": f"{theirs}_{k}" for k in KS}
    found = (
        pytrec_eval.RelevanceEvaluator({i: x for i, x in relevant.items() if x}, set(names.values()))
        .evaluate(run)
        .values()
    )
    expected = {ours: np.mean([row[theirs] for row in found]) for ours, theirs in names.items()}
    return expected | {"median_rank": np.median([1 / row["recip_rank"] for row in found]), "queries": len(found)}


def assert_agrees(result, expected):
    assert {name: result.as_dict()[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.usefixtures("any_method")
@pytest.mark.parametrize("metric", ["cosine", "dot"])
@pytest.mark.parametrize("ids", [4, 60])
def test_both_directions_equal_trec_eval(metric, ids):
    (x, x_ids), (y, y_ids) = clustered(50, ids, 1), clustered(120, ids, 2)
    left, right = (z.astype(float) / (np.linalg.norm(z, axis=1)[:, None] if metric == "cosine" else 1) for z in (x, y))
    result = retrieval(x, y, x_ids, y_ids, KS, metric=metric)
    assert_agrees(result, trec_eval(left @ right.T, x_ids, y_ids))
    assert_agrees(result.reverse, trec_eval(right @ left.T, y_ids, x_ids))
    assert result.reverse.skipped == np.isin(y_ids, x_ids, invert=True).sum()
    assert means(retrieval(x, y, x_ids, y_ids, KS, metric=metric, both_directions=False)) == means(result)


@pytest.mark.usefixtures("any_method")
@pytest.mark.parametrize("ids", [2, 40])
def test_one_set_leaves_each_query_out(ids):
    x, codes = clustered(90, ids, 1)
    result = retrieval(x, query_ids=codes, ks=KS, metric="dot")
    assert_agrees(result, trec_eval(x.astype(float) @ x.T, codes, codes, leave_out=True))
    assert result.reverse is None


@pytest.mark.usefixtures("any_method")
def test_ranks_are_exact_where_float32_cannot_tell_scores_apart():
    (x, x_ids), (y, y_ids) = clustered(40, 30, 1, 64), clustered(60, 30, 2, 64)
    x, y = (1 + 2e-4 * z.astype(float) for z in (x, y))
    scores = (x / np.linalg.norm(x, axis=1)[:, None]) @ (y / np.linalg.norm(y, axis=1)[:, None]).T
    assert len(np.unique(scores.astype(np.float32))) < 10
    assert_agrees(retrieval(x, y, x_ids, y_ids, KS), trec_eval(scores, x_ids, y_ids))


def over_every_order(scores, relevant):
    """Each metric's mean over all the rankings that the scores allow."""
    orders = [x for x in itertools.permutations(range(len(scores))) if (np.diff(scores[list(x)]) <= 0).all()]
    rows = []
    for order in orders:
        places = [place + 1 for place, item in enumerate(order) if relevant[item]]
        others = [place + 1 for place, item in enumerate(order) if not relevant[item]]
        draws = list(itertools.combinations(others, min(2, len(others))))
        gain, ideal = (sum(1 / math.log2(p + 1) for p in x if p <= 3) for x in (places, range(1, len(places) + 1)))
        rows.append(
            {
                "hit_rate@3": places[0] <= 3,
                "recall@3": np.mean([place <= 3 for place in places]),
                "ndcg@3": gain / ideal,
                "mrr": 1 / places[0],
                "map": np.mean([(index + 1) / place for index, place in enumerate(places)]),
                "median_rank": places[0],
                "matching@3": np.mean([all(place < x for x in draw) for place in places for draw in draws]),
            }
        )
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


@given(st.lists(st.tuples(st.integers(-1, 1), st.booleans()), min_size=1, max_size=6), st.sampled_from([0, 24]))
def test_a_metric_is_its_mean_over_the_orders_of_tied_items(items, max_counted):
    scores, relevant = map(np.array, zip(*items, strict=True))
    assume(relevant.any())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "MAX_COUNTED", max_counted)
        result = retrieval([[0.3]], scores[:, None], [True], relevant, KS, metric="dot", matching=[3])
    assert_agrees(result, over_every_order(scores, relevant))


@pytest.mark.parametrize("value", [0, 0.1])
@pytest.mark.parametrize("rows", [20, 1500])
def test_equal_embeddings_score_chance(value, rows):
    x = np.full((rows, 512), value, np.float32)
    for result in (retrieval(x, x), retrieval(x, x).reverse):
        assert (result.hit_rate[5], result.matching[5]) == pytest.approx((5 / rows, 1 / 5))
        assert result.median_rank == (rows + 1) / 2


@pytest.mark.usefixtures("any_method")
def test_copies_tie_wherever_they_fall():
    x = np.random.default_rng(0).normal(size=(50, 100)).astype(np.float32)
    result = retrieval(x, np.concatenate([x, 4 * x[::-1]]), np.arange(50), np.arange(100))
    assert result.hit_rate[1] == 0.5


def test_hit_rate_is_not_recall():
    captions = [[1, 0.1 * i] for i in range(6)]
    result = retrieval([[1, 0]], captions, ["a"], list("abaaaa"), ks=(1, 1000))
    assert (result.hit_rate, result.recall) == ({1: 1, 1000: 1}, {1: pytest.approx(0.2), 1000: 1})


def test_only_ranks_matter_and_any_tensor_is_left_alone(device):
    (x, x_ids), (y, y_ids) = clustered(50, 20, 1), clustered(80, 20, 2)
    queries = torch.from_numpy(x).bfloat16().to(device).requires_grad_()
    gallery, before = torch.from_numpy(y).double().T.contiguous().T * 1e-9, y.copy()
    expected = retrieval(queries.detach().float().cpu().numpy(), y, x_ids, y_ids, metric="dot")
    assert retrieval(queries * 2**40, gallery, x_ids.astype(str), y_ids.astype(str), metric="dot") == expected
    assert np.array_equal(y, before)


def test_intervals_cover_the_truth_as_often_as_they_claim():
    random = np.random.default_rng(0)
    gallery, ids = random.normal(size=(30, 4)), random.integers(30, size=20_000)
    queries = gallery[ids] + random.normal(size=(20_000, 4))

    def scored(rows):
        return retrieval(queries[rows], gallery, ids[rows], np.arange(30), both_directions=False)

    truth, samples = scored(slice(None)).as_dict(), [scored(rows) for rows in np.arange(20_000).reshape(200, -1)]
    for name in ("hit_rate@1", "mrr", "matching@5", "median_rank"):
        coverage = np.mean([x.intervals[name][0] <= truth[name] <= x.intervals[name][1] for x in samples])
        assert 0.91 <= coverage <= (1 if name == "median_rank" else 0.985)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 2)), np.ones((4, 2))), "3 queries and 4 gallery items"),
        ((np.ones((3, 2)), np.ones((3, 5))), r"\(3, 2\) and gallery has shape \(3, 5\)"),
        (([[1, 2], [np.nan, 1]], np.ones((2, 2))), "row 1"),
        ((np.ones((2, 2)), np.ones((2, 2)), [1, 2], [3, 4]), "no query has a relevant item"),
        ((np.ones((2, 2)), np.ones((2, 2)), [1, 2]), "both"),
        ((np.ones((2, 2)),), "query_ids"),
        ((np.ones((2, 2)), np.ones((2, 2)), None, None, [0]), "at least 1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        retrieval(*arguments)


@pytest.mark.parametrize("kind", ["flat", "ivf", "hnsw"])
@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_an_index_reports_its_true_recall_and_survives_saving(kind, metric, tmp_path):
    gallery, queries = clustered(3000, 50, 1, 32)[0], clustered(100, 500, 2, 32)[0]
    ids = np.array([f"é{row}" for row in range(3000)])
    index = Index(gallery, ids, kind=kind, metric=metric, effort=2)
    scores = queries @ gallery.T / (np.linalg.norm(gallery, axis=1) if metric == "cosine" else 1)
    found = index.search(queries, 10)
    recall = np.mean([np.isin(*pair) for pair in zip(found.rows, np.argsort(-scores)[:, :10], strict=True)])
    assert index.measure_recall(queries, 10) == pytest.approx(recall)
    assert (recall == 1) == (kind == "flat")
    assert np.array_equal(found.ids, ids[found.rows])

    index.save(tmp_path / "gallery.index")
    loaded = Index.load(tmp_path / "gallery.index")
    assert all(map(np.array_equal, loaded.search(queries, 10), found))
    assert loaded.measure_recall(queries, 10) == pytest.approx(recall)


def test_a_neighbour_that_was_not_found_has_no_id():
    gallery = clustered(400, 10, 1)[0]
    found = Index(gallery, kind="ivf", effort=1).search(gallery[:2], k=1000)
    assert found.rows.shape == (2, 400)
    assert (found.rows < 0).any()
    assert np.array_equal(found.ids.mask, found.rows < 0)


@pytest.mark.parametrize("kind", ["ivf", "hnsw"])
def test_metrics_through_an_index(kind):
    x, codes = clustered(90, 30, 1)
    exact, listed = (retrieval(x, query_ids=codes, index=each) for each in (None, kind))
    assert listed.index_recall == 1
    assert_agrees(listed, {name: value for name, value in means(exact).items() if "matching" not in name})

    unrelated = retrieval(clustered(1000, 5, 1)[0], clustered(1000, 5, 2)[0], index=kind)
    assert unrelated.median_rank == math.inf
    assert json.loads(json.dumps(unrelated.as_dict(), allow_nan=False))["median_rank"] is None


@pytest.mark.parametrize("kind", ["flat", "ivf", "hnsw"])
def test_an_index_works_after_faiss_is_patched_for_torch(kind):
    """pytorch-metric-learning does this when it is imported."""
    import faiss.contrib.torch_utils  # noqa: F401

    gallery = clustered(100, 10, 1)[0]
    assert Index(gallery, kind=kind).search(gallery, k=1).rows.ravel().tolist() == list(range(100))
