"""CSV and TSV files as spreadsheets save them: finding the table, its header, and how it writes numbers."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from bs4.dammit import UnicodeDammit

# Ahead of the comma, since a file with one of the others may have decimal commas.
_DELIMITERS = "\t;|, "
_SAMPLED_ROWS = 200
_NUMBER = re.compile(r"[-+−]?(\d[\d.,'\s]*|[.,]\d+)([eE][-+]?\d+)?")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "inf", "-inf", "-"}
# 1,234 is a decimal in some countries and a whole number in others.
_COULD_BE_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Sheet:
    names: list[str] | None
    columns: list[tuple[str, ...]]
    lines: list[int]  # where in the file each row is, from 1
    decimal: str | None  # None if the file does not show which mark it uses

    def describe(self, column: int) -> str:
        return f"column {column}" + (f" ({self.names[column]!r})" if self.names and self.names[column] else "")

    def is_numeric(self, column: int) -> bool:
        return _is_mostly_numbers(self.columns[column][:: 1 + len(self.lines) // _SAMPLED_ROWS])

    def numbers(self, column: int) -> np.ndarray:
        cells = self.columns[column]
        values = _floats(cells) if self.decimal == "." else None
        if values is None:
            values = np.array([self._number(cell, row, column) for row, cell in enumerate(cells)])
        if (bad := np.flatnonzero(~np.isfinite(values))).size:
            raise self.error(bad[0], column, f"has {cells[bad[0]]!r}, where a finite number is needed")
        return values

    def keys(self, column: int) -> np.ndarray:
        """The cells as ids or labels. A whole number loses any ".0" that a spreadsheet gave it."""
        cells = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell.strip()) for cell in self.columns[column]]
        if "" in cells:
            raise self.error(cells.index(""), column, "is empty")
        return np.array(cells)

    def values(self, column: int) -> np.ndarray:
        """Numbers, or the names of categories."""
        if self.is_numeric(column):
            return self.numbers(column)
        names, spellings = self.keys(column), dict[str, str]()
        for row, name in enumerate(names.tolist()):
            if (known := spellings.setdefault(name.casefold(), name)) != name:
                advice = "spell one category one way, or give two of them other names"
                raise self.error(row, column, f"has {name!r}, and another row has {known!r}: {advice}")
        return names

    def error(self, row: int, column: int, problem: str) -> ValueError:
        return ValueError(f"row {self.lines[row]}, {self.describe(column)} {problem}")

    def _number(self, cell: str, row: int, column: int) -> float:
        text = cell.strip().replace("−", "-")
        if self.decimal is None and _COULD_BE_GROUPED.fullmatch(text):
            raise self.error(
                row, column, f"has {cell!r}, which could be a decimal or a whole number: give the decimal mark"
            )
        decimal = self.decimal or "."
        grouped = re.fullmatch(rf"([-+]?[1-9]\d{{0,2}}(?:[^\d{decimal}eE]\d{{3}})+)([{decimal}]\d*)?", text)
        if grouped:
            text = re.sub(r"[^-\d]", "", grouped[1]) + (grouped[2] or "")
        elif decimal == "," and "." in text:
            return np.nan
        try:
            return float(text.replace(decimal, "."))
        except ValueError:
            return np.nan


def read_text(path: Path) -> str:
    text = UnicodeDammit(path.read_bytes() or b" ", user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return unicodedata.normalize("NFC", text or "")


def read_sheet(path: Path, *, header: bool | None = None, decimal: str | None = None) -> Sheet:
    if decimal not in (None, ".", ","):
        raise ValueError(f"the decimal mark must be '.' or ',', got {decimal!r}")
    text = read_text(path)
    delimiter = _find_delimiter(text)
    lines, rows = _table(_records(text, delimiter))
    if header is None:
        header = _starts_with_header(rows)
    names = [name.strip() for name in rows[0]] if header else None
    lines, rows = lines[header:], rows[header:]
    if not rows:
        raise ValueError("it has a header and no rows")
    return Sheet(names, list(zip(*rows, strict=True)), lines, decimal or _find_decimal_mark(rows, delimiter))


def _records(text: str, delimiter: str, limit: int | None = None) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        return list(islice(((reader.line_num, row) for row in reader if any(map(str.strip, row))), limit))
    except csv.Error as error:
        raise ValueError(f"row {reader.line_num}: {error}") from error


def _find_delimiter(text: str) -> str:
    sample, of_words = text[: 2**20], []
    for delimiter in _DELIMITERS:
        try:
            rows = [row for _, row in _records(sample, delimiter, 30)]
        except ValueError:
            continue
        # Split at the wrong mark, a table has rows of unequal length, or no cell that is a number.
        width, count = Counter(map(len, reversed(rows))).most_common(1)[0] if rows else (0, 0)
        if width > 1 and 2 * count >= len(rows) and any(map(_is_number, rows[-1])):
            return delimiter
        if width > 1 and count == len(rows) and delimiter != " ":
            of_words.append(delimiter)
    return [*of_words, ","][0]


def _table(records: list[tuple[int, list[str]]]) -> tuple[list[int], list[list[str]]]:
    """The records without the titles above them or the empty columns beside them."""

    def filled(row: list[str]) -> list[int]:
        return [column for column, cell in enumerate(row) if cell.strip()]

    if not records:
        raise ValueError("it is empty")
    usual = Counter(len(filled(row)) for _, row in reversed(records[:_SAMPLED_ROWS])).most_common(1)[0][0]
    usual_length = Counter(len(row) for _, row in reversed(records[:_SAMPLED_ROWS])).most_common(1)[0][0]

    def is_title(row: list[str]) -> bool:
        cells = [row[column] for column in filled(row)]
        is_sparse = len(cells) < usual and (len(row) < usual_length - 1 or len(cells) == 1 or 2 * len(cells) < usual)
        return is_sparse and not _is_mostly_numbers(cells) and not (usual == 2 and filled(row) == [1])

    records = records[next((i for i, (_, row) in enumerate(records) if not is_title(row)), 0) :]
    used = sorted({column for _, row in records[:_SAMPLED_ROWS] for column in filled(row) if column < usual_length})
    first, width = used[0], used[-1] + 1
    for line, row in records:
        if len(row) < width or any(map(str.strip, row[:first] + row[width:])):
            raise ValueError(f"row {line} has {len(row)} cells, and does not line up with the table's {width} columns")
    return [line for line, _ in records], [row[first:width] for _, row in records]


def _starts_with_header(rows: list[list[str]]) -> bool:
    top, below = [cell.strip() for cell in rows[0]], list(zip(*rows[1:_SAMPLED_ROWS], strict=True))
    over_numbers = [cell for cell, column in zip(top, below, strict=False) if _is_mostly_numbers(column)] or top
    numbers = [cell for cell in over_numbers if _is_number(cell)]
    words = [cell for cell in over_numbers if not _is_number(cell) and cell.lower() not in _MISSING]
    if words and len(words) >= len(numbers):
        return True
    # pandas names columns 0, 1, 2 and so on, and may start again for a column that it joined on.
    has_fractions = any(re.search(r"\d[.,]\d*[1-9]", cell) for column in below for cell in column if _is_number(cell))
    values = [
        float(cell) if _floats((cell,)) is not None and (has_fractions or cell.isdigit()) else -1 for cell in numbers
    ]
    counted = next((i for i, value in enumerate(values) if value != i + (values[0] == 1)), len(values))
    are_names = has_fractions and counted == len(numbers) and all(map(str.isdigit, numbers))
    return 2 * counted > len(numbers) and counted >= (1 if are_names else 4)


def _find_decimal_mark(rows: list[list[str]], delimiter: str) -> str | None:
    marked = (
        cell.strip()
        for row in rows[:_SAMPLED_ROWS]
        for cell in row
        if ("." in cell or "," in cell) and _is_number(cell)
    )
    undecided, votes = set(), Counter[str]()
    for cell in islice(marked, 2000):
        last = re.findall("[.,]", cell)[-1]
        if _COULD_BE_GROUPED.fullmatch(cell):
            undecided.add(last)
        else:
            votes[last if cell.count(last) == 1 else ",."[last == ","]] += 1
    if votes:
        return votes.most_common(1)[0][0]
    return None if "," in undecided or (undecided and delimiter == ";") else "."


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def _is_mostly_numbers(cells: tuple[str, ...] | list[str]) -> bool:
    given = [cell for cell in cells if cell.strip().lower() not in _MISSING]
    # A column of nothing but NaN is a number column gone wrong.
    return 2 * sum(map(_is_number, given)) >= len(given) if given else any(map(str.strip, cells))


def _floats(cells: tuple[str, ...]) -> np.ndarray | None:
    try:
        return np.fromiter(map(float, cells), float, len(cells))
    except ValueError:
        return None
