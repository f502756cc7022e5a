"""From a file of rows and columns, in any format, to sheets or to a data frame."""

import importlib.util
import io
import json
import os
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from mirepr.arrays import reading
from mirepr.data.tables.delimited import BLOCK_CHARACTERS, TextColumns, read_delimited
from mirepr.data.tables.sheet import Sheet
from mirepr.data.tables.text import format_of, open_text
from mirepr.data.tables.text import read_lines as read_lines
from mirepr.messages import tell

DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
FRAME_SUFFIXES = (*DELIMITED_SUFFIXES, *_JSON_SUFFIXES, ".parquet", ".xlsx")
# A workbook's cells, and a JSON document's, become Python objects all at once.
MAX_WHOLE_BYTES = 2**30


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


def read_column(path: Path, rows: int, encoding: str | None) -> Any:
    """The ids or labels in a file of their own. Row numbers beside them, and one heading above, are passed over."""
    if format_of(path) == ".txt":
        lines = [unicodedata.normalize("NFC", line) for line in read_lines(path, encoding)]
        if not all(re.match(rf"{row}[,;\t]", line) for row, line in enumerate(lines)):
            return lines
    frame = read_frame(path, header=False, encoding=encoding, text=True)
    is_headed = len(frame) == rows + 1 and (
        frame.iloc[0].isna().any() or frame.iloc[0, -1] not in set(frame.iloc[1:, -1])
    )
    frame = frame.iloc[int(is_headed) :]
    if frame.shape[1] == 2 and frame.iloc[:, 0].tolist() == list(map(str, range(len(frame)))):
        frame = frame.iloc[:, 1:]
    if frame.shape[1] > 1:
        raise ValueError(f"it has {frame.shape[1]} columns, and must have one, in the order of the features' rows")
    return Sheet(frame.set_axis([0], axis=1), [""], [False]).keys(0)


def read_sheets(
    path: Path, dialect: Dialect, text_columns: TextColumns, content: bytes | None = None
) -> Iterator[Sheet]:
    """The file's rows, a block at a time. There is at least one block, and none is empty."""
    is_empty = True
    for sheet in _read_sheets(path, dialect, text_columns, content):
        if len(sheet):
            is_empty = False
            yield sheet
    if is_empty:
        raise ValueError("it has no rows")


def with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with its index as its first columns. An index with no name keeps none."""
    index = frame.index.to_frame(
        index=False, name=[f"{name or ''}" for name in frame.index.names], allow_duplicates=True
    )
    return pd.concat([index, frame.reset_index(drop=True)], axis=1)


def _read_sheets(path: Path, dialect: Dialect, text_columns: TextColumns, content: bytes | None) -> Iterator[Sheet]:
    kind, source = format_of(path), path if content is None else io.BytesIO(content)
    if kind == ".parquet":
        yield _read_parquet(source)
    elif kind == ".xlsx":
        cells = io.StringIO(_read_workbook(source, dialect.sheet, path).to_csv(header=False, index=False))
        yield from read_delimited(cells, text_columns, dialect.header, dialect.decimal, delimiter=",")
    elif kind in FRAME_SUFFIXES:
        with open_text(path, dialect.encoding, content) as file:
            if kind in _JSON_SUFFIXES:
                yield from _read_json(file, kind)
            else:
                yield from read_delimited(file, text_columns, dialect.header, dialect.decimal)
    else:
        raise ValueError(f"tables come as {', '.join(FRAME_SUFFIXES)}")


def _require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f'.{extra} files need {module}: pip install "mirepr[{extra}]"')


def _read_parquet(source: Any) -> Sheet:
    _require("pyarrow", "parquet")
    from pyarrow import parquet

    if isinstance(source, Path):
        source.stat()  # pyarrow's error for a missing file gives no cause
    frame = parquet.read_table(source).to_pandas(integer_object_nulls=True, split_blocks=True, self_destruct=True)
    has_index = frame.index.names != [None] or not frame.index.equals(pd.RangeIndex(len(frame)))
    return Sheet.of(with_index(frame) if has_index else frame, range(1, len(frame) + 1))


def _read_workbook(source: Any, sheet: str | int | None, path: Path) -> pd.DataFrame:
    _require("openpyxl", "xlsx")
    with zipfile.ZipFile(source) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise ValueError("it is not an Excel workbook")
        _check_whole_size(sum(member.file_size for member in archive.infolist()), "CSV or Parquet")
    with pd.ExcelFile(source, engine="openpyxl") as book:
        names = list(map(str, book.sheet_names))
        by_choice = {str(place): name for place, name in enumerate(names)} | {name.lower(): name for name in names}
        if (name := by_choice.get(str(sheet or 0).lower())) is None:
            raise ValueError(f"it has no sheet {sheet!r} among {', '.join(map(repr, names))}")
        if sheet is None and len(names) > 1:
            tell(f"{path} has the sheets {', '.join(map(repr, names))}: the first is read, and --sheet chooses another")
        return book.parse(name, header=None, dtype=object, na_filter=False)


def _check_whole_size(size: int, formats: str) -> None:
    if size > MAX_WHOLE_BYTES:
        raise ValueError(
            f"it holds over {MAX_WHOLE_BYTES / 2**30:g} GB, the limit for its format: save it as {formats}"
        )


def _read_json(file: IO[str], kind: str) -> Iterator[Sheet]:
    """Python's parser is used because pandas' rounds large integers, or refuses them."""
    if kind == ".json":
        text = file.read(MAX_WHOLE_BYTES + 1)
        _check_whole_size(len(text), "JSON lines")
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            file = io.StringIO(text)
        else:
            yield _from_records(document, None)
            return
    lines_above = 0
    while lines := file.readlines(BLOCK_CHARACTERS):
        records = {}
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
    parts = records.values() if isinstance(records, dict) else records if isinstance(records, list) else [None]
    if {type(part) for part in parts} not in ({dict}, {list}):
        raise ValueError('it must hold a record for each row, as in {"id": "a", "width": 1.5}')
    frame = pd.DataFrame(records, dtype=object)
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
    if is_text and not sheet.is_typed:
        return cells.str.strip()
    keys = sheet.keys(column)
    return np.where(keys == "", np.nan, keys)
