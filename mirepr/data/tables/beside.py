"""Ids or labels that come in a file of their own."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mirepr.data.keys import as_text
from mirepr.data.tables.frames import DELIMITED_SUFFIXES, read_frame
from mirepr.data.tables.sheet import Sheet
from mirepr.data.tables.table import Table
from mirepr.data.tables.text import format_of, read_lines


def read_column(path: Path, table: Table, encoding: str | None) -> Any:
    """A value for each of the table's rows: from one column in their order, or from a key column and one more."""
    frame = _read_cells(path, encoding)
    sheet = Sheet(frame.set_axis(range(frame.shape[1]), axis=1), [""] * frame.shape[1], [False] * frame.shape[1])
    *keys, values = (sheet.keys(column).tolist() for column in range(frame.shape[1]))
    if len(keys) > 1:
        raise ValueError(f"it has {frame.shape[1]} columns, and must have one, or a key and one more")
    if not keys:
        is_headed = len(values) == len(table) + 1 and values[0] not in values[1:] and _is_heading(values[0])
        return values[is_headed:]

    value_of = dict(zip(keys[0], values, strict=True))
    if len(value_of) < len(values):
        raise ValueError("its first column has a key twice")
    if _counts_rows(keys[0], len(table)) and (len(values) == len(table) or not keys[0][0]):  # pandas' own index
        return values[-len(table) :]
    for candidate in (as_text(cells).tolist() for cells in [table.ids, *table.keys.values()] if cells is not None):
        if all(key in value_of for key in candidate):
            return [value_of[key] for key in candidate]
    raise ValueError("its first column is neither row numbers nor a key that names every row of the features")


def _read_cells(path: Path, encoding: str | None) -> pd.DataFrame:
    if format_of(path) in DELIMITED_SUFFIXES:
        lines = read_lines(path, encoding)
        # A line of a .txt file is one value, whatever is in it, unless its row's number comes first.
        mark = r"\d+[,;\t]" if format_of(path) == ".txt" else r".*[,;\t]"
        if not (all(re.match(mark, line) for line in lines[1:]) or any(line.startswith('"') for line in lines)):
            return pd.DataFrame({0: lines}, dtype=str)
    return read_frame(path, header=False, encoding=encoding, text=True)


def _is_heading(cell: str) -> bool:
    """pandas heads a Series that has no name with 0."""
    return cell == "0" or not any(map(str.isdigit, cell))


def _counts_rows(keys: list[str], rows: int) -> bool:
    return len(keys) - rows in (0, 1) and keys[-rows:] == np.arange(rows).astype(str).tolist()
