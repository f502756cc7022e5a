"""Mutual information across a table: each column against a target, or each pair of columns."""

import os
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mirepr.data.tables.choices import ID_NAMES, Columns, pick, pick_one
from mirepr.data.tables.frames import is_frame_file, read_frame
from mirepr.data.tables.reading import Table, as_table
from mirepr.estimation import independence, uncertainty
from mirepr.estimation.columns import Column
from mirepr.estimation.counting import entropy
from mirepr.estimation.estimating import Settings, groups_or, joined_tables
from mirepr.estimation.observing import as_columns, as_row_keys, is_missing
from mirepr.estimation.result import NATS_PER_UNIT
from mirepr.estimation.table_pairs import Found, Pair, find_each
from mirepr.messages import silenced

_MOST_MATRIX_COLUMNS = 1000
# Each column's test runs until its corrected p-value could be this small.
_LEAST_CORRECTED_P = 0.01


def mi_scores(x: Any, y: Any, *, p_values: bool = False, ids: Any = None, **settings: Any) -> Any:
    """The mutual information of each column of x with y: a score function for scikit-learn's selectors.

    Nothing needs to be declared discrete. A row with a missing value is left out for that column alone, and a column
    with too few rows left scores NaN, which the selectors rank last.

    Args:
        x: The features, as an array, a sparse matrix or a data frame.
        y: The target: numbers or classes.
        p_values: Whether to return each column's p-value too, as `SelectFdr` and its like need.
        ids: A value for each row. Rows with equal ids are not taken to be independent.
        settings: Any of `method`, `units`, `serial`, `copies`, `seed` and `device`, as `estimate_mi` takes them.

    >>> from sklearn.feature_selection import SelectKBest
    >>> x = np.random.default_rng(0).normal(size=(300, 4))
    >>> SelectKBest(mi_scores, k=1).fit(x, x[:, 2] ** 2 > 1).get_support().tolist()
    [False, False, True, False]
    """
    chosen, matrix = Settings.checked(**settings), sparse.csc_array(x) if sparse.issparse(x) else None
    if isinstance(x, pd.DataFrame):  # a selector needs a score for every column, whatever its name
        with silenced():
            x = as_table(x.set_axis(range(x.shape[1]), axis=1), "x", categories=True, features=":")
    (features, target), keys = joined_tables(x if matrix is None else np.arange(matrix.shape[0]), y, None, ids)
    columns: Iterable[np.ndarray] = as_columns(features.features, "x", most=None)
    count = features.features[0].size
    if matrix is not None:
        columns, count = (matrix[:, [i]].toarray()[:, 0] for i in range(matrix.shape[1])), matrix.shape[1]
    labels = as_columns(target.features, "y")
    pairs = (Pair(f"column {index}", [[column], labels]) for index, column in enumerate(columns))
    scores, chances = np.full((2, count), np.nan)
    for index, found in find_each(pairs, count, keys, chosen):
        scores[index] = _mi(found, chosen)
        if p_values:
            chances[index] = independence.p_value(found.data, found.finding, chosen.seed, _least_p(count))
    return (scores, np.nan_to_num(chances, nan=1.0)) if p_values else scores


def mi_matrix(table: Any, *, features: Columns = None, id: Columns = None, **settings: Any) -> pd.DataFrame:
    """The mutual information between each two columns of a table, laid out as `DataFrame.corr` lays out correlations.

    The diagonal holds a discrete column's entropy, and NaN for a continuous one. Rows with a missing value are left
    out pair by pair, and `result.attrs["rows"]` counts those that were used, in the same layout as a nested dict.

    Args:
        table: A data frame, an array or a file. Columns may be numbers, text, dates or pandas' categories.
        features: The columns to use, by name or position. The default is all but those that name or number the rows.
        id: The column whose equal values mark rows that are not independent. The default is one named like
            "id" or "patient", and "" means none.
        settings: Any of `method`, `units`, `serial`, `copies`, `seed` and `device`, as `estimate_mi` takes them.
            For a file, also `header`, `decimal`, `encoding` and `sheet`, as `read_table` takes them.

    >>> table = pd.DataFrame({"coin": ["heads", "tails"] * 50, "die": np.arange(100) % 6})
    >>> float(mi_matrix(table, units="bits").loc["coin", "die"].round(1))
    1.0
    """
    frame, source = _frame_of(table, settings)
    chosen = Settings.checked(**settings)
    names, columns, keys = _columns_of(frame, source, features, id)
    if len(names) > _MOST_MATRIX_COLUMNS:
        raise ValueError(f"the table has {len(names):,} columns, and the limit is {_MOST_MATRIX_COLUMNS:,}")
    places = list(combinations(range(len(names)), 2))
    pairs = (Pair(f"{names[i]} with {names[j]}", [[columns[i]], [columns[j]]]) for i, j in places)
    matrix, rows = np.full((len(names), len(names)), np.nan), np.zeros((len(names), len(names)), int)
    for index, found in find_each(pairs, len(places), keys, chosen):
        for at in (places[index], places[index][::-1]):
            matrix[at], rows[at] = _mi(found, chosen), len(found.data)
    for index, values in enumerate(columns):
        present = values[~is_missing(values)]
        rows[index, index] = len(present)
        if len(present) and (column := Column(present)).is_discrete:
            matrix[index, index] = entropy(column.counts) / NATS_PER_UNIT[chosen.units]
    result = pd.DataFrame(matrix, names, names)
    result.attrs["rows"] = {
        name: dict(zip(names, row, strict=True)) for name, row in zip(names, rows.tolist(), strict=True)
    }
    return result


def rank_columns(
    table: Any,
    target: str | int,
    *,
    features: Columns = None,
    given: Columns = None,
    id: Columns = None,
    **settings: Any,
) -> pd.DataFrame:
    """Rank a table's columns by their mutual information with one of them, with intervals and p-values.

    The result has a row for each column, the most informative first: `mi`, its 95% interval `low` to `high`,
    `p_value`, `corrected_p` (Holm's, for the number of columns), the `rows` that were used, those left out for a
    `missing` value, and the `method`.

    Args:
        table: A data frame, an array or a file. Columns may be numbers, text, dates or pandas' categories.
        target: The name or the position of the column to explain.
        features: The columns to rank. The default is all the others, but for those that name or number the rows.
        given: Columns to hold fixed, so that each estimate is of what a column adds to them.
        id: The column whose equal values mark rows that are not independent. The default is one named like
            "id" or "patient", and "" means none.
        settings: Any of `method`, `units`, `serial`, `copies`, `seed` and `device`, as `estimate_mi` takes them.
            For a file, also `header`, `decimal`, `encoding` and `sheet`, as `read_table` takes them.

    >>> table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["age", "dose"])
    >>> ranking = rank_columns(table.assign(outcome=table.dose.abs() > 1), "outcome")
    >>> ranking.index[ranking.corrected_p < 0.05].tolist()
    ['dose']
    """
    frame, source = _frame_of(table, settings)
    chosen = Settings.checked(**settings)
    headers = [str(name) for name in frame.columns]
    roles = [[pick_one(target, headers)], *([] if given is None else [pick(given, headers)])]
    if roles[0][0] in roles[-1] and given is not None:
        raise ValueError(f"{headers[roles[0][0]]!r} cannot be both the target and given")
    with silenced():
        others = [_columns_of(frame.iloc[:, places], source, ":", "")[1] for places in roles]
    names, columns, keys = _columns_of(frame, source, features, id, without={i for each in roles for i in each})
    pairs = [Pair(str(name), [[column], *others]) for name, column in zip(names, columns, strict=True)]

    rows = [{"rows": 0, "missing": int(pair.gaps.sum()), "method": "none"} for pair in pairs]
    for index, (method, finding, data, _) in find_each(pairs, len(pairs), keys, chosen):
        result = chosen.result(method, finding, data, finding.pmi, _least_p(len(pairs)))
        low, high = result.interval
        rows[index] |= {"mi": result.mi, "low": low, "high": high, "p_value": result.p_value}
        rows[index] |= {"rows": result.rows, "method": method}
    fields = ["mi", "low", "high", "p_value", "corrected_p", "rows", "missing", "method"]
    ranking = pd.DataFrame(rows, pd.Index(names, name="column"), fields)
    ranking["corrected_p"] = _holm(ranking["p_value"].to_numpy())
    ranking.attrs = {"target": headers[roles[0][0]], "units": chosen.units}
    by_name = ranking.sort_index(key=lambda names: names.map(str))
    return by_name.sort_values(["mi", "p_value"], ascending=[False, True], kind="stable")


def _frame_of(table: Any, settings: dict[str, Any]) -> tuple[pd.DataFrame, str]:
    """And its name, for messages. The settings that say how to read a file are taken out of `settings`."""
    dialect = {name: settings.pop(name, None) for name in ("header", "decimal", "encoding", "sheet")}
    if isinstance(table, pd.DataFrame):
        return table, "the table"
    if isinstance(table, str | os.PathLike) and is_frame_file(Path(table)):
        return read_frame(Path(table).expanduser(), **dialect), str(table)
    read = as_table(table, "the table", categories=True)
    frame = pd.DataFrame(dict(enumerate(as_columns(read.features, read.source, most=None))))
    frame = frame.set_axis(read.names or frame.columns, axis=1)
    return frame if read.ids is None else frame.set_axis(pd.Index(read.ids, name="id")), read.source


def _columns_of(
    frame: pd.DataFrame, source: str, features: Columns, id: Columns, without: Iterable[int] = ()
) -> tuple[list[Any], list[np.ndarray], np.ndarray | None]:
    """The features' labels and values, and the rows' keys. Positions count the columns of the whole frame."""
    headers = [str(name) for name in frame.columns]
    places = list(range(len(headers))) if features is None else pick(features, headers)
    id_places = [i for i, name in enumerate(headers) if name.lower() in ID_NAMES][:1] if id is None else []
    id_places += [] if id in (None, "") else [pick_one(id, headers)]
    places = [*id_places, *(place for place in places if place not in (*without, *id_places))]
    if len(places) == len(id_places):
        raise ValueError(f"{source} has no other column")
    options = {"features": features and ":", "id": headers[id_places[0]] if id_places else id}
    table: Table = as_table(frame.iloc[:, places], source, categories=True, **options)
    columns = as_columns(table.features, source, most=None)
    labels = dict(zip(headers, frame.columns, strict=True))
    names = (
        [labels.get(name, name) for name in table.names]
        if table.names
        else list(frame.columns[places])[len(id_places) :]
    )
    ids = groups_or(table.ids, [table])
    return names, columns, None if ids is None else as_row_keys(ids)


def _mi(found: Found, settings: Settings) -> float:
    return uncertainty.bounded(found.finding, found.data).mi / NATS_PER_UNIT[settings.units]


def _least_p(tests: int) -> float:
    return min(0.001, _LEAST_CORRECTED_P / tests)


def _holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's (1979) correction, which holds whatever the dependence among the tests. NaN stays NaN."""
    order = np.argsort(p_values)
    remaining = np.count_nonzero(~np.isnan(p_values)) - np.arange(len(order))
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(p_values[order] * remaining).clip(max=1)
    return corrected
