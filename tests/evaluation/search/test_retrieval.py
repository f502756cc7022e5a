import itertools
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from search_data import clustered, trec_scores

from mirepr.data import Table
from mirepr.evaluation import retrieval
from mirepr.evaluation.search import threads
from mirepr.evaluation.search.ranking import methods
from mirepr.provenance import Maker

KS = (1, 3, 10)


def means(result):
    return {name: value for name, value in result.as_dict().items() if name not in ("intervals", "reverse")}


def trec_eval(scores, query_ids, gallery_ids, leave_out=False):
    kept = [[j for j in range(len(gallery_ids)) if not (leave_out and i == j)] for i in range(len(query_ids))]
    relevant = {str(i): {str(j): 1 for j in row if gallery_ids[j] == query_ids[i]} for i, row in enumerate(kept)}
    # trec_eval rounds scores to float32, so it is given their order.
    run = {str(i): {str(j): float(np.sum(scores[i] < scores[i, j])) for j in row} for i, row in enumerate(kept)}
    found = list(trec_scores({i: x for i, x in relevant.items() if x}, run, KS).values())
    expected = {name: np.mean([row[name] for row in found]) for name in found[0]}
    return expected | {"median_rank": np.median([1 / row["mrr"] for row in found]), "queries": len(found)}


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
        patch.setattr(methods, "MAX_COUNTED", max_counted)
        result = retrieval([[0.3]], scores[:, None], [True], relevant, KS, metric="dot", matching=[3])
    assert_agrees(result, over_every_order(scores, relevant))


@pytest.mark.filterwarnings("ignore:.*finds itself")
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
    result = retrieval(x, np.concatenate([2 * x, 4 * x[::-1]]), np.arange(50), np.arange(100))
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
        ((np.eye(2), None, [1, 2]), "no id occurs twice"),
        ((np.ones((2, 2)), np.ones((2, 2)), None, None, [0]), "at least 1"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        retrieval(*arguments)


@pytest.mark.parametrize("kind", ["ivf", "hnsw"])
def test_metrics_through_an_index(kind):
    x, codes = clustered(90, 30, 1)
    exact, listed = (retrieval(x, query_ids=codes, index=each) for each in (None, kind))
    assert listed.index_recall == 1
    assert_agrees(listed, {name: value for name, value in means(exact).items() if "matching" not in name})

    unrelated = retrieval(clustered(1000, 5, 1)[0], clustered(1000, 5, 2)[0], index=kind)
    assert unrelated.median_rank == math.inf
    assert json.loads(json.dumps(unrelated.as_dict(), allow_nan=False))["median_rank"] is None


@pytest.mark.usefixtures("any_method")
def test_a_gallery_that_holds_the_queries_leaves_each_out():
    x, codes = clustered(90, 6, 1)
    alone, shuffled = retrieval(x, query_ids=codes), np.random.default_rng(0).permutation(90)
    assert alone.hit_rate[1] < 0.95
    for rows in (slice(None), shuffled):
        result = retrieval(x, x[rows].astype(float), codes, codes[rows])
        assert means(result) == pytest.approx(means(alone)) == means(result.reverse)
    some = retrieval(x[:30], x, codes[:30], codes)
    np.testing.assert_allclose(some.per_query["map"], alone.per_query["map"][:30])
    np.testing.assert_allclose(retrieval(x, x[:30], codes, codes[:30]).reverse.per_query["map"], some.per_query["map"])
    assert retrieval(x, x, codes, codes, leave_out=False).hit_rate[1] == 1


def test_rows_that_are_only_themselves_are_not_passed_off_as_found():
    x = clustered(9, 6, 1)[0]
    with pytest.warns(UserWarning, match="finds itself"):
        retrieval(x, x)


@pytest.mark.parametrize("kind", ["ivf", "hnsw"])
def test_ties_score_chance_through_an_index_too(kind):
    classes, queries = np.arange(10).repeat(100), np.arange(10)
    result = retrieval(np.ones((10, 4)), 2 * np.ones((1000, 4)), queries, classes, index=kind, both_directions=False)
    assert result.hit_rate[10] == pytest.approx(1 - math.comb(900, 10) / math.comb(1000, 10))

    # Each item has a copy of another class, which a list of the best must not always put second.
    x = clustered(200, 200, 1, 16)[0]
    assert retrieval(2 * x, np.tile(x, (2, 1)), np.arange(200), np.arange(400), index=kind).hit_rate[1] == 0.5


@given(st.permutations(range(30)), st.permutations("wxyz"))
def test_frames_go_by_key_and_by_column_name(rows, columns):
    x, y = (
        pd.DataFrame(clustered(30, 30, 1, 4)[0] + clustered(30, 1, seed, 4)[0], columns=list("wxyz")) for seed in (2, 3)
    )
    a, b = (each.assign(image_id=np.arange(30) * 7 + 100) for each in (x, y))
    shuffled = b.iloc[rows][[*columns, "image_id"]].rename(columns=str.upper).reset_index(drop=True)
    assert retrieval(a, shuffled) == retrieval(x.to_numpy(), y.to_numpy())


def test_embeddings_of_two_models_are_refused():
    first, second = (Table(clustered(9, 3, seed)[0], made_by=Maker(str(seed), f"model {seed}")) for seed in (1, 2))
    with pytest.raises(ValueError, match="different models.*model 1.*model 2"):
        retrieval(first, second)


def test_rows_with_no_label_are_relevant_to_nothing():
    result = retrieval(Table(clustered(6, 3, 1)[0], labels=np.array(["a", "", "a", "", "-1", "-1"])))
    assert (result.query_ids.tolist(), result.skipped) == ([0, 2], 4)


def test_threads_and_the_callers_flags_change_nothing(monkeypatch):
    (x, x_ids), (y, y_ids) = clustered(600, 300, 1, 32), clustered(2100, 300, 2, 32)
    expected, before = retrieval(x, y, x_ids, y_ids), (torch.get_num_threads(), np.getbufsize())
    with monkeypatch.context() as patch:
        patch.setattr(threads, "_MULTIPLIES_PER_THREAD", 1)
        patch.setattr(torch, "get_num_threads", lambda: 3)
        assert retrieval(x, y, x_ids, y_ids) == expected
    assert (torch.get_num_threads(), np.getbufsize()) == before
    with torch.autocast("cpu"):
        assert retrieval(x, y, x_ids, y_ids) == expected
    precision, torch.backends.mkldnn.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision, "bf16"
    try:
        assert retrieval(x, y, x_ids, y_ids) == expected
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = precision


def test_every_device_gives_the_same_scores(device):
    (x, x_ids), (y, y_ids) = clustered(50, 20, 1), clustered(80, 20, 2)
    assert_agrees(
        retrieval(x, y, x_ids, y_ids, KS, metric="dot", device=device), trec_eval(x.astype(float) @ y.T, x_ids, y_ids)
    )
    with pytest.raises(ValueError, match="device 'tpu' is not available"):
        retrieval(x, y, x_ids, y_ids, device="tpu")


def test_pairs_that_a_model_makes_equal_are_not_taken_for_one_row():
    codes = np.random.default_rng(0).choice([-1.0, 1.0], (40, 16))
    other, ids = codes * np.where(np.arange(40)[:, None] < 10, -1, 1), np.arange(40).astype(str)
    assert retrieval(Table(codes, ids), Table(other, ids)).hit_rate[1] == 0.75
