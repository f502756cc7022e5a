"""A text model on the Cranfield collection, with every query's scores checked against pytrec_eval.

python recipes/cranfield.py FOLDER

FOLDER has corpus.jsonl, queries.jsonl and qrels.txt.
"""

import sys
from pathlib import Path

import pandas as pd
import pytrec_eval
from results import print_markdown

from mirepr import load_model
from mirepr.evaluation import compare_retrieval, score_benchmark

MODEL, KS = "sentence-transformers/all-MiniLM-L6-v2", (1, 5, 10, 100)
BY_CUTOFF = {"hit_rate": "success", "recall": "recall", "precision": "P", "ndcg": "ndcg_cut"}
TREC_NAMES = {"mrr": "recip_rank", "map": "map", "ndcg": "ndcg"}
TREC_NAMES |= {f"{ours}@{k}": f"{theirs}_{k}" for ours, theirs in BY_CUTOFF.items() for k in KS}


def by_trec_eval(model, folder):
    corpus, queries = (pd.read_json(folder / f"{name}.jsonl", lines=True, dtype=str) for name in ("corpus", "queries"))
    documents = model.embed_texts((corpus["title"] + " " + corpus["text"]).str.strip(), "document").astype(float)
    documents /= (documents**2).sum(1, keepdims=True) ** 0.5
    scores = pd.DataFrame(model.embed_texts(queries["text"], "query") @ documents.T, queries["_id"], corpus["_id"])
    # trec_eval rounds scores to float32, so it is given their order.
    run = scores.round(13).rank(axis=1).to_dict("index")
    qrels = pytrec_eval.parse_qrel((folder / "qrels.txt").read_text().splitlines())
    return pytrec_eval.RelevanceEvaluator(qrels, set(TREC_NAMES.values())).evaluate(run)


def largest_gap(result, expected):
    pairs = ((name, zip(result.query_ids, result.per_query[name], strict=True)) for name in TREC_NAMES)
    return max(abs(value - expected[query][TREC_NAMES[name]]) for name, values in pairs for query, value in values)


def main(folder):
    results, rows = [], []
    for max_tokens in (256, 128):
        model = load_model(MODEL, max_tokens=max_tokens)
        result, as_trec = (score_benchmark(model, folder, ks=KS, ties=ties) for ties in ("average", "trec"))
        gaps = [largest_gap(each, by_trec_eval(model, folder)) for each in (result, as_trec)]
        results.append(result)
        rows.append([str(max_tokens), f"{result.ndcg_at[10]:.3f}", f"{result.map:.3f}", *(f"{x:.0e}" for x in gaps)])
    print_markdown(["tokens", "nDCG@10", "mAP", "largest gap from pytrec_eval", "with `--ties trec`"], rows)
    print(compare_retrieval(*results)["ndcg@10"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
