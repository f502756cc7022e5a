"""Tables from files of named arrays: NumPy's, PyTorch's, safetensors and MATLAB's."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mirepr.arrays import array_shapes, as_numpy, open_arrays
from mirepr.data.keys import UNLABELLED, as_keys, as_text
from mirepr.data.tables.choices import ID_NAMES, Choices, describe_use, pick, pick_one
from mirepr.data.tables.table import Table, is_id_name
from mirepr.files import check_format_version
from mirepr.provenance import Maker

ARRAY_SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".mat")
_EMBEDDINGS_VERSION = 1


@dataclass(frozen=True)
class Arrays:
    """A file's arrays, each of which is read only when it is asked for."""

    shapes: dict[str, tuple[int, ...]]
    load: Callable[[str], np.ndarray]
    texts: tuple[str, ...] = ()  # the arrays that hold text

    def __getitem__(self, name: Any) -> np.ndarray:
        found = [name] if name in self.shapes else [key for key in self.shapes if key.lower() == str(name).lower()]
        if len(found) != 1:
            raise ValueError(f"it has no array {name!r} among {', '.join(self.shapes)}")
        return self.load(found[0])


@contextmanager
def open_array_file(path: Path) -> Iterator[Arrays]:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        with open_arrays(path) as arrays:
            headers = array_shapes(arrays)
            texts = tuple(name for name, (_, dtype) in headers.items() if dtype.kind in "US")
            yield Arrays({name: shape for name, (shape, _) in headers.items()}, arrays.__getitem__, texts)
    else:
        path.stat()  # these libraries' errors for a missing file give no cause
        loaded = _load_matlab(path) if suffix == ".mat" else _load_tensors(path)
        texts = tuple(name for name, values in loaded.items() if values.dtype.kind in "USO" and values.ndim == 1)
        yield Arrays({name: values.shape for name, values in loaded.items()}, loaded.__getitem__, texts)


def table_of_arrays(arrays: Arrays, choices: Choices, path: Path) -> Table:
    if not arrays.shapes:
        raise ValueError("it holds no arrays")
    if {"format_version", "x_train", "names_train"} <= set(arrays.shapes):
        check_format_version(int(arrays["format_version"]), _EMBEDDINGS_VERSION, path)
        return _embeddings(arrays, choices)
    names, roles = list(arrays.shapes), choices.roles
    if len(names) == 1 and str(choices.features) not in names and (choices.features is not None or roles):
        return _columns_of(_as_matrix(arrays[names[0]], choices.categories), choices)

    name = str(choices.features) if choices.features is not None else _only_matrix(arrays, choices)
    features = _as_matrix(arrays[name], choices.categories)
    if choices.id is None and (named := [key for key in names if key.lower() in ID_NAMES and key != name]):
        roles = {"ids": named[0], **roles}
    read = {role: as_role(arrays[key], role, len(features)) for role, key in roles.items()}
    beside = [key for key in arrays.texts if key != name and arrays.shapes[key] == features.shape[:1]]
    for key in (key for key in names if is_id_name(key) and arrays.shapes[key] == features.shape[:1]):
        beside += [key] if key not in (name, *beside) and _is_readable(arrays, key) else []
    used = [f"features from {'the array' if len(names) == 1 else repr(name)}"]
    return Table(
        features,
        ids=read.get("ids"),
        labels=read.get("labels"),
        used="; ".join(used + [f"{role} from {key!r}" for role, key in roles.items()]),
        keys={key: as_text(arrays[key], key) for key in beside if key != roles.get("labels")},
        made_by=_maker(arrays),
    )


def as_role(values: Any, role: str, rows: int) -> np.ndarray:
    """Ids or labels as text, so that those from an array equal the same ones from a CSV file."""
    return as_keys(values, role, rows, allow_missing=role == "labels").text()


def _is_readable(arrays: Arrays, name: str) -> bool:
    try:
        return arrays[name] is not None
    except ValueError:  # pickled objects, which nothing has asked for
        return False


def _maker(arrays: Arrays) -> Maker | None:
    return Maker.from_json(arrays["made_by"]) if "made_by" in arrays.shapes else None


def _only_matrix(arrays: Arrays, choices: Choices) -> str:
    free = [name for name in arrays.shapes if name not in choices.roles.values()]
    matrices = [name for name in free if len(arrays.shapes[name]) == 2]
    wide = [name for name in matrices if arrays.shapes[name][1] > 1]
    for found in (list(arrays.shapes), matrices, wide):
        if len(found) == 1:
            return found[0]
    example = [*wide, *arrays.shapes][0]
    raise ValueError(f"it has the arrays {', '.join(arrays.shapes)}: choose one, as in --features={example}")


def _columns_of(values: np.ndarray, choices: Choices) -> Table:
    names = [""] * values.shape[1]
    roles = {role: pick_one(choice, names) for role, choice in choices.roles.items()}
    chosen = pick(":" if choices.features is None else choices.features, names)
    columns = [column for column in chosen if column not in roles.values()]
    if not columns:
        raise ValueError("it has no column of numbers to use as features")
    read = {role: as_role(values[:, column], role, len(values)) for role, column in roles.items()}
    return Table(values[:, columns], read.get("ids"), read.get("labels"), used=describe_use(columns, roles, names))


def _embeddings(arrays: Arrays, choices: Choices) -> Table:
    """What `mirepr embed` wrote. Its splits follow one another, unless one is chosen."""
    present = [split for split in ("train", "test") if f"x_{split}" in arrays.shapes]
    splits = [split for split in present if choices.features in (None, f"x_{split}")]
    if not splits:
        raise ValueError(
            f"its features are {' and '.join(f'x_{split}' for split in present)}, not {choices.features!r}"
        )

    def stacked(prefix: str) -> np.ndarray:
        parts = [arrays[f"{prefix}_{split}"] for split in splits]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    features, names = _as_matrix(stacked("x"), choices.categories), stacked("names")
    used, read = [f"features from {' and '.join(repr(f'x_{split}') for split in splits)}"], {}
    for role, choice in choices.roles.items():
        word = str(choice).lower().removesuffix("_train").removesuffix("_test")
        if word in ("label", "labels", "class", "classes"):
            classes = np.array([*as_text(arrays["classes"]), ""], dtype=object)
            read[role] = as_role(classes[stacked("y")], role, len(features))
        elif word == "y":
            read[role] = as_role(np.ma.masked_equal(stacked("y"), UNLABELLED), role, len(features))
        else:
            read[role] = as_role(names if word in ("name", "names") else arrays[choice], role, len(features))
        used.append(f"{role} from {choice!r}")
    keys = {"names": as_text(names)} if names.dtype.kind in "US" else {}
    return Table(features, read.get("ids"), read.get("labels"), used="; ".join(used), keys=keys, made_by=_maker(arrays))


def _as_matrix(values: np.ndarray, categories: bool) -> np.ndarray:
    matrix = values[:, None] if values.ndim == 1 else values
    if matrix.ndim != 2 or matrix.size == 0 or matrix.dtype.kind not in ("buifUS" if categories else "buif"):
        raise ValueError(
            f"features must be numbers of shape (rows, columns), got {values.dtype} of shape {values.shape}"
        )
    if not (categories or (np.isfinite(matrix.min()) and np.isfinite(matrix.max()))):
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"row {row}, column {column} (from 0) has {matrix[row, column]}, where a finite number is needed"
        )
    return matrix


def _load_tensors(path: Path) -> dict[str, np.ndarray]:
    import safetensors.torch
    import torch

    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError("it is damaged, or holds objects other than tensors, lists and numbers") from error
    named = content if isinstance(content, Mapping) else {"arr_0": content}
    return {str(name): _as_array(values) for name, values in named.items()}


def _as_array(values: Any) -> np.ndarray:
    is_text = isinstance(values, list | tuple) and any(isinstance(value, str) for value in values[:1])
    return as_text(values) if is_text else as_numpy(values)


def _load_matlab(path: Path) -> dict[str, np.ndarray]:
    from scipy import io, sparse

    try:
        content = io.loadmat(path)
    except NotImplementedError:
        raise ValueError("it is in MATLAB's version 7.3, which is HDF5: save it with -v7") from None
    except (io.matlab.MatReadError, OSError, TypeError, IndexError) as error:
        raise ValueError("it is damaged, or is not a MATLAB file") from error

    def plain(values: Any) -> np.ndarray:
        values = values.toarray() if sparse.issparse(values) else values
        if values.dtype.kind == "U":  # the rows of a character matrix are padded with spaces
            return np.char.rstrip(values)
        if values.dtype.kind == "O" and all(np.size(cell) == 1 for cell in values.flat):
            values = np.array([np.asarray(cell).item() for cell in values.flat], dtype=object).reshape(values.shape)
        # MATLAB has no arrays of one dimension.
        return values.ravel() if values.ndim == 2 and 1 in values.shape else values

    return {name: plain(values) for name, values in content.items() if not name.startswith("__")}
