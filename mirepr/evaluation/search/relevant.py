"""Working out what is relevant to each query: by judgements, by ids, by the tables' own keys, or by row."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mirepr.arrays import as_features, as_numpy, check_same_width
from mirepr.data.keys import UNLABELLED, shared_keys, shared_labels
from mirepr.data.tables.joining import with_same_columns, with_shared_ids
from mirepr.data.tables.table import Table
from mirepr.evaluation.search.itself import find_itself, inverted
from mirepr.evaluation.search.judgements import as_judgements, names_as_text, rows_named
from mirepr.evaluation.search.ranking.sides import Relevance
from mirepr.messages import tell
from mirepr.provenance import check_same_maker

_ROLES = ("query_ids", "gallery_ids")


class Relevant(NamedTuple):
    tables: list[Table]  # the queries and any gallery, with checked features in one order of columns
    names: list[np.ndarray]  # of each table's rows
    relevances: list[Relevance]  # forward, and backward if it is wanted


class _Rule(NamedTuple):
    names: list[np.ndarray]
    codes: list[np.ndarray] | None  # equal for a query and itself
    relevance: Callable[[int, np.ndarray], Relevance]  # from the side that asks, and each query's own row


def comparable(tables: list[Table], *, find_key: bool) -> list[Table]:
    """The queries and any gallery, with finite features in the same columns, if one model made them."""
    check_same_maker(
        {f"{x.source}, the {role},": x.made_by for role, x in zip(("queries", "gallery"), tables, strict=False)}
    )
    if len(tables) == 2:
        tables = list(with_same_columns(*(with_shared_ids(*tables) if find_key else tables)))
    tables = [replace(each, features=as_features(each.features, each.source, keep_float64=True)) for each in tables]
    check_same_width(**{role: table.features for role, table in zip(("queries", "gallery"), tables, strict=False)})
    return tables


def own_rows(tables: list[Table], codes: list[np.ndarray] | None = None) -> np.ndarray:
    """For each query, the gallery row that is the query itself, or -1."""
    if len(tables) == 1:
        return np.arange(len(tables[0]))
    features, names = [table.features for table in tables], [table.row_names for table in tables]
    if names[0] is None or names[1] is None:
        return find_itself(features[0], features[1], codes)
    keys = shared_keys(queries=(names[0], None), gallery=(names[1], None))
    return find_itself(features[0], features[1], [each.codes for each in keys], are_names=True)


def find_relevant(
    tables: list[Table], query_ids: Any, gallery_ids: Any, qrels: Any, leave_out: Any, *, both: bool
) -> Relevant:
    if len(tables) == 1 and gallery_ids is not None:
        raise ValueError("searching one set against itself takes query_ids, and no gallery_ids")
    ids = [query_ids, gallery_ids][: len(tables)]
    has_no_ids = all(each is None for each in ids)
    has_labels = all(table.labels is not None for table in tables)
    tables = comparable(tables, find_key=has_no_ids and qrels is None and not has_labels)
    if qrels is not None:
        rule = _by_judgements(tables, ids, qrels)
    else:
        rule = _by_own_keys(tables) if has_no_ids else _by_ids(tables, ids)

    nobody = np.full(len(tables[0]), -1)
    if leave_out is None:
        itself = own_rows(tables, rule.codes)
    else:
        itself = nobody if leave_out is False else _checked_rows(leave_out, tables)
    forward = rule.relevance(0, itself)
    is_within = len(tables) == 2 and (itself >= 0).any()
    if is_within and forward.totals.any():
        tell(f"the gallery holds {np.count_nonzero(itself >= 0):,} of the queries, and each leaves itself out")
    elif is_within and (with_itself := rule.relevance(0, nobody)).totals.any():
        if leave_out is not None:
            raise ValueError("the only item relevant to each query is the query itself: give labels, as with --label")
        warnings.warn("the only item relevant to each query is the query itself, so it finds itself", stacklevel=3)
        forward, itself = with_itself, nobody
    if not forward.totals.any():
        reason = "no id occurs " + ("twice" if len(tables) == 1 else "on both sides")
        raise ValueError(f"no query has a relevant item: {reason if qrels is None else 'no grade is above 0'}")
    backward = [rule.relevance(1, inverted(itself, len(tables[1])))] if both and len(tables) == 2 else []
    return Relevant(tables, rule.names, [forward, *backward])


def _checked_rows(leave_out: Any, tables: list[Table]) -> np.ndarray:
    rows, size = as_numpy(leave_out), len(tables[-1])
    is_row = rows.dtype.kind in "iu" and rows.shape == (len(tables[0]),) and -1 <= rows.min() <= rows.max() < size
    if not is_row or np.bincount(rows[rows >= 0].astype(np.int64), minlength=1).max() > 1:
        raise ValueError(f"leave_out must be False, or give each query -1 or its own one of the {size} gallery rows")
    return rows.astype(np.int64)


def _by_codes(names: list[np.ndarray], codes: list[np.ndarray]) -> _Rule:
    return _Rule(names, codes, lambda side, itself: Relevance.by_code(codes[side], codes[side - 1], itself))


def _by_ids(tables: list[Table], ids: list[Any]) -> _Rule:
    if any(each is None for each in ids):
        raise ValueError("relevance by id needs ids for both the queries and the gallery")
    keys = shared_keys(**{role: (each, len(table)) for role, each, table in zip(_ROLES, ids, tables, strict=False)})
    return _by_codes([each.values[each.codes] for each in keys], [each.codes for each in keys])


def _by_own_keys(tables: list[Table]) -> _Rule:
    for role in ("labels", "ids"):
        lacking = [table.source for table in tables if getattr(table, role) is None]
        if not lacking:
            tell(f"an item is relevant where the {role} are equal")
            return _by_labels(tables) if role == "labels" else _by_ids(tables, [table.ids for table in tables])
        if len(lacking) < len(tables):
            raise ValueError(f"{lacking[0]} has no {role}, and the other side has: give both, or use --{role[:-1]}=''")
    if len(tables) == 1:
        raise ValueError("to search one set against itself, say what is relevant with query_ids, --label or --id")
    if len(tables[0]) != len(tables[1]):
        raise ValueError(f"{len(tables[0])} queries and {len(tables[1])} gallery items cannot match by row: give ids")
    if any(table.used for table in tables):  # it was read from a file or a frame, which might have had a key
        tell("row i of the gallery is relevant to query i")
    rows = [np.arange(len(table)) for table in tables]
    return _by_codes(rows, rows)


def _by_labels(tables: list[Table]) -> _Rule:
    labels = shared_labels(**{role: (table.labels, None) for role, table in zip(_ROLES, tables, strict=False)})
    codes = np.concatenate([each.codes for each in labels])
    is_unlabelled = codes == UNLABELLED
    codes[is_unlabelled] = codes.max() + 1 + np.arange(is_unlabelled.sum())  # each is relevant to nothing
    names = [row_names(table) for table in tables]
    rule = _by_codes(names, np.split(codes, [len(tables[0])])[: len(tables)])
    return rule._replace(codes=[each.codes for each in labels])


def _by_judgements(tables: list[Table], ids: list[Any], qrels: Any) -> _Rule:
    judgements = as_judgements(qrels)
    names = [
        names_as_text(row_names(table) if given is None else given, role, len(table))
        for table, given, role in zip(tables, ids, _ROLES, strict=False)
    ]
    rows = [rows_named(*each) for each in zip(judgements[:2], (names[0], names[-1]), _ROLES, strict=True)]
    for wanted, found, given, role in zip(judgements[:2], rows, (names[0], names[-1]), _ROLES, strict=True):
        if (found < 0).all():
            raise ValueError(f"qrels names none of the {role}: it has {wanted[0]!r}, and they have {given[0]!r}")
    if lacking := {judgements.queries[at] for at in np.flatnonzero(rows[0] < 0)}:
        tell(
            f"{len(lacking):,} judged queries, such as {min(lacking)!r}, are not among the queries, and are not scored"
        )
    if lacking := {judgements.items[at] for at in np.flatnonzero((rows[1] < 0) & (judgements.grades > 0))}:
        tell(f"the gallery lacks {len(lacking):,} relevant items, such as {min(lacking)!r}, which count as not found")

    def relevance(side: int, itself: np.ndarray) -> Relevance:
        return Relevance.by_grade(rows[side], rows[1 - side], judgements.grades, itself)

    return _Rule([np.array(each, object) for each in names], None, relevance)


def row_names(table: Table) -> np.ndarray:
    names = table.row_names
    return np.arange(len(table)) if names is None else names
