"""CSV and TSV files, which pandas parses at once or a block at a time."""

import csv
import io
import mmap
import os
import re
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from mirepr.data.tables.layout import SAMPLED_BYTES, Layout, find_layout, split_rows
from mirepr.data.tables.sheet import Sheet

_MOST_THREADS = 4
_LEAST_SAMPLED_LINES = 8
_MOST_BYTES_AT_ONCE, _LEAST_BYTES_PER_CELL = 2**29, 9
# Before version 3.1, pandas may get the last digit wrong unless it is asked not to.
_EXACT_FLOATS = {} if tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1) else {"float_precision": "round_trip"}

# From the names of the columns, the places of those whose cells must stay as they are written.
TextColumns = Callable[[list[str]], Collection[int]]


class _BadRow(Exception):
    """Its arguments are the row's place in its block, and what is wrong with it."""


def read_delimited(
    blocks: Iterator[bytes],
    text_columns: TextColumns,
    header: bool | None,
    decimal: str | None,
    *,
    delimiter: str | None = None,
    file: Path | None = None,
) -> Iterator[Sheet]:
    """The blocks are runs of whole lines in UTF-8. `file` is where they come from, if pandas could read that itself."""
    start = next(blocks, b"")
    top = _top_of(start)
    layout = find_layout(top, header, decimal, delimiter)
    names = layout.names or [""] * len(layout.span)
    as_text = {column for column in range(len(names)) if layout.decimal is None or layout.is_inexact[column]}
    as_text.update(text_columns(names))

    is_large = file is not None and _is_worth_reading_at_once(file, start, layout)
    whole = _parse_file(file, top, layout, as_text) if is_large else None
    rows_above, blocks = layout.skipped, chain([start[_bytes_above_data(top, layout) :]], blocks)
    try:
        for frame in _parsed_blocks(_whole_rows(blocks, layout), layout, as_text) if whole is None else [whole]:
            frame = frame.iloc[:, layout.span.start : layout.span.stop] if frame.shape[1] > len(names) else frame
            frame.columns = pd.RangeIndex(len(names))
            frame.index = pd.RangeIndex(len(frame)) + rows_above + 1
            rows_above += len(frame)
            yield Sheet(_without_blank_rows(frame), names, layout.is_numeric, layout.decimal)
    except _BadRow as error:
        place, problem = error.args
        raise ValueError(f"row {rows_above + place + 1} {problem}") from None


def _top_of(block: bytes) -> str:
    """Enough whole lines to show the layout, however long they are."""
    lines = io.BytesIO(block)
    return b"".join([*islice(lines, _LEAST_SAMPLED_LINES), *lines.readlines(SAMPLED_BYTES)]).decode()


def _is_worth_reading_at_once(file: Path, start: bytes, layout: Layout) -> bool:
    """pandas is fastest on a whole file. But it holds each cell twice in 8 bytes, which is too much for short cells."""
    sample = start[:SAMPLED_BYTES]
    bytes_per_cell = len(sample) / (1 + sample.count(b"\n") * len(layout.span))
    with file.open("rb") as stored:
        is_utf8 = sample[:100] in stored.read(110)
    return (
        is_utf8
        and len(start) + 3 < file.stat().st_size <= _MOST_BYTES_AT_ONCE
        and bytes_per_cell >= _LEAST_BYTES_PER_CELL
    )


def _parse_file(file: Any, top: str, layout: Layout, as_text: set[int]) -> pd.DataFrame | None:
    """None if anything is irregular. The blocks then find what it is."""
    if layout.quoting(top) == csv.QUOTE_NONE:
        return None
    # Ids mostly come first, and pandas parses whole numbers far faster than it keeps them as text.
    is_counted = (
        layout.span.start == 0
        and 0 in as_text - layout.words
        and not layout.is_inexact[0]
        and not _starts_inexactly(file)
    )
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = _parse_regular(file, layout, as_text - {0} if is_counted else as_text, skiprows=layout.skipped)
    except UnicodeError:
        return None
    if frame is not None and is_counted and frame[0].dtype != np.int64:
        return None
    if frame is None or _may_be_out_of_line(frame, layout.span):
        return None
    texts = [frame[column] for column, dtype in frame.dtypes.items() if dtype.kind == "O"]
    is_regular = all(
        infer_dtype(cells) == "string" and not cells.str.contains("\n", regex=False).any() for cells in texts
    )
    return frame if is_regular else None


def _starts_inexactly(file: Path) -> bool:
    """Whether any line starts with a whole number that has more to it than its value, as 007 and +7 have."""
    with file.open("rb") as stored, mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return re.search(rb'\n[ "]*(\+|-0|0\d)', content) is not None


def _bytes_above_data(top: str, layout: Layout) -> int:
    lines = io.StringIO(top, newline="")
    rows = split_rows(iter(lines.readline, ""), layout.delimiter, layout.quoting(top))
    for _ in range(layout.skipped):
        next(rows)
    return len(top[: lines.tell()].encode())


def _whole_rows(blocks: Iterator[bytes], layout: Layout) -> Iterator[bytes]:
    """A quoted cell may hold line breaks, so a row that is still open moves to the next block."""
    held = b""
    for block, following in pairwise(chain(filter(None, blocks), [b""])):
        block, held = held + block, b""
        if following and _has_unpaired_quote(block):
            lines = io.StringIO(block.decode(), newline="").readlines()
            rows = split_rows(lines, layout.delimiter, layout.quoting("".join(lines)))
            with suppress(csv.Error):  # a quote that is never closed, which the parser will name
                last_start = [0, *(rows.line_num for _ in rows)][-2]
                block, held = "".join(lines[:last_start]).encode(), "".join(lines[last_start:]).encode()
        if block:
            yield block


def _has_unpaired_quote(block: bytes) -> bool:
    return b'"' in block and any(line.count(b'"') % 2 for line in block.split(b"\n"))


def _parsed_blocks(blocks: Iterator[bytes], layout: Layout, as_text: set[int]) -> Iterator[pd.DataFrame]:
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    waiting: deque[Future[pd.DataFrame]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for block in blocks:
            waiting.append(pool.submit(_parse, block, layout, as_text))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        # After an error this may run in the garbage collector, on any thread, where waiting could never end.
        pool.shutdown(wait=False, cancel_futures=True)


def _parse(block: bytes, layout: Layout, as_text: set[int]) -> pd.DataFrame:
    quoting = layout.quoting(block.decode()) if b'"' in block else csv.QUOTE_MINIMAL
    if quoting != csv.QUOTE_NONE and _has_unpaired_quote(block):
        _check_quotes(block, layout)
    options = {"quoting": quoting, "low_memory": False}
    frame = _parse_regular(io.BytesIO(block), layout, as_text, **options)
    if frame is None:
        options |= {"names": range(_check_lengths(block, layout, quoting)), "skipinitialspace": True}
        return _read_csv(io.BytesIO(block), layout, as_text | layout.words, **options)
    if _may_be_out_of_line(frame, layout.span):
        _check_lengths(block, layout, quoting)
    return frame


def _parse_regular(source: Any, layout: Layout, as_text: set[int], **options: Any) -> pd.DataFrame | None:
    """None unless the first row is as long as any, and pandas finds the text for itself, which is far faster."""
    try:
        frame = _read_csv(source, layout, as_text - layout.words, skipinitialspace=layout.is_padded, **options)
    except (pd.errors.ParserError, pd.errors.EmptyDataError):
        return None
    is_whole = frame.shape[1] >= layout.span.stop
    return frame if is_whole and all(infer_dtype(frame[layout.span[c]]) == "string" for c in layout.words) else None


def _read_csv(source: Any, layout: Layout, as_text: set[int], **options: Any) -> pd.DataFrame:
    return pd.read_csv(
        source,
        sep=layout.delimiter,
        decimal=layout.decimal or ".",
        header=None,
        dtype={layout.span[column]: str for column in as_text} or None,
        na_values=[""],
        keep_default_na=False,
        skip_blank_lines=False,
        **_EXACT_FLOATS,
        **options,
    )


def _may_be_out_of_line(frame: pd.DataFrame, span: range) -> bool:
    """pandas pads a short row at its end, wherever the cell is missing."""
    margins = [*range(span.start), *range(span.stop, frame.shape[1])]
    if any(frame[column].notna().any() for column in margins):
        return True
    is_short = frame[span.stop - 1].isna()
    return bool(is_short.any() and frame.loc[is_short].notna().to_numpy().any())


def _check_lengths(block: bytes, layout: Layout, quoting: Any) -> int:
    """Finds the row that does not line up, which pandas does not say. Returns the length of the longest."""
    span, longest = layout.span, layout.span.stop
    for place, row in enumerate(split_rows(io.StringIO(block.decode(), newline=""), layout.delimiter, quoting)):
        margins = row[: span.start] + row[span.stop :]
        if any(map(str.strip, margins if len(row) >= span.stop else row)):
            raise _BadRow(place, f"has {len(row)} cells, and does not line up with the table's {span.stop} columns")
        longest = max(longest, len(row))
    return longest


def _check_quotes(block: bytes, layout: Layout) -> None:
    """A quote that is never closed, or is closed in mid-cell on a later line, has swallowed rows."""
    lines = [*io.StringIO(block.decode(), newline="").readlines(), "\n"]
    rows, place, start = split_rows(lines, layout.delimiter), 0, 0
    try:
        for _ in rows:
            if rows.line_num > start + 1:
                next(csv.reader(lines[start : rows.line_num], rows.dialect, strict=True))
            place, start = place + 1, rows.line_num
    except csv.Error:
        problem = 'has a cell that starts with " and does not end with one within 128 KB: close the quote, or remove it'
        raise _BadRow(place, problem) from None


def _without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    def is_blank(cells: pd.Series) -> np.ndarray:
        return (cells.str.strip().fillna("") == "" if infer_dtype(cells) == "string" else cells.isna()).to_numpy()

    blank = np.flatnonzero(is_blank(frame[frame.shape[1] - 1]))
    for column in frame.columns[:-1]:
        if not len(blank):
            return frame
        blank = blank[is_blank(frame[column].iloc[blank])]
    return frame.drop(index=frame.index[blank]) if len(blank) else frame
