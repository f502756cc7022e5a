"""From a user's tables to observations: rows joined and in order, copies dropped, related rows in groups."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mirepr.data.keys import as_keys
from mirepr.estimation.columns import Column
from mirepr.estimation.copies import rows_without_copies
from mirepr.estimation.samples import Observations, Values, Variable, stream
from mirepr.estimation.serial import in_blocks, memory_of

MAX_COLUMNS = 20_000
# Of more rows than this a random part is used, which still gives a standard error near 0.005.
MOST_ROWS = 100_000


class NoEstimate(ValueError):
    """The rows allow no estimate. In a table, this passes over one pair of columns and not the rest."""


class Observed(NamedTuple):
    data: Observations
    copies: int  # the number of rows that were dropped as such


def as_columns(array: np.ndarray, name: str, most: int | None = MAX_COLUMNS) -> list[np.ndarray]:
    """Each column as numbers or as text. NaN or None stands for a missing value."""
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), got {array.shape}")
    array = array.reshape(len(array), -1)
    if most and array.shape[1] > most:
        raise ValueError(f"{name} has {array.shape[1]:,} columns, and the limit is {most:,}: embed it first")
    if array.dtype.kind in "buif":
        # Levels are kept as float64, so values that it cannot tell apart must be one level from the start.
        is_inexact = array.dtype.kind in "ui" and max(int(array.max()), -int(array.min())) > 2**53
        is_unusual = array.dtype.kind == "f" and array.dtype not in (np.float32, np.float64)
        return list(array.T.astype(np.float64) if is_inexact or is_unusual else array.T)
    if array.dtype.kind in "mM":
        return list(np.where(np.isnat(array), np.nan, array.astype(np.int64)).T)
    if array.dtype.kind not in "OUST":
        raise ValueError(f"{name} must hold real numbers or text, got {array.dtype}")
    # NumPy turns numbers into text where it stacks them beside text.
    may_be_numbers = array.dtype.kind != "O" and array.shape[1] > 1
    return [_numbers_or_text(column.astype(object), may_be_numbers) for column in array.T]


def _numbers_or_text(column: np.ndarray, may_be_numbers: bool) -> np.ndarray:
    is_missing = pd.isna(column)
    is_text = pd.api.types.infer_dtype(column, skipna=True) in ("string", "bytes")
    if may_be_numbers or not is_text or len(pd.unique(column)) > len(column) / 2:
        with suppress(ValueError, TypeError):
            return np.where(is_missing, np.nan, column).astype(np.float64)
    if is_text:
        return column
    return np.array([None if gap else str(value) for value, gap in zip(column, is_missing, strict=True)], object)


def is_missing(column: np.ndarray) -> np.ndarray:
    return pd.isna(column) if column.dtype.kind == "O" else ~np.isfinite(column)


def as_row_keys(ids: Any) -> np.ndarray:
    """Each row's place among the distinct ids, with numbers in their own order even where they are text."""
    keys = as_keys(ids, "ids")
    with suppress(ValueError):
        return np.argsort(np.argsort(keys.values.astype(np.float64), kind="stable"))[keys.codes]
    return keys.codes


def observe(
    sides: Sequence[Values], keys: np.ndarray | None, seed: int, *, copies: bool | None, serial: bool | None
) -> Observed:
    """`sides` are x, y and anything given. Rows with keys are put in their order, unless their own is a series."""
    own_order = np.arange(len(sides[0][0]))
    orders = [None] if keys is None else [own_order] if serial else [_by_key(sides, keys), own_order]
    first = None
    for order in orders:
        found = _without_copies(_in_order(sides, keys, order, seed), copies)
        if found.data.groups is not None or serial is False:
            return found
        if memory := memory_of(found.data) or 2 * bool(serial):
            return found._replace(data=in_blocks(found.data, memory))
        first = first or found
    assert first is not None
    return first


def _by_key(sides: Sequence[Values], keys: np.ndarray) -> np.ndarray:
    if keys.max() + 1 == len(keys):
        return np.argsort(keys)
    numbers = [column for side in sides for column in side if column.dtype.kind != "O"]
    content = sum((pd.util.hash_array(column.astype(np.float64)) for column in numbers), np.zeros(len(keys), np.uint64))
    return np.lexsort((content, keys))


def _in_order(sides: Sequence[Values], keys: np.ndarray | None, order: np.ndarray | None, seed: int) -> Observations:
    if (rows := len(sides[0][0])) > MOST_ROWS:
        some = np.sort(stream(seed, "rows").choice(rows, MOST_ROWS, replace=False))
        order = some if order is None else order[some]
    x, y, *given = (Variable([Column(column if order is None else column[order]) for column in side]) for side in sides)
    groups = None if keys is None else pd.factorize(keys[order])[0]
    return Observations(x, y, given[0] if given and given[0].columns else None, groups)


def _without_copies(data: Observations, copies: bool | None) -> Observed:
    kept = None if copies is False else rows_without_copies(data, is_certain=bool(copies))
    rest = data if kept is None else data.select(kept)
    if rest.groups is not None and rest.group_count == len(rest):
        rest = Observations(rest.x, rest.y, rest.given)
    return Observed(rest, len(data) - len(rest))
