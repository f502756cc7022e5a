"""The one way in for ids, categories and labels. They stay exact, whatever holds them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirepr.arrays import as_numpy

UNLABELLED = -1
# Up to this many distinct numbers can be classes, even if they are fractions.
_FEW_CLASSES = 20
_MOST_PADDING = 8


@dataclass(frozen=True, eq=False)
class Keys:
    """A value for each row, as an index into the distinct values.

    Attributes:
        codes: For each row, an index into `values`, or `UNLABELLED` if the row has no value.
        values: The distinct numbers or texts, sorted.
    """

    codes: np.ndarray
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def is_text(self) -> bool:
        return len(self.values) > 0 and isinstance(self.values[0], str)

    @property
    def names(self) -> list[str]:
        """The distinct values as text."""
        return [_spelled(value) for value in (self.values if self.values.dtype.kind == "f" else self.values.tolist())]

    def text(self) -> np.ndarray:
        """Each row's value as text, which is empty if it has none."""
        names = [*self.names, ""]
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        return np.array(names, dtype=text_type(lengths.max(), lengths[self.codes].sum(), len(self)))[self.codes]


def as_keys(values: Any, name: str, rows: int | None = None, *, allow_missing: bool = False) -> Keys:
    """Ids or categories from a list, an array, a tensor or a Series.

    >>> keys = as_keys([2**70 + 1, 5, 2**70, 5.0], "ids")
    >>> keys.codes.tolist(), keys.names[0]
    ([2, 0, 1, 0], '5')
    """
    keys = values if isinstance(values, Keys) else _factorized(_as_column(values, name, rows), name)
    if rows not in (None, len(keys)):
        raise ValueError(f"{name} must have one value for each of {rows} rows, got shape ({len(keys)},)")
    if not allow_missing and (missing := np.flatnonzero(keys.codes == UNLABELLED)).size:
        raise ValueError(f"{name} has no value in row {missing[0]} (from 0)")
    return keys


def as_text(values: Any, name: str = "keys") -> np.ndarray:
    """Keys as text, so that the 7 of an array equals the 7 of a CSV file. A missing one is empty."""
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind == "U":
        return values
    return as_keys(values, name, allow_missing=True).text()


def as_labels(values: Any, name: str, rows: int | None = None) -> Keys:
    """Classes, or one-hot rows. A missing value or −1 is `UNLABELLED`, and continuous targets are refused.

    >>> labels = as_labels(["dog", None, "cat", float("nan")], "labels")
    >>> labels.codes.tolist(), labels.names
    ([1, -1, 0, -1], ['cat', 'dog'])
    """
    return shared_labels(**{name: (values, rows)})[0]


def shared_keys(**named: tuple[Any, int | None]) -> list[Keys]:
    """Several sets of keys, each with its number of rows, whose codes are equal where their values are."""
    return _shared({name: as_keys(values, name, rows) for name, (values, rows) in named.items()})


def shared_labels(**named: tuple[Any, int | None]) -> list[Keys]:
    """The same for labels, as `as_labels` reads them."""
    parts = {}
    for name, (values, rows) in named.items():
        column = values if isinstance(values, Keys) else _without_one_hot(values)
        if is_continuous(column):
            raise ValueError(f"{name} holds continuous targets, not classes: bin them, or give classes as integers")
        parts[name] = as_keys(column, name, rows, allow_missing=True)
    shared = _shared(parts)
    is_class = _are_classes(shared[0].names)
    new_codes = np.append(np.where(is_class, is_class.cumsum() - 1, UNLABELLED), UNLABELLED)
    return [Keys(new_codes[keys.codes], keys.values[is_class]) for keys in shared]


def is_continuous(values: Any) -> bool:
    """Whether these are floating-point measurements, which seldom repeat, and not the numbers of classes."""
    if isinstance(values, Keys):
        return False
    array = _as_array(values)
    if array.dtype.kind == "O":
        given = [value for value in map(_plain, array.flat) if value is not None]
        array = np.array(given if all(isinstance(value, int | float) for value in given) else [])
    if array.dtype.kind != "f":
        return False
    finite = array[np.isfinite(array)]
    distinct = np.unique(finite)
    if (distinct % 1).any():
        return len(distinct) > min(_FEW_CLASSES, len(finite) / 2)
    # Whole numbers are classes unless they are many, and scattered as prices or scores are.
    return bool(len(distinct) > max(_FEW_CLASSES, len(finite) / 4) and np.ptp(distinct) > 1.25 * len(distinct))


def text_type(longest: int, characters: int, rows: int) -> np.dtype:
    """NumPy's own text pads each row to the longest. Where that would waste memory, objects hold the text."""
    is_compact = longest * rows <= _MOST_PADDING * (characters + rows)
    return np.dtype(f"U{max(longest, 1)}" if is_compact else object)


def _are_classes(names: list[str]) -> np.ndarray:
    """−1 marks a row with no label, unless it is one of −1 and +1, or lies on a scale that goes lower."""
    has_lower = any(name != "-1" and name[0] == "-" and name[1:2].isdigit() for name in names)
    is_signed = has_lower or set(names) in ({"-1", "1"}, {"-1", "+1"})
    # NumPy writes "nan" where a list of text had a gap.
    marks = {"nan", "NaN"} if is_signed else {"nan", "NaN", "-1"}
    return np.array([name not in marks for name in names], dtype=bool)


def _without_one_hot(values: Any) -> np.ndarray:
    array = _as_array(values)
    if array.ndim == 2 and array.shape[1] > 1 and ((array == 0) | (array == 1)).all() and (array.sum(1) <= 1).all():
        places = (array == 1).argmax(1).astype(object)
        places[(array == 0).all(1)] = None
        return places
    return array


def _as_array(values: Any) -> np.ndarray:
    """NumPy's own choice of type would turn NaN into "nan" among text, and round large integers among floats."""
    if isinstance(values, Sequence) and not isinstance(values, range):
        return np.array(values, dtype=object)
    if hasattr(values, "isna") and not isinstance(getattr(values, "dtype", None), np.dtype):
        return np.asarray(values.astype(object))
    if np.ma.is_masked(values):
        return np.array(values.tolist(), dtype=object)
    return as_numpy(values)


def _as_column(values: Any, name: str, rows: int | None) -> np.ndarray:
    array = _as_array(values)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        each = "each row" if rows is None else f"each of {rows} rows"
        raise ValueError(f"{name} must have one value for {each}, got shape {array.shape}")
    return array.reshape(len(array))


def _factorized(column: np.ndarray, name: str) -> Keys:
    if column.dtype.kind in "biuf":
        is_given = np.isfinite(column)
        codes = np.full(len(column), UNLABELLED, dtype=np.int64)
        values, codes[is_given] = np.unique(column[is_given], return_inverse=True)
        is_whole = column.dtype.kind == "f" and (np.abs(values) < np.float64(2**63)).all() and not (values % 1).any()
        return Keys(codes, values.astype(np.int64) if is_whole else values)
    if column.dtype.kind in "mM":
        column = np.where(np.isnat(column), "", column.astype(str))
    places: dict[Any, int] = {}
    try:
        codes = np.fromiter((places.setdefault(value, len(places)) for value in column.tolist()), np.int64, len(column))
    except TypeError:
        raise ValueError(f"{name} must have one number or text for each row, and has lists or mappings") from None
    distinct = _sorted_out([_plain(value) for value in places])
    return Keys(distinct.codes[codes], distinct.values)


def _shared(parts: dict[str, Keys]) -> list[Keys]:
    sets = [keys.values for keys in parts.values()]
    if len(sets) == 1:
        return list(parts.values())
    if len({values.dtype for values in sets}) == 1 and sets[0].dtype.kind != "O":
        union = _factorized(np.concatenate(sets), "keys")
    else:
        union = _sorted_out([value for values in sets for value in values.tolist()])
    is_mixed = len({keys.is_text for keys in parts.values() if len(keys.values)}) > 1
    if is_mixed and len(union.values) == len(union):
        raise ValueError(f"{' and '.join(parts)} must be all text or all numbers")
    places = np.split(union.codes, np.cumsum([len(values) for values in sets[:-1]]))
    return [
        Keys(np.append(place, UNLABELLED)[keys.codes], union.values)
        for place, keys in zip(places, parts.values(), strict=True)
    ]


def _sorted_out(values: list[Any]) -> Keys:
    """From Python's numbers, text and None. If any is text, then all are."""
    if any(isinstance(value, str) for value in values):
        values = [None if value is None else _spelled(value) for value in values]
    else:
        values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    distinct = sorted(set(values) - {None})
    place = {value: index for index, value in enumerate(distinct)}
    codes = np.fromiter((place.get(value, UNLABELLED) for value in values), np.int64, len(values))
    is_exact = not any(isinstance(value, str) or abs(value) > 2**53 for value in distinct)
    return Keys(codes, np.array(distinct, dtype=None if is_exact else object))


def _plain(value: Any) -> str | int | float | None:
    if hasattr(value, "item") and not np.ndim(value):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return value or None
    if isinstance(value, int | float):
        return value if isinstance(value, int) or np.isfinite(value) else None
    pandas = sys.modules.get("pandas")  # only a caller who has imported it can hold its markers
    is_missing = value is None or (pandas is not None and (value is pandas.NA or value is pandas.NaT))
    return None if is_missing else str(value)


def _spelled(value: Any) -> str:
    return str(int(value)) if isinstance(value, float | np.floating) and value.is_integer() else str(value)
