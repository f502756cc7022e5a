"""CSV and TSV files, which pandas parses a block at a time, on several threads."""

import csv
import io
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import IO

import pandas as pd

from mirepr.data.tables.layout import Layout, find_layout, quoting_of, split_rows
from mirepr.data.tables.sheet import Sheet

BLOCK_CHARACTERS = 2**23
_MOST_THREADS = 8

# From the names of the columns, the places of those whose cells must stay as they are written.
TextColumns = Callable[[list[str]], Collection[int]]


class _BadRow(Exception):
    """Its arguments are the row's place in its block, and what is wrong with it."""


def read_delimited(
    file: IO[str], text_columns: TextColumns, header: bool | None, decimal: str | None, delimiter: str | None = None
) -> Iterator[Sheet]:
    start = _whole_lines(file)
    layout = find_layout(start, header, decimal, delimiter)
    names = layout.names or [""] * len(layout.span)
    as_text = {
        column
        for column in range(len(names))
        if layout.decimal is None or layout.is_inexact[column] or not layout.is_numeric[column]
    }
    as_text.update(text_columns(names))

    rows_above = layout.skipped
    try:
        for frame in _parsed_blocks(_blocks(_without_top(start, layout), file, layout), layout, as_text):
            frame.index = pd.RangeIndex(len(frame)) + rows_above + 1
            rows_above += len(frame)
            if len(frame := _without_blank_rows(frame)):
                yield Sheet(frame, names, layout.is_numeric, layout.decimal)
    except _BadRow as error:
        place, problem = error.args
        raise ValueError(f"row {rows_above + place + 1} {problem}") from None


def _whole_lines(file: IO[str]) -> str:
    text = file.read(BLOCK_CHARACTERS) + file.readline()
    return text if "\n" in text else text.replace("\r", "\n")


def _without_top(text: str, layout: Layout) -> str:
    top = text[: 2**21]
    lines = io.StringIO(top, newline="")
    rows = split_rows(iter(lines.readline, ""), layout.delimiter, quoting_of(top[: top.rfind("\n")], layout.delimiter))
    for _ in range(layout.skipped):
        next(rows)
    return text[lines.tell() :]


def _blocks(text: str, file: IO[str], layout: Layout) -> Iterator[str]:
    """Runs of whole rows. A quoted cell may hold line breaks, and is never cut."""
    text = text or _whole_lines(file)
    while text:
        while _ends_inside_quotes(text, layout) and len(text) < 4 * BLOCK_CHARACTERS and (more := _next_quote(file)):
            text += more
        yield text
        text = _whole_lines(file)


def _next_quote(file: IO[str]) -> str:
    lines = []
    for line in iter(file.readline, ""):
        lines.append(line)
        if line.count('"') % 2 or len(lines) > 10_000:
            break
    return "".join(lines)


def _ends_inside_quotes(text: str, layout: Layout) -> bool:
    return '"' in text and text.count('"') % 2 == 1 and quoting_of(text, layout.delimiter) != csv.QUOTE_NONE


def _parsed_blocks(blocks: Iterator[str], layout: Layout, as_text: set[int]) -> Iterator[pd.DataFrame]:
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    waiting: deque[Future[pd.DataFrame]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for block in blocks:
            waiting.append(pool.submit(_parse, block, layout, as_text))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _parse(text: str, layout: Layout, as_text: set[int]) -> pd.DataFrame:
    span, quoting = layout.span, quoting_of(text, layout.delimiter)
    has_odd_quotes = '"' in text and any(line.count('"') % 2 for line in text.split("\n"))
    if has_odd_quotes and quoting != csv.QUOTE_NONE:
        _check_quotes(text, layout)

    def parsed(length: int) -> pd.DataFrame:
        # Under a header of its own, pandas refuses a longer row. With only `names`, it would make an index of it.
        top = layout.delimiter.join(map(str, range(length))) + "\n"
        frame = pd.read_csv(
            io.BytesIO((top + text).encode()),
            sep=layout.delimiter,
            decimal=layout.decimal or ".",
            quoting=quoting,
            dtype={span.start + column: str for column in as_text} or None,
            na_values=[""],
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
        if not isinstance(frame.index, pd.RangeIndex) or len(frame.columns) != length:
            raise pd.errors.ParserError
        return frame

    first_row = next(split_rows(io.StringIO(text[: 2**21], newline=""), layout.delimiter, quoting), [])
    try:
        frame = parsed(max(span.stop, len(first_row)))
    except pd.errors.ParserError:
        frame = parsed(_check_lengths(text, layout, quoting))
    margins = frame.iloc[:, [*range(span.start), *range(span.stop, frame.shape[1])]]
    # pandas pads a short row at its end, wherever the cell is missing.
    may_be_short = frame.loc[frame.iloc[:, span.stop - 1].isna()]
    if any(part.size and part.notna().to_numpy().any() for part in (margins, may_be_short)):
        _check_lengths(text, layout, quoting)
    frame = frame.iloc[:, span.start : span.stop] if margins.shape[1] else frame
    frame.columns = pd.RangeIndex(len(span))
    return frame


def _check_lengths(text: str, layout: Layout, quoting: int) -> int:
    """Finds the row that does not line up, which pandas does not say. Returns the length of the longest."""
    span, longest = layout.span, layout.span.stop
    for place, row in enumerate(split_rows(io.StringIO(text, newline=""), layout.delimiter, quoting)):
        margins = row[: span.start] + row[span.stop :]
        if any(map(str.strip, margins if len(row) >= span.stop else row)):
            raise _BadRow(place, f"has {len(row)} cells, and does not line up with the table's {span.stop} columns")
        longest = max(longest, len(row))
    return longest


def _check_quotes(text: str, layout: Layout) -> None:
    """A quote that is never closed, or is closed in mid-cell on a later line, has swallowed rows."""
    lines, place = io.StringIO(text, newline="").readlines(), 0
    rows, start = split_rows(chain(lines, ["\n"]), layout.delimiter), 0
    try:
        for _ in rows:
            if rows.line_num > start + 1:
                next(csv.reader(lines[start : rows.line_num], rows.dialect, strict=True))
            place, start = place + 1, rows.line_num
    except csv.Error:
        raise _BadRow(
            place, 'has a cell that starts with " and does not end with one: close it, or remove it'
        ) from None


def _without_blank_rows(frame: pd.DataFrame) -> pd.DataFrame:
    suspects = frame.loc[frame[0].isna()]
    return frame.drop(index=suspects.index[suspects.isna().all(axis=1)]) if len(suspects) else frame
