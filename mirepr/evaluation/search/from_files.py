"""The whole of `mirepr retrieve`: scores or matches for files of embeddings, saved indexes and aligners."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mirepr.arrays import unit_rows
from mirepr.data.tables.joining import with_shared_ids
from mirepr.data.tables.reading import as_table
from mirepr.data.tables.table import Table
from mirepr.evaluation.search.exact import Metric
from mirepr.evaluation.search.index import Index, Kind, rows_like
from mirepr.evaluation.search.listing import Listing, match_rows
from mirepr.evaluation.search.relevant import comparable, own_rows, row_names
from mirepr.evaluation.search.results import RetrievalResult
from mirepr.evaluation.search.retrieving import retrieval
from mirepr.evaluation.search.towers import SIDES, Towers
from mirepr.evaluation.search.trec_runs import RUN_DEPTH, write_run
from mirepr.files import check_output, write_csv

File = str | os.PathLike[str]


def retrieve(
    queries: Any,
    gallery: Any = None,
    *,
    ks: Sequence[int] = (1, 5, 10),
    matching: Sequence[int] = (5,),
    metric: Metric | None = None,
    qrels: Any = None,
    ties: Literal["average", "trec"] = "average",
    hubness: Any = None,
    model: Any = None,
    side: Literal["a", "b"] | None = None,
    index: Kind = "flat",
    top: int | None = None,
    out: File | None = None,
    run: File | None = None,
    save: File | None = None,
    save_index: File | None = None,
    overwrite: bool = False,
    device: str = "cpu",
) -> RetrievalResult | Listing:
    """Score retrieval by judgements, labels, ids or rows, whichever there are. Or, with `top`, list the matches.

    `ks`, `matching`, `qrels`, `ties`, `hubness`, `index` and `device` are those of `retrieval`.

    Args:
        queries: Embeddings, as a file, a data frame, an array, or a table from `read_table`, which chooses columns.
        gallery: The same, or an `Index` or its .index file. With none, the queries search each other.
        metric: "cosine" or "dot". The default is a saved index's own, or else the cosine.
        model: A run of `align`, or its aligner, which embeds the features of both.
        side: The side of `model` that the queries are, "a" or "b", if their columns and widths do not tell.
        top: How many matches to list for each query, in place of scores.
        out: A .csv file for those matches.
        run: A file for each query's best 1,000 items, or `top`, in TREC's format.
        save: A .json file for each query's scores, which `compare_retrieval` reads.
        save_index: An .index file for the gallery, with its ids, its columns and the model that made it.
        overwrite: Whether to replace files that exist. An input is never replaced.

    >>> retrieve([[1, 0], [0, 1]], [[0.1, 1], [1, 0.1]], top=1).matches[0]["match"]
    1
    """
    if (out is not None and top is None) or (save is not None and top is not None):
        raise ValueError("--out is for the matches that --top lists, and --save is for scores, without --top")
    if (side is not None and model is None) or (top is not None and top < 1):
        raise ValueError("--side needs --model, and --top must be at least 1")
    inputs = [getattr(each, "source", each) for each in (queries, gallery, qrels, hubness, model)]
    check_outputs([(out, ".csv"), (run, None), (save, ".json"), (save_index, ".index")], inputs, overwrite)
    saved = as_index(gallery)
    metric = _agreed_metric(metric, saved, model)
    tables = [as_table(queries, "queries")]
    if gallery is not None:
        tables.append(
            saved.as_table(str(gallery) if saved is not gallery else "the index")
            if saved
            else as_table(gallery, "gallery")
        )
    if len(tables) == 2 and qrels is None and (tables[0].labels is None or tables[1].labels is None):
        tables = list(with_shared_ids(*tables))

    towers, sides = None if model is None else Towers(model), [0, 0]
    if towers:
        tables, sides = _through(towers, tables, saved, side)
    if hubness is not None and not (isinstance(hubness, str) and hubness == "queries"):
        hubness = towers.embedded(as_table(hubness, "hubness"), sides[0]) if towers else as_table(hubness, "hubness")
    tables = _beside(saved, tables, model) if saved else comparable(tables, find_key=False)
    if saved and hubness is not None:
        raise ValueError("a saved index has the hubness correction that it was built with: build it again to change it")

    # A saved index holds its rows at length 1.
    as_stored = (
        replace(tables[0], features=unit_rows(tables[0].features)) if saved and metric == "cosine" else tables[0]
    )
    itself = own_rows([as_stored, *tables[1:]])
    searcher = saved
    if searcher is None and any(each is not None for each in (top, run, save_index)):
        typical = tables[0] if isinstance(hubness, str) else hubness
        searcher = Index(tables[-1], kind=index, metric=metric, hubness=typical)
        searcher.notes |= {"side": SIDES[sides[-1]]} if towers else {}

    result: RetrievalResult | Listing
    if searcher and top is not None:
        result = _listed(searcher, tables[0], top, itself, towers if sides[0] != sides[-1] else None)
    else:
        is_same_file = len(tables) == 2 and (saved is not None or tables[0].source == tables[1].source)
        options: dict[str, Any] = {"ks": ks, "matching": matching, "qrels": qrels, "ties": ties, "device": device}
        options |= {"leave_out": itself if is_same_file else None, "hubness": saved.bias if saved else hubness}
        result = retrieval(*tables, metric=metric, index=index, both_directions=qrels is None, **options)

    if searcher and run is not None:
        found = searcher.search(tables[0], top or RUN_DEPTH, leave_out=itself)
        write_run(run, row_names(tables[0]), found, overwrite=overwrite)
    if searcher and save_index is not None:
        searcher.save(save_index, overwrite=overwrite)
    if isinstance(result, Listing) and out is not None:
        write_csv(Path(out).expanduser(), result.matches)
    if isinstance(result, RetrievalResult) and save is not None:
        result.save(save, overwrite=overwrite)
    return result


def check_outputs(outputs: list[tuple[File | None, str | None]], inputs: Sequence[Any], overwrite: bool) -> None:
    """Refuse, before any work, a file to write that exists, is an input, is named twice or lacks its suffix."""
    given = [(Path(path).expanduser(), suffix) for path, suffix in outputs if path is not None]
    if len({path.resolve() for path, _ in given}) < len(given):
        raise ValueError("two outputs have the same name")
    for path, suffix in given:
        check_output(path, overwrite=overwrite, inputs=inputs, suffix=suffix)


def as_index(gallery: Any) -> Index | None:
    if isinstance(gallery, str | os.PathLike) and Path(gallery).suffix.lower() == ".index":
        return Index.load(gallery)
    return gallery if isinstance(gallery, Index) else None


def _agreed_metric(metric: Metric | None, saved: Index | None, model: Any) -> Metric:
    if saved and metric not in (None, saved.metric):
        raise ValueError(f"the index was built for the {saved.metric} metric")
    if model is not None and metric not in (None, "cosine"):
        raise ValueError("a model's embeddings are compared by cosine")
    return saved.metric if saved else metric or "cosine"


def _through(
    towers: Towers, tables: list[Table], saved: Index | None, side: str | None
) -> tuple[list[Table], list[int]]:
    """The tables in the aligner's space, and the side of each. A saved index is there already."""
    if saved is None:
        sides = towers.choose_sides(tables, side, None)
        return [towers.embedded(*each) for each in zip(tables, sides, strict=True)], sides
    if saved.made_by is not None and saved.made_by.space != towers.maker.space:
        raise ValueError(
            f"{tables[1].source} was made by {saved.made_by.description}, and not by {towers.maker.description} as it "
            "is now: if that was trained again, build the index again"
        )
    # An index with no record of its side is from a time when a gallery was always side b.
    sides = towers.choose_sides(tables[:1], side, saved.notes.get("side", "b"))
    return [towers.embedded(tables[0], sides[0]), tables[1]], sides


def _beside(saved: Index, tables: list[Table], model: Any) -> list[Table]:
    """The queries in the index's columns, and its gallery with only the keys that the queries can use."""
    queries, gallery = tables
    if model is None and "side" in saved.notes and saved.made_by and queries.made_by is None:
        raise ValueError(f"{gallery.source} was made through {saved.made_by.description}: give that as --model")
    queries = replace(
        queries, features=rows_like(queries, "queries", saved.columns, saved.made_by), names=saved.columns
    )
    is_by_row = queries.row_names is None and saved.ids.dtype.kind in "iu"
    labels = None if queries.labels is None else gallery.labels
    return comparable(
        [queries, replace(gallery, ids=None if is_by_row else gallery.ids, labels=labels)], find_key=False
    )


def _listed(index: Index, queries: Table, top: int, itself: np.ndarray, towers: Towers | None) -> Listing:
    found = index.search(queries, top, leave_out=itself)
    if towers and index.bias is not None:  # the PMI is that of the plain cosine
        found = found._replace(scores=found.scores + index.bias[found.rows])
    rows = match_rows(row_names(queries).tolist(), found, towers.aligner if towers else None)
    if not rows:
        raise ValueError("the gallery holds nothing but the query itself")
    return Listing(rows, index_recall=None if index.kind == "flat" else index.measure_recall(queries, top))
