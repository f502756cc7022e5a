import itertools
import json

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from search_data import assert_each_query_agrees, clustered, trec_scores

from mirepr.evaluation import Index, retrieval, score_run, write_run

KS = (1, 3, 50)
QUERIES, ITEMS = [f"q{row}" for row in range(12)], [f"d{row}" for row in range(40)]


def random_qrels(random):
    """Some judged items and queries are absent, some queries are not judged, and some have nothing relevant."""
    qrels = {
        f"q{query}": {
            f"d{item}": int(random.integers(0, 4)) for item in random.integers(45, size=random.integers(1, 20))
        }
        for query in random.integers(14, size=12)
    }
    return qrels | {"q0": {"d0": 2, "d1": 1, "d44": 3}, "q1": {"d2": 0}, "q2": {"d41": 1}}


def as_run(scores, queries=QUERIES, items=ITEMS):
    """trec_eval rounds scores to float32, so it is given their order."""
    return {
        query: {item: float((row < x).sum()) for item, x in zip(items, row, strict=True)}
        for query, row in zip(queries, scores, strict=True)
    }


@pytest.mark.usefixtures("any_method")
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 10**6), st.booleans())
def test_every_query_equals_trec_eval(seed, has_ties):
    random = np.random.default_rng(seed)
    x, y = (random.integers(-1, 2, (rows, 3)) if has_ties else random.normal(size=(rows, 3)) for rows in (12, 40))
    qrels, ties = random_qrels(random), "trec" if has_ties else "average"
    result = retrieval(x, y, QUERIES, ITEMS, KS, qrels=qrels, metric="dot", ties=ties, leave_out=False)
    assert_each_query_agrees(result, trec_scores(qrels, as_run(x @ y.T), KS))
    assert result.query_ids.tolist() == [query for query in QUERIES if query in qrels]

    turned = {item: {query: qrels[query][item] for query in qrels if item in qrels[query]} for item in ITEMS}
    judged = {item: grades for item, grades in turned.items() if grades}
    assert_each_query_agrees(result.reverse, trec_scores(judged, as_run(y @ x.T, ITEMS, QUERIES), KS))


def test_graded_ties_score_the_mean_over_their_orders():
    scores, qrels = np.array([2, 1, 1, 1, 1, 0]), {"q": {"d1": 3, "d2": 1, "d5": 2, "absent": 1}}
    orders = [[0, *middle, 5] for middle in itertools.permutations(range(1, 5))]
    rows = [
        trec_scores(qrels, {"q": {f"d{x}": -float(place) for place, x in enumerate(order)}}, KS)["q"]
        for order in orders
    ]
    result = retrieval([[3]], scores[:, None], ["q"], ITEMS[:6], KS, qrels=qrels, metric="dot")
    assert_each_query_agrees(result, {"q": {name: np.mean([row[name] for row in rows]) for name in rows[0]}})


@pytest.mark.usefixtures("any_method")
def test_one_set_is_judged_without_itself():
    x = clustered(40, 5, 1)[0].astype(float)
    qrels = {f"d{row}": {f"d{(row + step) % 40}": step for step in (1, 2, 3)} for row in range(40)}
    run = {
        query: {item: score for item, score in row.items() if item != query}
        for query, row in as_run(x @ x.T, ITEMS).items()
    }
    for arguments in ((x, None, ITEMS, None), (x, x, ITEMS, ITEMS)):
        assert_each_query_agrees(retrieval(*arguments, KS, qrels=qrels, metric="dot"), trec_scores(qrels, run, KS))


def test_every_format_of_judgements_is_the_same(tmp_path):
    (x, _), (y, _) = clustered(12, 5, 1), clustered(40, 5, 2)
    qrels = random_qrels(np.random.default_rng(0))
    rows = [(query, item, grade) for query in qrels for item, grade in qrels[query].items()]
    frame = pd.DataFrame(rows, columns=["query-id", "corpus-id", "score"])
    frame.to_csv(tmp_path / "test.tsv", sep="\t", index=False)
    frame.to_csv(tmp_path / "bare.tsv.gz", sep="\t", index=False, header=False)
    frame.to_csv(tmp_path / "beir.txt.gz", sep="\t", index=False)
    frame.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "turned.csv", sep=";", index=False)
    frame.to_json(tmp_path / "qrels.jsonl", orient="records", lines=True)
    (tmp_path / "qrels").write_text("\ufeff" + "".join(f"{a}  0\t{b} {c}\r\n\r\n" for a, b, c in rows), "utf-8")
    (tmp_path / "qrels.json").write_text(json.dumps(qrels))
    expected = retrieval(x, y, QUERIES, ITEMS, qrels=qrels)
    for source in (*tmp_path.iterdir(), frame):
        assert retrieval(x, y, QUERIES, ITEMS, qrels=source) == expected, source

    by_row = {int(query[1:]): {item[1:]: grade for item, grade in grades.items()} for query, grades in qrels.items()}
    assert retrieval(x, y, qrels=by_row) == expected
    assert retrieval(x, y, qrels={0: [1, 2]}).ndcg == retrieval(x, y, qrels={0: {1: 1, 2: 1, 3: -1}}).ndcg


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q0 0 d1 1\nq0 0 d1 2", "two different grades"),
        ("q0 0 d1 high", "not a number"),
        ("q0 Q0 d1 1 0.5 mine", "lines of a query, 0, an item and a grade"),
        ("0 0 d1 1", "none of the query_ids: it has '0', and they have 'q0'"),
        ("q0 0 d1 0", "no grade is above 0"),
        ("", "no judgements"),
    ],
)
def test_bad_judgements_are_named(text, message, tmp_path):
    (tmp_path / "qrels.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        retrieval(np.ones((12, 2)), np.eye(40, 2), QUERIES, ITEMS, qrels=tmp_path / "qrels.txt")


def test_a_written_run_scores_the_same_in_trec_eval(tmp_path):
    (x, _), (y, _), qrels = clustered(12, 5, 1), clustered(40, 5, 2), random_qrels(np.random.default_rng(0))
    for depth in (7, 40):
        write_run(tmp_path / "run", QUERIES, Index(y, ITEMS).search(x, depth), overwrite=True)
        expected = trec_scores(qrels, pytrec_eval.parse_run((tmp_path / "run").read_text().splitlines()), KS)
        assert_each_query_agrees(score_run(tmp_path / "run", qrels, KS), expected)
    assert_each_query_agrees(retrieval(x, y, QUERIES, ITEMS, KS, qrels=qrels), expected)

    with pytest.raises(ValueError, match="cannot hold the id 'a b'"):
        write_run(tmp_path / "other", ["a b"], Index(y).search(x[:1]))
    assert not (tmp_path / "other").exists()


def test_a_run_with_ties_goes_by_id_as_in_trec_eval(tmp_path):
    random = np.random.default_rng(0)
    run, qrels = as_run(random.integers(3, size=(12, 40))), random_qrels(random)
    (tmp_path / "run").write_text("".join(f"{a} Q0 {b} 0 {x} other\n" for a in run for b, x in run[a].items()))
    assert_each_query_agrees(score_run(tmp_path / "run", qrels, KS), trec_scores(qrels, run, KS))


@pytest.mark.usefixtures("any_method")
def test_a_gallery_with_none_of_the_relevant_items_scores_nothing():
    result = retrieval(np.ones((1, 2)), np.eye(2), ["q"], ["a", "b"], qrels={"q": {"a": 0, "absent": 1}})
    assert (result.map, result.ndcg, result.median_rank, result.reverse.mrr) == (0, 0, np.inf, 0)
