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
    towers = None if model is None else Towers(model)
    tables = _read(queries, gallery, saved, find_key=qrels is None)
    tables, sides = towers.embed_all(tables, saved, side) if towers else (tables, [0, 0])
    tables = _beside(saved, tables, towers) if saved else comparable(tables, find_key=False)
    hubness, itself = _typical_rows(hubness, saved, towers, sides), _own_rows(tables, saved)

    searcher = saved
    if searcher is None and any(each is not None for each in (top, run, save_index)):
        typical = tables[0] if isinstance(hubness, str) else hubness and hubness[0]
        searcher = Index(tables[-1], kind=index, metric=metric, hubness=typical)
        searcher.notes |= {"is_by_row": tables[-1].ids is None, **({"side": SIDES[sides[-1]]} if towers else {})}

    result: RetrievalResult | Listing
    if searcher and top is not None:
        result = _listed(searcher, tables[0], top, itself, towers if sides[0] != sides[-1] else None)
    else:
        may_be_one_file = len(tables) == 2 and (saved is not None or tables[0].source == tables[1].source)
        options: dict[str, Any] = {"ks": ks, "matching": matching, "qrels": qrels, "ties": ties, "device": device}
        options |= {"leave_out": itself if may_be_one_file else None, "hubness": saved.bias if saved else hubness}
        result = retrieval(tables[0], None if gallery is None else tables[1], metric=metric, index=index, **options)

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


def _read(queries: Any, gallery: Any, saved: Index | None, *, find_key: bool) -> list[Table]:
    first = as_table(queries, "queries")
    if gallery is None:
        return [first]
    if saved is None:
        second = as_table(gallery, "gallery")
    else:
        second = saved.as_table("the index" if gallery is saved else str(gallery))
    has_labels = first.labels is not None and second.labels is not None
    # The key is found before any model runs, since a key of numbers may still be among the features.
    return list(with_shared_ids(first, second)) if find_key and not has_labels else [first, second]


def _beside(saved: Index, tables: list[Table], towers: Towers | None) -> list[Table]:
    """The queries in the index's columns, and its gallery with only the keys that the queries can use."""
    queries, gallery = tables
    if towers is None and "side" in saved.notes and saved.made_by and queries.made_by is None:
        raise ValueError(f"{gallery.source} was made through {saved.made_by.description}: give that as --model")
    features = rows_like(queries, "queries", saved.columns, saved.made_by)
    is_by_row = queries.row_names is None and saved.notes.get("is_by_row", saved.ids.dtype.kind in "iu")
    gallery = replace(gallery, ids=None if is_by_row else gallery.ids)
    gallery = replace(gallery, labels=None if queries.labels is None else gallery.labels)
    return comparable([replace(queries, features=features, names=saved.columns), gallery], find_key=False)


def _typical_rows(hubness: Any, saved: Index | None, towers: Towers | None, sides: list[int]) -> Any:
    """None, "queries", or a tuple of the typical queries and any typical gallery items."""
    if saved and hubness is not None:
        raise ValueError("a saved index has the hubness correction that it was built with: build it again to change it")
    if hubness is None or (isinstance(hubness, str) and hubness == "queries"):
        return hubness
    tables = [as_table(each, "hubness") for each in (hubness if isinstance(hubness, tuple) else [hubness])]
    return tuple(map(towers.embedded, tables, (sides[0], sides[-1])) if towers else tables)


def _own_rows(tables: list[Table], saved: Index | None) -> np.ndarray:
    if saved and saved.metric == "cosine":  # it holds its rows at length 1
        return own_rows([replace(tables[0], features=unit_rows(tables[0].features)), tables[1]])
    return own_rows(tables)


def _listed(index: Index, queries: Table, top: int, itself: np.ndarray, towers: Towers | None) -> Listing:
    found = index.search(queries, top, leave_out=itself)
    if towers and index.bias is not None:  # the PMI is that of the plain cosine
        found = found._replace(scores=found.scores + index.bias[found.rows])
    rows = match_rows(row_names(queries).tolist(), found, towers.aligner if towers else None)
    if not rows:
        raise ValueError("the gallery holds nothing but the query itself")
    return Listing(rows, index_recall=None if index.kind == "flat" else index.measure_recall(queries, top))
