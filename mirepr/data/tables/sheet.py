"""Some rows of a table, whose columns can be had as numbers, as keys or as vectors."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from mirepr.data.keys import as_text
from mirepr.data.tables.cells import BOOLEANS, is_ambiguous, is_inexact, is_missing, parse_number

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")


@dataclass(frozen=True)
class Sheet:
    """A block of rows.

    Attributes:
        frame: The cells. Its columns are 0, 1, 2 and so on, and its index is each row's number, for messages.
        names: The columns' names, which are empty if there is no header.
        is_numeric: For each column, whether it is meant to hold numbers. A bad cell in it is an error once it is used.
        decimal: The mark of numbers that are still text, or None if the file does not show which it uses.
        is_typed: Whether the source tells numbers from text, as Parquet does and CSV does not.
    """

    frame: pd.DataFrame
    names: list[str]
    is_numeric: list[bool]
    decimal: str | None = "."
    is_typed: bool = False

    @classmethod
    def of(cls, frame: pd.DataFrame, rows: Any) -> "Sheet":
        """From a frame whose types are known. `rows` are its rows' numbers."""
        names = [" ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns]
        cells = frame.set_axis(range(len(names)), axis=1).set_axis(rows, axis=0)
        is_numeric = [
            _are_mostly_numbers(cells[column]) if dtype == np.dtype(object) else dtype.kind in "iuf"
            for column, dtype in enumerate(cells.dtypes)
        ]
        return cls(cells, [name.strip() for name in names], is_numeric, is_typed=True)

    def __len__(self) -> int:
        return len(self.frame)

    def error(self, row: Any, column: int, problem: str) -> ValueError:
        name = f" ({self.names[column]!r})" if self.names[column] else ""
        return ValueError(f"row {self.frame.index[row]}, column {column}{name} {problem}")

    def first(self, column: int) -> Any:
        """The first cell that is not a gap."""
        return next(iter(self.frame[column].iloc[:1000].dropna()), None)

    def is_boolean(self, column: int) -> bool:
        return str(self.first(column)).strip().lower() in BOOLEANS

    def is_inexact(self, column: int) -> bool:
        """Whether it has whole numbers that would change as floats, such as 007 or one of 20 digits."""
        cells = self.frame[column]
        if cells.dtype.kind in "iu":
            return bool(cells.abs().max() > 2**53)
        return cells.dtype.kind != "f" and any(is_inexact(str(cell)) for cell in cells.tolist())

    def matrix(self, columns: Sequence[int], *, allow_missing: bool = False) -> np.ndarray:
        """The columns as numbers of any type. Gaps are NaN if they are allowed."""
        part = self.frame.iloc[:, list(columns)]
        types = set(part.dtypes)
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in types):
            values = part.to_numpy(np.result_type(*types))
            if allow_missing or values.dtype.kind != "f" or (np.isfinite(values.min()) and np.isfinite(values.max())):
                return values
        return np.stack([self.numbers(column, allow_missing=allow_missing) for column in columns]).T

    def numbers(self, column: int, *, allow_missing: bool = False) -> np.ndarray:
        cells = self.frame[column]
        if cells.dtype.kind in "biuf":
            values = cells.to_numpy(np.float64, na_value=np.nan)
        else:
            values = np.fromiter(map(self._number, cells.tolist()), np.float64, len(cells))
        for row in np.flatnonzero(~np.isfinite(values)):
            cell = _as_written(cells.iloc[row]) or ("NaN" if self.is_typed else "")
            if self.decimal is None and is_ambiguous(cell):
                problem = "which could be a decimal or a whole number: give the decimal mark"
                raise self.error(row, column, f"has {cell!r}, {problem}")
            if not (allow_missing and is_missing(cell)):
                raise self.error(row, column, f"has {cell[:60]!r}, where a finite number is needed")
        return values

    def keys(self, column: int) -> pd.Series:
        """The cells as text, which is empty for gaps."""
        cells = self.frame[column]
        if infer_dtype(cells) != "string":
            return pd.Series(as_text(cells, f"column {self.names[column] or column!r}"), dtype=str)
        text = cells.fillna("")
        if text.str.contains(r"^ |[^ -~]| $|[.,]0+$").any():
            # A whole number loses the ".0" that a spreadsheet gave it. "1,000" could be a thousand, and stays.
            text = text.str.strip().str.normalize("NFC").str.replace(r"^(-?\d+)[.,](00?|0{4,})$", r"\1", regex=True)
        return text

    def is_time(self, column: int) -> bool:
        cells = self.frame[column]
        is_interval = isinstance(cells.dtype, pd.PeriodDtype)
        return cells.dtype.kind in "mM" or is_interval or bool(_ISO_DATE.fullmatch(str(self.first(column))))

    def seconds(self, column: int) -> np.ndarray:
        """Durations, or times since 1970."""
        cells = self.frame[column]
        if cells.dtype.kind != "m":
            given = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells.astype(object)
            times = pd.to_datetime(given, format="ISO8601", utc=True, errors="coerce")
            for row in np.flatnonzero(times.isna()):
                if not is_missing(cell := _as_written(cells.iloc[row])):
                    raise self.error(row, column, f"has {cell!r}, where a date such as 2024-12-31 is needed")
            cells = times - pd.Timestamp(0, tz="UTC")
        return cells.dt.total_seconds().to_numpy(np.float64)

    def vector_length(self, column: int) -> int:
        """How many numbers the first cells list, or 0 unless most are lists of one length."""
        if self.is_numeric[column]:
            return 0
        cells = self.frame[column].iloc[:20].dropna().tolist()
        lengths = Counter(len(_as_vector(cell)) if _is_list(cell) else 0 for cell in cells)
        return next((length for length, count in lengths.items() if 3 * count > 2 * len(cells)), 0)

    def vectors(self, column: int, length: int) -> np.ndarray:
        rows = [_as_vector(cell) for cell in self.frame[column].tolist()]
        for row, vector in enumerate(rows):
            if len(vector) != length or not np.isfinite(vector).all():
                cell = _as_written(self.frame[column].iloc[row])
                raise self.error(row, column, f"has {cell[:60]!r}, where a list of {length} finite numbers is needed")
        return np.stack(rows)

    def holds_lists(self, column: int) -> bool:
        return not self.is_numeric[column] and isinstance(self.first(column), list | tuple | dict | np.ndarray)

    def _number(self, cell: Any) -> float:
        if isinstance(cell, str):
            return parse_number(cell, self.decimal)
        try:
            return float(cell)
        except (TypeError, OverflowError):
            return np.nan


def _are_mostly_numbers(cells: pd.Series) -> bool:
    given = cells.iloc[:200].dropna().tolist()
    return 2 * sum(isinstance(cell, Real | Decimal) and not isinstance(cell, bool) for cell in given) > len(given)


def _as_written(cell: Any) -> str:
    return "" if np.ndim(cell) == 0 and pd.isna(cell) else str(cell)


def _is_list(cell: Any) -> bool:
    return cell.lstrip().startswith("[") if isinstance(cell, str) else isinstance(cell, list | tuple | np.ndarray)


def _as_vector(cell: Any) -> np.ndarray:
    """Empty if the cell is not a list of numbers."""
    try:
        if isinstance(cell, str):
            return np.array(cell.strip().removeprefix("[").removesuffix("]").replace(",", " ").split(), np.float64)
        vector = np.asarray(cell)
        vector = vector.astype(np.float64) if vector.dtype.kind == "U" else vector
    except ValueError:
        return np.empty(0)
    return vector if vector.ndim == 1 and vector.dtype.kind in "iuf" else np.empty(0)
