"""Embeddings and reference scores for the tests of retrieval."""

import numpy as np
import pytrec_eval


def clustered(rows, ids, seed, width=8):
    codes = np.random.default_rng(seed).integers(ids, size=rows)
    centres = np.random.default_rng(99).normal(size=(ids, width))
    return (centres[codes] + np.random.default_rng(seed).normal(size=(rows, width))).astype(np.float32), codes


def trec_scores(qrels, run, ks):
    """pytrec_eval's scores for each query, under our names."""
    names = {"mrr": "recip_rank", "map": "map", "ndcg": "ndcg"}
    for ours, theirs in (("hit_rate", "success"), ("recall", "recall"), ("precision", "P"), ("ndcg", "ndcg_cut")):
        names |= {f"{ours}@{k}": f"{theirs}_{k}" for k in ks}
    found = pytrec_eval.RelevanceEvaluator(qrels, set(names.values())).evaluate(run)
    return {query: {ours: row[theirs] for ours, theirs in names.items()} for query, row in found.items()}


def assert_each_query_agrees(result, expected):
    assert sorted(result.query_ids) == sorted(expected)
    for name in next(iter(expected.values())):
        values = [expected[query][name] for query in result.query_ids]
        np.testing.assert_allclose(result.per_query[name], values, atol=1e-9, err_msg=name)
        np.testing.assert_allclose(result.as_dict()[name], np.mean(values), atol=1e-9)
