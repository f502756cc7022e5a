"""Where the table is in a text file, and how it is written. All of it comes from the first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from mirepr.data.tables.cells import are_numbers, find_decimal_mark, is_inexact, is_missing, is_number, parse_number

# Where two fit equally well, the earlier wins: a file with semicolons may have decimal commas.
_DELIMITERS = "\t;|, "
_SAMPLED_ROWS, _SAMPLED_CELLS, _LEAST_ROWS = 200, 2000, 8
SAMPLED_BYTES = 2**18
_FILE_NAME = re.compile(r".+\.[a-zA-Z][a-zA-Z\d]{1,3}")

Row = list[str]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    decimal: str | None  # None if the file does not show which mark it uses
    skipped: int  # rows above the data: titles, blank rows and the header
    is_padded: bool  # whether spaces follow delimiters
    length: int  # of a row, in cells
    span: range  # the table's cells in a row, without blank margins
    names: list[str] | None
    is_numeric: list[bool]
    is_inexact: list[bool]

    def quoting(self, text: str) -> Any:
        return quoting_of(text, self.delimiter, self.length)

    @cached_property
    def words(self) -> set[int]:
        return {column for column, is_numeric in enumerate(self.is_numeric) if not is_numeric}


def find_layout(text: str, header: bool | None, decimal: str | None, delimiter: str | None = None) -> Layout:
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', got {decimal!r}")
    if text[:1000].count("\0") > 3:
        raise ValueError("it is not text, or its encoding needs naming, as in --encoding=utf-16-le")
    sample = "".join(islice(io.StringIO(text, newline=None), 10 * _SAMPLED_ROWS))
    sample = re.sub("(?m)^# ", "", sample)  # NumPy writes a header as a comment
    if not sample.strip(_DELIMITERS + '\n"'):
        raise ValueError("it is empty")
    delimiter = delimiter or _find_delimiter(sample, decimal)
    places, rows = zip(*_sampled_rows(sample, delimiter), strict=True)

    top = _count_titles(list(rows))
    places, rows = places[top:], rows[top:]
    length = _commonest(map(len, rows))
    is_heading = not any(map(is_number, rows[0])) or (delimiter == " " and rows[0][:2] == ["0", "1"])
    if len(rows[0]) == length - 1 and _filled(rows[-1])[-1] == length - 1 and is_heading:
        rows[0].insert(0, "")  # R gives its row names no heading
    used = [column for row in rows for column in _filled(row) if column < length]
    span = range(min(used), max(used) + 1)
    table = [[cell.strip() for cell in (row + [""] * length)[span.start : span.stop]] for row in rows]

    if header is None:
        header = _starts_with_header(table, find_decimal_mark(_some_cells(table[1:]), delimiter))
    if header and len(table) == 1:
        raise ValueError("it has a header and no rows")
    columns = list(zip(*table[header:], strict=True))
    is_numeric = [are_numbers(column) for column in columns]
    numbers = [column for column, is_kept in zip(columns, is_numeric, strict=True) if is_kept]
    return Layout(
        delimiter,
        decimal or find_decimal_mark(_some_cells(numbers), delimiter),
        skipped=places[0] + header,
        is_padded=delimiter == " " or f"{delimiter} " in sample,
        length=length,
        span=span,
        names=table[0] if header else None,
        is_numeric=is_numeric,
        is_inexact=[any(map(is_inexact, column)) for column in columns],
    )


def split_rows(lines: Any, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> Any:
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)


def quoting_of(text: str, delimiter: str, length: int | None = None) -> Any:
    """Tab-separated files often quote nothing. Then quotes are unpaired or mid-cell, yet every line is a whole row."""
    if delimiter != "\t" or '"' not in text:
        return csv.QUOTE_MINIMAL
    lines = [line for line in text.split("\n") if line.strip()]
    counts = [line.count("\t") for line in lines]
    first = next((place for place, count in enumerate(counts) if count or '"' in lines[place]), 0)
    cells = (cell.strip() for line in lines if '"' in line for cell in line.split("\t"))
    is_stray = any(cell.startswith('"') and not re.fullmatch(r'"([^"]|"")*"', cell) for cell in cells)
    lines_up = set(counts[first:]) == {length - 1 if length else counts[-1]}
    return csv.QUOTE_NONE if is_stray and lines_up else csv.QUOTE_MINIMAL


def _sampled_rows(sample: str, delimiter: str) -> Iterator[tuple[int, Row]]:
    """The first rows that are not blank, each with its place among all the rows."""
    rows = enumerate(split_rows(io.StringIO(sample), delimiter, quoting_of(sample, delimiter)))
    cells = count = 0
    try:
        for count, (place, row) in enumerate((place, row) for place, row in rows if any(map(str.strip, row))):
            if count >= _SAMPLED_ROWS or (count >= _LEAST_ROWS and cells > _SAMPLED_CELLS):
                return
            cells += len(row)
            yield place, row
    except csv.Error:
        if count < 2:  # further down, pandas will read the cell or refuse it
            raise ValueError("its first rows have a cell of over 128 KB, or a quote that is never closed") from None


def _find_delimiter(sample: str, decimal: str | None) -> str:
    """Split at the wrong mark, a table has rows of unequal length, or more text that is not a number."""
    top, *lines = islice(filter(str.strip, io.StringIO(sample)), _SAMPLED_ROWS)
    if lines and all(re.fullmatch(r"-?[\d.]+(,\d+(e-?\d+)?)?", line.strip(), re.IGNORECASE) for line in lines):
        if decimal == ",":
            return ";"
        if decimal is None and "," not in top and all(re.fullmatch(r"-?\d+,\d+\s*", line) for line in lines):
            raise ValueError(f"{lines[0].strip()!r} could be one number or two: give the decimal mark")
    fits = {}
    for delimiter in (mark for mark in _DELIMITERS if mark in sample):
        try:
            rows = [row for _, row in islice(_sampled_rows(sample, delimiter), 30)]
        except ValueError:  # at the wrong mark, a wide row is one huge cell
            continue
        length = _commonest(map(len, rows))
        whole = [row for row in rows if len(row) == length]
        cells = [cell for row in whole[-3:] for cell in row]
        if length > 1 and 2 * len(whole) >= len(rows) and (delimiter != " " or any(map(is_number, cells))):
            # Text often has spaces in it and seldom tabs, so spaces must fit better.
            text = sum(len(cell) for cell in cells if not is_number(cell)) * (2 if delimiter == " " else 1)
            fits[delimiter] = (len(whole) / len(rows), delimiter == "\t", -text)
    return max(fits, key=fits.__getitem__, default=",")


def _count_titles(rows: list[Row]) -> int:
    """A title has far fewer cells than a row of the table, and they are words."""
    usual, length = _commonest(len(_filled(row)) for row in rows), _commonest(map(len, rows))

    def is_title(row: Row) -> bool:
        filled = _filled(row)
        is_sparse = len(filled) < usual and (len(row) < length - 1 or len(filled) == 1 or 2 * len(filled) < usual)
        is_header_beside_index = usual == 2 and filled == [1]
        return is_sparse and not is_header_beside_index and not are_numbers(row[column] for column in filled)

    return next((place for place, row in enumerate(rows) if not is_title(row)), 0)


def _starts_with_header(table: list[Row], decimal: str | None) -> bool:
    top, below = table[0], list(zip(*table[1:], strict=True))
    over_numbers = [place for place, column in enumerate(below) if are_numbers(column)]
    if below and not over_numbers:
        is_like_below = any(cell in column for cell, column in zip(top, below, strict=True) if cell)
        return not (is_like_below or any(map(_FILE_NAME.fullmatch, top)))
    heads = [top[place] for place in over_numbers or range(len(top))]
    words = [cell for cell in heads if not is_number(cell) and not is_missing(cell)]
    numbered = [place for place in over_numbers if is_number(top[place])]
    if words and len(words) >= sum(map(is_number, heads)):
        return True
    is_beside_index = not top[0] and all(top[1:])
    is_beside_id = any(re.fullmatch("(.*_)?id", cell.lower()) for cell in top)
    if (is_beside_index and over_numbers == [0]) or ((is_beside_index or is_beside_id) and "0" in top):
        return True  # as pandas writes one
    values = np.array([[parse_number(row[place], decimal or ".") for place in numbered] for row in table])
    return bool(numbered) and _are_names(values[0], values[1:], all(top[place].isdigit() for place in numbered))


def _are_names(top: np.ndarray, below: np.ndarray, are_digits: bool) -> bool:
    """Whether numbers name the columns: 0, 1, 2 as pandas writes them, or a scale such as wavelengths."""
    is_unlike = are_digits and bool((np.nan_to_num(below) % 1).any())
    # pandas may start its count again for a column that it joined on.
    counted = int(np.argmin([*(top == np.arange(len(top)) + (top[0] == 1)), False]))
    if (counted == len(top) and is_unlike) or (counted >= 4 and 2 * counted > len(top)):
        return True
    steps = np.diff(top)
    if len(top) < 3 or not ((steps > 0).all() or (steps < 0).all()):
        return False
    is_far = len(below) >= 5 and (np.abs(top - below.mean(0)) > 3 * np.ptp(below, axis=0)).all()
    return bool(is_far or (are_digits and (below % 1 != 0).mean() > 0.75))


def _filled(row: Row) -> list[int]:
    return [column for column, cell in enumerate(row) if cell.strip()]


def _commonest(counts: Any) -> int:
    """Of equally common counts the last, since titles come first."""
    return next(iter(Counter(reversed(list(counts))).most_common(1)), (0, 0))[0]


def _some_cells(lists: Any) -> Iterator[str]:
    return islice((cell for cells in lists for cell in cells if "." in cell or "," in cell), 300)
