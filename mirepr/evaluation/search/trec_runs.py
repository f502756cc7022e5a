"""Runs in TREC's format: each query's ranked list of items, as other search systems and trec_eval exchange them."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mirepr.arrays import reading
from mirepr.evaluation.search.index import Matches
from mirepr.evaluation.search.judgements import as_judgements, names_as_text, rows_named
from mirepr.evaluation.search.ranking.metrics import RankMetrics
from mirepr.evaluation.search.ranking.sides import Relevance
from mirepr.evaluation.search.ranking.standings import listed_standings
from mirepr.evaluation.search.results import RetrievalResult
from mirepr.evaluation.search.retrieving import summarised, whole_numbers
from mirepr.files import atomic_write

RUN_DEPTH = 1000  # the number of items that TREC takes for each query


def write_run(path: str | os.PathLike[str], query_ids: Any, matches: Matches, *, overwrite: bool = False) -> None:
    """Write what `Index.search` found as a run in TREC's format.

    Args:
        path: The file to write.
        query_ids: One for each row of `matches`. No id may hold a space, since spaces divide the columns.
        matches: What `Index.search` returned.
        overwrite: Whether to replace a file that exists.

    >>> import tempfile
    >>> from mirepr.evaluation import Index
    >>> matches = Index([[1, 0], [0, 1]], ["d1", "d2"]).search([[1, 0.5]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_run(f"{folder}/mine.run", ["q1"], matches)
    ...     score_run(f"{folder}/mine.run", {"q1": {"d2": 1}}).mrr
    0.5
    """
    queries = names_as_text(query_ids, "query_ids", len(matches.rows))
    with atomic_write(Path(path).expanduser(), replace=overwrite) as file:
        for query, items, scores in zip(queries, matches.ids, matches.scores, strict=True):
            found = [str(item) for item in items.tolist() if item is not None]
            if spaced := [name for name in (query, *found) if len(name.split()) != 1]:
                raise ValueError(f"TREC's format cannot hold the id {spaced[0]!r}, since spaces divide its columns")
            ranked = enumerate(zip(found, scores.tolist(), strict=False), 1)
            file.write("".join(f"{query} Q0 {item} {rank} {x:.9g} mirepr\n" for rank, (item, x) in ranked).encode())


def score_run(run: str | os.PathLike[str], qrels: Any, ks: Sequence[int] = (1, 5, 10)) -> RetrievalResult:
    """Score any system's run in TREC's format, as trec_eval does: tied items go by id, from last to first.

    Args:
        run: A file with a line for each item that a query found: query, Q0, item, rank, score and the system's name.
        qrels: Judgements, as `retrieval` takes them.
        ks: The cut-offs for hit rate, recall, precision and nDCG.

    `write_run` has an example.
    """
    lists, judgements = _read_run(Path(run).expanduser()), as_judgements(qrels)
    queries, items = list(lists), sorted(set(chain.from_iterable(lists.values())))
    judged = rows_named(judgements.queries, queries, "queries"), rows_named(judgements.items, items, "items")
    relevance = Relevance.by_grade(*judged, judgements.grades, np.full(len(queries), -1))
    if not len(relevance.scored):
        raise ValueError(f"qrels names none of the queries: it has {judgements.queries[0]!r}, and {run} {queries[0]!r}")

    row_of, rankings = {item: row for row, item in enumerate(items)}, []
    for query in relevance.scored:
        ranked = sorted(((score, row_of[item]) for item, score in lists[queries[query]].items()), reverse=True)
        rankings.append(np.array([row for _, row in ranked]))
    standings = listed_standings(relevance, relevance.scored, rankings, (-np.arange(len(x)) for x in rankings))
    sizes = np.array([len(each) for each in lists.values()])
    metrics = RankMetrics(relevance, sizes, whole_numbers(ks, "ks", 1), matching=[])
    return summarised([standings], metrics, np.array(queries, object))


def _read_run(path: Path) -> dict[str, dict[str, float]]:
    from mirepr.data.tables.frames import read_lines

    lists: dict[str, dict[str, float]] = {}
    with reading(path):
        for line in read_lines(path):
            try:
                query, _, item, _, text, _ = line.split()
                score = float(text)
            except ValueError:
                score = np.nan
            if np.isnan(score):
                raise ValueError(
                    f"a run's lines are a query, Q0, an item, a rank, a score and a name, got {line[:80]!r}"
                )
            if item in lists.setdefault(query, {}):
                raise ValueError(f"it lists {item!r} twice for the query {query!r}")
            lists[query][item] = score
        if not lists:
            raise ValueError("it is empty")
    return lists
