"""Graded judgements of which items answer which queries, from a dict, a table, or TREC's and BEIR's files."""

import json
import os
import re
from collections.abc import Mapping
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mirepr.arrays import as_numpy, reading
from mirepr.data.keys import as_keys

_COLUMN_NAMES = {
    "query": r"q|qid|(query|topic|question).*",
    "item": r"d|did|pid|(corpus|doc|item|passage|gallery|image|product).*",
    "grade": r"(score|rel|grade|label|rating|judge?ment).*",
}


class Judgements(NamedTuple):
    """A query's name, an item's and a grade for each. A grade above 0 is relevant."""

    queries: list[str]
    items: list[str]
    grades: np.ndarray


def as_judgements(qrels: Any) -> Judgements:
    if isinstance(qrels, Judgements):
        return qrels
    if isinstance(qrels, str | os.PathLike):
        with reading(path := Path(qrels).expanduser()):
            return _from_mapping(_read(path))
    if isinstance(qrels, Mapping):
        return _from_mapping(qrels)
    if hasattr(qrels, "columns"):
        return _from_mapping(_from_frame(qrels))
    raise TypeError(f'qrels must be a file, a data frame or a dict such as {{"q1": {{"d7": 2}}}}, got {type(qrels)}')


def names_as_text(names: Any, role: str, rows: int | None = None) -> list[str]:
    """So that the 7 of an array is the "7" of a file."""
    values = names if isinstance(names, list) else as_numpy(names).tolist()
    is_text = isinstance(values, list) and rows in (None, len(values)) and set(map(type, values)) <= {str}
    return values if is_text else as_keys(names, role, rows).text().tolist()


def rows_named(wanted: list[str], names: list[str], role: str) -> np.ndarray:
    """The row of each of `wanted` among `names`, or -1."""
    row_of = dict(zip(names, range(len(names)), strict=True))
    if len(row_of) < len(names):
        repeated = next(name for row, name in enumerate(names) if row_of[name] != row)
        raise ValueError(f"judgements need {role} to be distinct, and {repeated!r} is repeated")
    return np.fromiter(map(row_of.get, wanted, repeat(-1)), np.int64, len(wanted))


def _from_mapping(qrels: Mapping[Any, Any]) -> Judgements:
    try:
        judged = [each if hasattr(each, "values") else _all_relevant(each) for each in qrels.values()]
        grades = np.array(list(chain.from_iterable(each.values() for each in judged)), float)
    except (TypeError, ValueError):
        raise ValueError('each query in qrels needs a dict of items and grades, as in {"q1": {"d7": 2}}') from None
    if not grades.size or not np.isfinite(grades).all():
        raise ValueError("qrels has a grade that is not a number" if grades.size else "qrels has no judgements")
    queries = chain.from_iterable(map(repeat, names_as_text(list(qrels), "qrels"), map(len, judged)))
    return Judgements(list(queries), names_as_text(list(chain.from_iterable(judged)), "qrels"), grades)


def _all_relevant(items: Any) -> dict[Any, int]:
    return dict.fromkeys([items] if isinstance(items, str | int) else items, 1)


def _read(path: Path) -> Mapping[Any, Any]:
    from mirepr.data.tables.frames import is_frame_file, read_frame, read_lines
    from mirepr.data.tables.text import format_of

    if path.suffix.lower() == ".json" and isinstance(content := json.loads(path.read_bytes()), dict):
        return content
    if not is_frame_file(path) or format_of(path) in (".txt", ".tsv"):
        lines = read_lines(path)
        is_trec = not lines or (re.fullmatch(r"\S+\s+(Q0|[\d.]+)\s.*\s\S+", lines[0]) and lines[0].count("\t") != 2)
        if is_trec or not is_frame_file(path):
            if wrong := next((line for line in lines if len(line.split()) != 4), None):
                raise ValueError(f"TREC's judgements are lines of a query, 0, an item and a grade, got {wrong[:80]!r}")
            return _collected((query, item, grade) for query, _, item, grade in map(str.split, lines))
    return _from_frame(read_frame(path, text=True))


def _from_frame(frame: Any) -> Mapping[Any, Any]:
    """Columns go by name where all are known, and are otherwise a query, an item and any grade, in that order."""
    named = [
        [column for column in frame.columns if re.fullmatch(pattern, str(column).strip().lower())]
        for pattern in _COLUMN_NAMES.values()
    ]
    columns = [each[0] for each in named if len(each) == 1]
    if len(columns) < min(3, len(frame.columns)):
        columns = list(frame.columns)
    if len(columns) not in (2, 3):
        raise ValueError(f"judgements need the columns query-id, corpus-id and score, got {list(frame.columns)}")
    queries, items = (names_as_text(frame[column], f"the column {column!r}") for column in columns[:2])
    return _collected(zip(queries, items, frame[columns[2]] if columns[2:] else repeat(1), strict=False))


def _collected(triples: Any) -> dict[str, dict[str, float]]:
    qrels: dict[str, dict[str, float]] = {}
    for query, item, text in triples:
        try:
            grade = float(text)
        except (TypeError, ValueError):
            grade = np.nan
        if not np.isfinite(grade):
            raise ValueError(f"the grade of {item!r} for the query {query!r} is {text!r}, which is not a number")
        if qrels.setdefault(query, {}).setdefault(item, grade) != grade:
            raise ValueError(f"{item!r} has two different grades for the query {query!r}")
    return qrels
