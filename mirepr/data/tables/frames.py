"""From a file of rows and columns, in any format, to sheets or to a data frame."""

import importlib.util
import io
import json
import os
import zipfile
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from mirepr.arrays import reading
from mirepr.data.tables.delimited import TextColumns, read_delimited
from mirepr.data.tables.sheet import Sheet
from mirepr.data.tables.text import MAX_WHOLE_BYTES, check_size, format_of, open_text, read_blocks
from mirepr.data.tables.text import read_lines as read_lines
from mirepr.messages import tell

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
FRAME_SUFFIXES = (*DELIMITED_SUFFIXES, *_JSON_SUFFIXES, ".parquet", ".xlsx")
_MOST_NOTES = 20  # a sheet with one column and no more rows than this is a cover
_PARQUET_VALUES = 2**21  # read at a time


@dataclass(frozen=True)
class Dialect:
    """What a user may say about how a file is written. None leaves it to the file."""

    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None


def is_frame_file(path: str | os.PathLike[str]) -> bool:
    return format_of(Path(path)) in FRAME_SUFFIXES


def read_frame(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    text: bool | Collection[str] = False,
    content: bytes | None = None,
) -> pd.DataFrame:
    """Every column of a file, as numbers or as text. The index is each row's number in the file, from 1.

    Args:
        text: True keeps every cell as it is written, and a list of names keeps those columns so.
        content: Bytes to read in place of the file, whose name still gives the format.
    """

    def text_columns(names: list[str]) -> list[int]:
        return [place for place, name in enumerate(names) if text is True or name in (text or ())]

    path = Path(path).expanduser()
    with reading(path):
        parts = read_sheets(path, Dialect(header, decimal, encoding, sheet), text_columns, content)
        frames = [_settled(part, text_columns(part.names)) for part in parts]
    return pd.concat(frames) if len(frames) > 1 else frames[0]


def read_sheets(
    path: Path, dialect: Dialect, text_columns: TextColumns, content: bytes | None = None
) -> Generator[Sheet, None, None]:
    """The file's rows, a block at a time. There is at least one block, and none is empty."""
    is_empty = True
    for sheet in _read_sheets(path, dialect, text_columns, content):
        if len(sheet):
            is_empty = False
            yield sheet
    if is_empty:
        raise ValueError("it has no rows")


def _read_sheets(path: Path, dialect: Dialect, text_columns: TextColumns, content: bytes | None) -> Iterator[Sheet]:
    kind, source = format_of(path), path if content is None else io.BytesIO(content)
    if kind == ".parquet":
        yield from _read_parquet(source)
    elif kind == ".xlsx":
        cells = _read_workbook(source, dialect.sheet, path).to_csv(header=False, index=False).encode()
        yield from read_delimited(iter([cells]), text_columns, dialect.header, dialect.decimal, delimiter=",")
    elif kind == ".json":
        yield from _read_json(open_text(path, dialect.encoding, content))
    elif kind in _JSON_SUFFIXES:
        yield from _read_json_lines(read_blocks(path, dialect.encoding, content))
    elif kind in DELIMITED_SUFFIXES:
        blocks = read_blocks(path, dialect.encoding, content)
        is_plain = content is None and dialect.encoding is None and path.suffix.lower() == kind
        yield from read_delimited(
            blocks, text_columns, dialect.header, dialect.decimal, file=path if is_plain else None
        )
    else:
        raise ValueError(f"tables come as {', '.join(FRAME_SUFFIXES)}")


def _require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f'.{extra} files need {module}: pip install "mirepr[{extra}]"')


def _read_parquet(source: Any) -> Iterator[Sheet]:
    _require("pyarrow", "parquet")
    from pyarrow import parquet

    with source.open("rb") if isinstance(source, Path) else source as stored:
        file = parquet.ParquetFile(stored, pre_buffer=False, buffer_size=2**16)
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        values = sum(group.column(column).num_values for group in groups for column in range(group.num_columns))
        batch_size = 1 + _PARQUET_VALUES * file.metadata.num_rows // max(values, 1)
        # pandas stores an index that counts as a range, and any other as columns.
        levels = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        rows_above = 0
        for batch in file.iter_batches(batch_size):
            frame = batch.to_pandas(integer_object_nulls=True, ignore_metadata=True)
            rows = rows_above + np.arange(len(frame))
            rows_above += len(frame)
            for level in reversed(levels):
                if isinstance(level, str):
                    name = "" if level.startswith("__index_level_") else level
                    frame.insert(0, name, frame.pop(level), allow_duplicates=True)
                elif level["name"] is not None or (level["start"], level["step"]) != (0, 1):
                    frame.insert(0, level["name"] or "", level["start"] + level["step"] * rows, allow_duplicates=True)
            yield Sheet.of(frame, rows + 1)


def _read_workbook(source: Any, sheet: str | int | None, path: Path) -> pd.DataFrame:
    _require("openpyxl", "xlsx")
    with zipfile.ZipFile(source) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise ValueError("it is not an Excel workbook")
        check_size(sum(member.file_size for member in archive.infolist()), MAX_WHOLE_BYTES)
    with pd.ExcelFile(source, engine="openpyxl") as book:
        names = list(map(str, book.sheet_names))
        by_choice = {str(place): name for place, name in enumerate(names)} | {name.lower(): name for name in names}
        if sheet is not None and str(sheet).lower() not in by_choice:
            raise ValueError(f"it has no sheet {sheet!r} among {', '.join(map(repr, names))}")
        for name in names if sheet is None else [by_choice[str(sheet).lower()]]:
            cells = pd.read_excel(book, name, header=None, dtype=object, na_filter=False)
            if min(cells.shape) > 1 or len(cells) > _MOST_NOTES:
                break
        if sheet is None and len(names) > 1:
            tell(f"{path} has the sheets {', '.join(map(repr, names))}: {name!r} is read, and --sheet chooses another")
        return cells


def _read_json(file: IO[str]) -> Iterator[Sheet]:
    text = file.read()
    try:
        yield _from_records(json.loads(text), None)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise ValueError(f"line {error.lineno} is not JSON: {error.msg} at character {error.colno}") from None
        yield from _read_json_lines(iter([text.encode()]))


def _read_json_lines(blocks: Iterator[bytes]) -> Iterator[Sheet]:
    """Python's parser is used because pandas' rounds large integers, or refuses them."""
    lines_above = 0
    for block in blocks:
        lines, records = block.splitlines(), {}
        for number, line in enumerate(lines, lines_above + 1):
            try:
                if line.strip():
                    records[number] = json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON: {error.msg} at character {error.colno}") from None
        lines_above += len(lines)
        if records:
            yield _from_records(list(records.values()), list(records))


def _from_records(records: Any, rows: list[int] | None) -> Sheet:
    """A mapping could be of columns or of rows. It is taken only as pandas writes it, with numbered rows."""
    if isinstance(records, dict) and all(isinstance(x, dict) and "".join(x).isdigit() for x in records.values()):
        frame = pd.DataFrame(records, dtype=object).rename_axis("index").reset_index(allow_duplicates=True)
    elif isinstance(records, list) and {type(record) for record in records} in ({dict}, {list}):
        frame = pd.DataFrame(records, dtype=object)
    else:
        raise ValueError('it must list a record for each row, as in {"id": "a", "width": 1.5}')
    if isinstance(frame.columns, pd.RangeIndex):
        frame.columns = [""] * frame.shape[1]
    return Sheet.of(frame, rows or range(1, len(frame) + 1))


def _settled(sheet: Sheet, as_text: Collection[int]) -> pd.DataFrame:
    frame = pd.DataFrame(
        {place: _settled_column(sheet, place, place in as_text) for place in range(len(sheet.names))},
        index=sheet.frame.index,
    )
    return frame.set_axis(sheet.names, axis=1) if any(sheet.names) else frame


def _settled_column(sheet: Sheet, column: int, is_text: bool) -> Any:
    """A column of numbers if nothing is lost by that, and otherwise its cells."""
    cells = sheet.frame[column]
    if sheet.holds_lists(column) or (sheet.is_typed and not is_text and cells.dtype != object):
        return cells
    if sheet.is_numeric[column] and not is_text and not sheet.is_inexact(column):
        try:
            values = sheet.numbers(column, allow_missing=True)
        except ValueError:
            pass
        else:
            return values.astype(np.int64) if np.isfinite(values).all() and not (values % 1).any() else values
    if is_text and not sheet.is_typed and cells.dtype.kind == "O":
        return cells.str.strip()
    keys = sheet.keys(column).to_numpy(object)
    return np.where(keys == "", np.nan, keys)
