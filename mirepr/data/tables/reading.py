"""The one door to a `Table`, from a file or from what a Python caller holds."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mirepr.arrays import as_numpy, reading
from mirepr.data.keys import as_text
from mirepr.data.tables.array_files import ARRAY_SUFFIXES, as_role, open_array_file, table_of_arrays
from mirepr.data.tables.choices import Choices, Columns
from mirepr.data.tables.table import Table as Table
from mirepr.data.tables.text import format_of
from mirepr.messages import tell


def read_table(
    path: str | os.PathLike[str],
    *,
    features: Columns = None,
    id: Columns = None,
    label: Columns = None,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    categories: bool = False,
) -> Table:
    """Read rows of features from a file, and say which columns were used.

    Args:
        path: A .csv, .tsv, .txt, .jsonl or .json file, which may be compressed, or a .parquet, .xlsx, .npy, .npz,
            .safetensors, .pt or .mat file. In a file of several arrays, the next three arguments name arrays.
        features: Columns by name ("width,px_*") or by position from 0 ("2:10,-1"). The default is a column that
            holds lists of numbers, or else every column of numbers but those that number or label the rows.
        id: One column, or another file with a value for each row. The default is a column named "id". With "",
            the table has no ids and no keys, so it pairs with another by position.
        label: The same for class labels, with no default.
        header: Whether the first row names the columns, if that should not be worked out.
        decimal: The decimal mark, "." or ",", if that should not be worked out.
        encoding: That of a text file which is not in UTF-8, UTF-16 or Windows-1252, such as "cp1251".
        sheet: The name or the position of a workbook's sheet. The default is the first that holds a table.
        categories: Whether features may be text, dates or gaps. Text is used where `features` names it, or where
            nothing else is a feature.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "pets.csv").write_text("id,weight,kind\\n007,4.5,cat\\n008,31,dog\\n")
    ...     table = read_table(Path(folder, "pets.csv"), label="kind")
    >>> table.features.tolist(), table.ids.tolist(), table.labels.tolist()
    ([[4.5], [31.0]], ['007', '008'], ['cat', 'dog'])
    """
    path = Path(path).expanduser()
    files = {role: file for role, choice in (("ids", id), ("labels", label)) if (file := _as_file(choice))}
    choices = Choices(features, "" if "ids" in files else id, "" if "labels" in files else label, categories)
    with reading(path):
        if path.suffix.lower() in ARRAY_SUFFIXES:
            with open_array_file(path) as arrays:
                table = table_of_arrays(arrays, choices, path)
        else:
            from mirepr.data.tables.frames import FRAME_SUFFIXES, Dialect, read_sheets
            from mirepr.data.tables.selection import key_columns, table_of

            if format_of(path) not in FRAME_SUFFIXES:
                raise ValueError(f"features come as {', '.join(FRAME_SUFFIXES + ARRAY_SUFFIXES)}")
            dialect = Dialect(header, decimal, encoding, sheet)
            with closing(read_sheets(path, dialect, lambda names: key_columns(names, choices))) as sheets:
                table = table_of(sheets, choices)
    for role, file in files.items():
        values: dict[str, Any] = {role: _read_beside(file, role, table, encoding)}
        table = replace(table, **values, used=f"{table.used}; {role} from {file}")
    return _told(replace(table, source=str(path)), id)


def as_table(source: Any, name: str, **options: Any) -> Table:
    """A table from a path, an array, a tensor, a data frame, a Series or a table. `name` stands for it in messages.

    The options are those of `read_table`. An array is neither copied nor checked.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return read_table(source, **options)
    if hasattr(source, "to_pandas") and not hasattr(source, "ndim"):  # such as Polars' frames and Arrow's tables
        source = source.to_pandas()
    pandas = sys.modules.get("pandas")  # only a caller who has imported it can hold a data frame
    if pandas is not None and isinstance(source, pandas.DataFrame | pandas.Series | pandas.Categorical | pandas.Index):
        choices = Choices(**{key: options[key] for key in Choices.__annotations__ if key in options})
        with reading(name):
            table = replace(_from_pandas(source, choices), source=name)
        return _told(table, choices.id) if source.ndim == 2 else table
    try:
        values = as_numpy(source)
    except ValueError as error:
        raise ValueError(f"the rows of {name} must all have one length") from error
    if values.ndim == 0:
        raise ValueError(f"{name} must be an array, a tensor, a data frame or a path, got {type(source).__name__}")
    if values.dtype.kind == "U" and not isinstance(source, np.ndarray):  # NumPy has spelled out numbers and gaps
        values = np.array(source, dtype=object)
    return Table(values, source=name)


def _from_pandas(source: Any, choices: Choices) -> Table:
    import pandas as pd

    from mirepr.data.tables.selection import table_of
    from mirepr.data.tables.sheet import Sheet

    frame = source if source.ndim == 2 else pd.Series(source).to_frame(getattr(source, "name", None) or "")
    if frame.empty:
        raise ValueError(f"it has no rows or no columns: its shape is {frame.shape}")
    choices = choices if source.ndim == 2 else replace(choices, features=":", id="")
    table = table_of(iter([Sheet.of(frame, range(len(frame)))]), choices, is_frame=True)
    levels = {str(name or ""): frame.index.get_level_values(place) for place, name in enumerate(frame.index.names)}
    named = [values for name, values in levels.items() if name.lower() in ("id", "ids")]
    ids = as_text(named[0]) if named and table.ids is None else table.ids
    return replace(table, ids=ids, keys=levels | table.keys)


def _told(table: Table, id: Columns) -> Table:
    """Ids that were asked for and tell the rows apart are the only key. Asking for none leaves none."""
    tell(f"{table.source}: {len(table):,} rows; {table.used}")
    if id == "":
        return replace(table, ids=None, keys={}, is_chosen=True)
    if id is not None and table.ids is not None and len(set(table.ids.tolist())) == len(table):
        return replace(table, keys={name: x for name, x in table.keys.items() if x is table.ids})
    return table


def _as_file(choice: Columns) -> Path | None:
    """The file that `id` or `label` names, if it names one and not a column."""
    if not isinstance(choice, str | os.PathLike):
        return None
    path = Path(choice).expanduser()
    is_known = format_of(path) in (*ARRAY_SUFFIXES, ".txt", ".csv", ".tsv")
    return path if is_known or (path.suffix and path.is_file()) else None


def _read_beside(path: Path, role: str, table: Table, encoding: str | None) -> np.ndarray:
    with reading(path):
        if path.suffix.lower() not in ARRAY_SUFFIXES:
            from mirepr.data.tables.beside import read_column

            return as_role(read_column(path, table, encoding), role, len(table))
        with open_array_file(path) as arrays:
            if len(arrays.shapes) != 1:
                raise ValueError(f"it should hold one array, and has {', '.join(arrays.shapes) or 'none'}")
            return as_role(arrays[next(iter(arrays.shapes))], role, len(table))
