"""Rows of features, with ids and labels, from the files that people keep them in."""

import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from mirepr.arrays import as_numpy, open_arrays, reading
from mirepr.data.tables.delimited import Sheet, read_sheet, read_text

# Names or positions with commas between them, or a list of these.
Columns = str | int | Sequence[str | int] | None

MAX_TEXT_BYTES = 2**30
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_ID_NAMES = ("id", "ids")
_NOT_FEATURES = re.compile(r"(.*[ _])?(id|ids|label|labels)|class|target|split|index|row|unnamed: \d+")


@dataclass(frozen=True)
class Table:
    features: np.ndarray
    ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    source: str = "the array"
    names: list[str] | None = None  # of the feature columns, if they have any
    used: str = ""  # which columns or arrays were read, in words

    def features_named(self, names: list[str] | None) -> np.ndarray:
        """The features in the order of `names`, if there are names on both sides."""
        if not (names and self.names) or names == self.names:
            return self.features
        if missing := [name for name in names if self.names.count(name) != 1]:
            raise ValueError(f"{self.source} needs one feature column named {missing[0]!r}")
        return self.features[:, [self.names.index(name) for name in names]]


def read_table(
    path: str | os.PathLike[str],
    *,
    features: Columns = None,
    id: Columns = None,
    label: Columns = None,
    header: bool | None = None,
    decimal: str | None = None,
    categories: bool = False,
) -> Table:
    """Read a .csv, .tsv, .npy, .npz, .safetensors or .pt file.

    Args:
        features: Columns by name ("width,px_*") or by position from 0 ("2:10,-1"). The default is every
            column of numbers but row numbers and those named like ids or labels.
        id: One column, or another file with a value per row. The default is a column named "id".
        label: The same for class labels, with no default.
        header: Whether a text file has one, if that should not be worked out.
        decimal: A text file's decimal mark, "." or ",", likewise.
        categories: Whether text may be a feature: where `features` names it, or where nothing else is one.

    In a file of several arrays, `features`, `id` and `label` name arrays.
    """
    path = Path(path).expanduser()
    keys = {"ids": id, "labels": label}
    beside = {role: Path(str(x)) for role, x in keys.items() if x and Path(str(x)).suffix and Path(str(x)).is_file()}
    keys = {role: x for role, x in keys.items() if x not in (None, "") and role not in beside}
    with reading(path):
        if path.suffix.lower() in TEXT_SUFFIXES:
            if path.stat().st_size > MAX_TEXT_BYTES:
                raise ValueError(f"text files may have up to {MAX_TEXT_BYTES // 2**30} GB: save it as .npy")
            sheet = read_sheet(path, header=header, decimal=decimal)
            table = _from_sheet(sheet, features, keys, id is None, categories)
        else:
            table = _from_arrays(_load_arrays(path), features, keys, id is None, categories)
    for role, file in beside.items():
        values: dict[str, Any] = {role: _read_keys(file, len(table.features))}
        table = replace(table, **values, used=f"{table.used}; {role} from {file}")
    return replace(table, source=str(path))


def _from_sheet(sheet: Sheet, features: Columns, keys: dict[str, Any], find_ids: bool, categories: bool) -> Table:
    def read(column: int) -> np.ndarray:
        return sheet.values(column) if categories else sheet.numbers(column)

    names = sheet.names or [""] * len(sheet.columns)
    if find_ids and (named := [column for column, name in enumerate(names) if name.lower() in _ID_NAMES]):
        keys = {"ids": named[0], **keys}
    key_columns = {role: _pick_one(choice, names) for role, choice in keys.items()}
    if features is None:
        columns = {
            column: sheet.numbers(column)
            for column, name in enumerate(names)
            if column not in key_columns.values()
            and sheet.is_numeric(column)
            and not _NOT_FEATURES.fullmatch(name.lower())
        }
        is_unnamed_index = bool(sheet.names) and not names[0] and all(names[1:])
        columns = {c: x for c, x in columns.items() if not (counts_rows(x) or (c == 0 and is_unnamed_index))}
        if categories and not columns:  # such as a file of labels
            columns = {c: read(c) for c in range(len(names)) if c not in key_columns.values()}
            columns = {c: x for c, x in columns.items() if len(np.unique(x)) < len(x)}
        repeated = [name for name, count in Counter(names[c] for c in columns).items() if name and count > 1]
        if repeated:
            places = [column for column in columns if names[column] == repeated[0]]
            raise ValueError(
                f"columns {_spans(places)} are each named {repeated[0]!r}, so one may not be a feature: "
                f"choose by position, as in --label={places[-1]} or --features=0:{places[-1]}"
            )
    else:
        columns = {c: read(c) for c in _pick(features, names) if c not in key_columns.values()}
    says_total = any(re.fullmatch(r"(grand )?(totals?|sum):?", cells[-1].strip().lower()) for cells in sheet.columns)
    numbers = [x for x in columns.values() if x.dtype.kind == "f"]
    if says_total and numbers and all(np.isclose(x[:-1].sum(), x[-1], rtol=1e-3) for x in numbers):
        raise ValueError(f"row {sheet.lines[-1]} is the total of the others: remove it")
    return _assembled(columns, key_columns, sheet.keys, names)


def _assembled(
    columns: dict[int, np.ndarray],
    key_columns: dict[str, int],
    read_keys: Callable[[int], np.ndarray],
    names: list[str],
) -> Table:
    if not columns:
        raise ValueError("it has no column of numbers to use as features")

    def describe(chosen: list[int]) -> str:
        shown = [repr(names[column]) for column in chosen if names[column]]
        shown = shown if len(shown) <= 4 else [shown[0], "…", shown[-1]]
        return f"column{'s' * (len(chosen) > 1)} {_spans(chosen)}" + (f" ({', '.join(shown)})" if shown else "")

    used = [
        f"features from {describe(list(columns))}",
        *(f"{role} from {describe([c])}" for role, c in key_columns.items()),
    ]
    if unused := [c for c in range(len(names)) if c not in columns and c not in key_columns.values()]:
        used.append(f"not used: {describe(unused)}")
    keys: dict[str, Any] = {role: read_keys(column) for role, column in key_columns.items()}
    feature_names = [names[column] for column in columns] if any(names) else None
    return Table(np.stack(list(columns.values()), axis=1), **keys, names=feature_names, used="; ".join(used))


def counts_rows(values: np.ndarray) -> bool:
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _spans(columns: list[int]) -> str:
    runs = np.split(np.array(columns), np.flatnonzero(np.diff(columns) != 1) + 1)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _pick(choice: Columns, names: list[str]) -> list[int]:
    """Whole numbers are always positions, even where a header has them as names."""
    parts = (
        choice.split(",")
        if isinstance(choice, str) and choice not in names
        else np.atleast_1d(np.array(choice, object))
    )
    positions, picked = range(len(names)), []
    for part in (str(part).strip() for part in parts):
        if re.fullmatch(r"-?\d+", part):
            found = [int(part) % len(names)] if -len(names) <= int(part) < len(names) else []
        elif span := re.fullmatch(r"(-?\d+)?:(-?\d+)?", part):
            found = list(positions[int(span[1] or 0) : int(span[2] or len(names))])
        else:
            found = [c for c in positions if names[c] == part]
            found = found or [c for c in positions if names[c] and fnmatchcase(names[c].lower(), part.lower())]
        if not found:
            known = f": {', '.join(map(repr, names[:8]))}{', …' * (len(names) > 8)}" if any(names) else ""
            raise ValueError(f"it has no column {part!r} among its {len(names)}{known}")
        picked += found
    return picked


def _pick_one(choice: Columns, names: list[str]) -> int:
    found = _pick(choice, names)
    if len(found) > 1:
        raise ValueError(f"{choice!r} matches columns {_spans(found)}: choose one by position")
    return found[0]


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        with open_arrays(path) as arrays:
            return dict(arrays)
    if suffix not in (".safetensors", ".pt", ".pth"):
        raise ValueError("features come as .csv, .tsv, .npy, .npz, .safetensors or .pt")
    try:
        is_pickle = suffix != ".safetensors"
        content = (
            torch.load(path, map_location="cpu", weights_only=True) if is_pickle else safetensors.torch.load_file(path)
        )
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError("it is damaged, or holds objects other than tensors, lists and numbers") from error
    named = content if isinstance(content, Mapping) else {"arr_0": content}
    return {str(name): as_numpy(values) for name, values in named.items()}


def _from_arrays(
    arrays: dict[str, np.ndarray], features: Columns, keys: dict[str, Any], find_ids: bool, categories: bool
) -> Table:
    def named(name: Any) -> np.ndarray:
        if name not in arrays:
            raise ValueError(f"it has no array {name!r} among {', '.join(arrays)}")
        return arrays[name]

    matrices = [name for name, x in arrays.items() if x.ndim == 2 and name not in keys.values()]
    if len(arrays) == 1 and str(features) not in arrays and (features is not None or keys):
        values = _checked_matrix(next(iter(arrays.values())), categories)
        names = [""] * values.shape[1]
        key_columns = {role: _pick_one(choice, names) for role, choice in keys.items()}
        columns = {
            c: values[:, c]
            for c in _pick(":" if features is None else features, names)
            if c not in key_columns.values()
        }
        return _assembled(columns, key_columns, lambda column: _as_keys(values[:, column], len(values)), names)
    if features is None and len(arrays) > 1 and len(matrices) != 1:
        raise ValueError(
            f"it has the arrays {', '.join(arrays)}: choose one, as in --features={[*matrices, *arrays][0]}"
        )

    name = str(features) if features is not None else [*matrices, *arrays][0]
    values = _checked_matrix(named(name), categories)
    if find_ids and (found := [key for key in arrays if key.lower() in _ID_NAMES and key != name]):
        keys = {"ids": found[0], **keys}
    read: dict[str, Any] = {role: _as_keys(named(key), len(values)) for role, key in keys.items()}
    used = [
        f"features from {'the array' if len(arrays) == 1 else repr(name)}",
        *(f"{r} from {k!r}" for r, k in keys.items()),
    ]
    return Table(values, **read, used="; ".join(used))


def _checked_matrix(values: np.ndarray, categories: bool) -> np.ndarray:
    matrix = values[:, None] if values.ndim == 1 else values
    if categories and matrix.ndim == 2 and matrix.dtype.kind in "US":
        return matrix
    if matrix.ndim != 2 or matrix.size == 0 or matrix.dtype.kind not in "buif":
        raise ValueError(
            f"features must be numbers of shape (rows, columns), got {values.dtype} of shape {values.shape}"
        )
    if not (np.isfinite(matrix.min()) and np.isfinite(matrix.max())):
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"row {row}, column {column} (from 0) has {matrix[row, column]}, where a finite number is needed"
        )
    return matrix


def _as_keys(values: np.ndarray, rows: int) -> np.ndarray:
    """As text, so that ids from an array equal the same ids from a CSV file."""
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"ids and labels need one value for each of {rows} rows, got shape {values.shape}")
    if values.dtype.kind == "f" and (missing := np.flatnonzero(~np.isfinite(values))).size:
        raise ValueError(f"row {missing[0]} (from 0) has no id or label")
    is_whole = values.dtype.kind == "f" and not (values % 1).any()
    return (values.astype(np.int64) if is_whole else values).astype(str).reshape(rows)


def _read_keys(path: Path, rows: int) -> np.ndarray:
    with reading(path):
        if path.suffix.lower() in TEXT_SUFFIXES:
            lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
            return _as_keys(np.array(lines), rows)
        arrays = _load_arrays(path)
        if len(arrays) != 1:
            raise ValueError(f"it should hold one array, and has {', '.join(arrays)}")
        return _as_keys(next(iter(arrays.values())), rows)
