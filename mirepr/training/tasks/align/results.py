"""What a finished run of `align` holds: its model, each pair's PMI, and scores and matches among the test pairs."""

from typing import Any

import numpy as np

from mirepr.data.keys import UNLABELLED
from mirepr.data.tables.paired import PairedData
from mirepr.evaluation import Index, retrieval
from mirepr.models.aligner import Aligner
from mirepr.training.loop.resuming import Claim
from mirepr.training.tasks.align.inputs import Features
from mirepr.training.tasks.align.pairs_file import MATCHES_FILE, PAIRS_FILE, write_columns
from mirepr.training.tasks.align.splits import Splits, first_pairs

_MOST_QUERIES_LISTED, _MATCHES_LISTED = 1000, 5
_PAIRS_AT_ONCE = 2**15


def save_results(aligner: Aligner, data: PairedData, inputs: Features, splits: Splits, claim: Claim) -> dict[str, Any]:
    """Writes the model and the tables, and returns the scores."""
    run = claim.run
    inputs.record_in(aligner, np.concatenate([splits.train, splits.validation]))
    aligner.save(run.aligner_file)
    pmi = pmi_of(aligner, data, np.arange(len(data)))
    write_columns(run, PAIRS_FILE, {**inputs.describe(), "split": splits.names(), "pmi": pmi})
    if MATCHES_FILE in claim.record.files:
        write_columns(run, MATCHES_FILE, _matches(aligner, data, inputs, splits.test))
    sizes = {f"{name}_rows": len(rows) for name, rows in splits._asdict().items()}
    mean_pmi = {"mean_pmi": float(pmi[splits.test].mean())} if len(splits.test) else {}
    return {**retrieval_scores(aligner, data, splits.test), **mean_pmi, **sizes}


def pmi_of(aligner: Aligner, data: PairedData, rows: np.ndarray) -> np.ndarray:
    parts = np.array_split(rows, -(-len(rows) // _PAIRS_AT_ONCE))
    return np.concatenate([aligner.pmi(data.a[part], data.b[part]) for part in parts])


def retrieval_scores(aligner: Aligner, data: PairedData, rows: np.ndarray) -> dict[str, Any]:
    """Among these pairs. A row that is in several of them, as an image with five captions is, counts once."""
    if not len(rows):
        return {}
    rows_a, rows_b = first_pairs(data.rows_a, rows), first_pairs(data.rows_b, rows)
    x, y = aligner.embed_a(data.a[rows_a]), aligner.embed_b(data.b[rows_b])
    scores = retrieval(x, y, data.groups[rows_a], data.groups[rows_b]).as_dict()
    if data.labels is not None:
        labels_a, labels_b = data.labels[rows_a], data.labels[rows_b]
        has_a, has_b = labels_a != UNLABELLED, labels_b != UNLABELLED
        if has_a.any():
            scores["by_label"] = retrieval(x[has_a], y[has_b], labels_a[has_a], labels_b[has_b]).as_dict()
    return scores


def _matches(aligner: Aligner, data: PairedData, inputs: Features, rows: np.ndarray) -> dict[str, np.ndarray]:
    """For some of side a's rows, the best of side b's."""
    if not len(rows):
        return {}
    queries, gallery = np.sort(first_pairs(data.rows_a, rows)), first_pairs(data.rows_b, rows)
    queries = queries[:: -(-len(queries) // _MOST_QUERIES_LISTED)]
    count, names = min(_MATCHES_LISTED, len(gallery)), inputs.names()
    found = Index(aligner.embed_b(data.b[gallery])).search(aligner.embed_a(data.a[queries]), count)
    asked, answers = queries.repeat(count), gallery[found.rows.ravel()]
    return {
        "query": names[0][asked],
        "rank": np.tile(np.arange(1, count + 1), len(queries)),
        "match": names[1][answers],
        "pmi": aligner.pmi_of_cosine(found.scores.ravel()),
        "is_right": data.groups[asked] == data.groups[answers],
    }
