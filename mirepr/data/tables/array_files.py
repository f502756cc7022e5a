"""Tables from files of named arrays: NumPy's, PyTorch's, safetensors and MATLAB's."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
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
            yield _of_numpy(arrays)
        return
    path.stat()  # these libraries' errors for a missing file give no cause
    yield {".mat": _open_matlab, ".safetensors": _open_safetensors}.get(suffix, _open_pickle)(path)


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
    beside = [key for key in names if key in arrays.texts or is_id_name(key)]
    beside = [key for key in beside if key not in (name, *roles.values()) and arrays.shapes[key] == features.shape[:1]]
    used = [f"features from {'the array' if len(names) == 1 else repr(name)}"]
    return Table(
        features,
        ids=read.get("ids"),
        labels=read.get("labels"),
        used="; ".join(used + [f"{role} from {key!r}" for role, key in roles.items()]),
        keys={key: arrays[key] for key in beside},
        made_by=_maker(arrays),
    )


def as_role(values: Any, role: str, rows: int) -> np.ndarray:
    """Ids or labels as text, so that those from an array equal the same ones from a CSV file."""
    return as_keys(values, role, rows, allow_missing=role == "labels").text()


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


def _of_numpy(arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Arrays of objects would have to be unpickled. They get no shape, so that nothing takes them by default."""
    headers = array_shapes(arrays)

    def load(name: str) -> np.ndarray:
        if headers[name][1].hasobject:
            raise ValueError(f"its array {name!r} holds Python objects: save numbers, or text from .astype(str)")
        return arrays[name]

    shapes = {name: () if dtype.hasobject else shape for name, (shape, dtype) in headers.items()}
    return Arrays(shapes, load, tuple(name for name, (_, dtype) in headers.items() if dtype.kind in "US"))


def _open_safetensors(path: Path) -> Arrays:
    from safetensors import SafetensorError, safe_open

    try:
        file = safe_open(path, "np")
    except SafetensorError as error:
        raise ValueError("it is damaged, or is not a safetensors file") from error

    def load(name: str) -> np.ndarray:
        is_numpy_type = not file.get_slice(name).get_dtype().startswith(("BF", "F8"))
        return as_numpy((file if is_numpy_type else safe_open(path, "pt")).get_tensor(name))

    names = file.keys()
    return Arrays({name: tuple(file.get_slice(name).get_shape()) for name in names}, load)


def _open_pickle(path: Path) -> Arrays:
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise ValueError("it is damaged, or holds objects other than tensors, lists and numbers") from error
    named = {str(name): x for name, x in (content if isinstance(content, Mapping) else {"arr_0": content}).items()}
    texts = tuple(name for name, x in named.items() if isinstance(x, list | tuple) and x and isinstance(x[0], str))
    arrays = {}
    for name, values in named.items():
        with suppress(ValueError):  # lists of uneven lengths, which are no array
            arrays[name] = as_text(values) if name in texts else as_numpy(values)
    # A copy, since the mapped file may be replaced while the table is in use.
    return Arrays({name: x.shape for name, x in arrays.items()}, lambda name: arrays[name].copy(), texts)


def _open_matlab(path: Path) -> Arrays:
    from scipy import io, sparse

    def read(function: Callable[..., Any], **options: Any) -> Any:
        try:
            return function(path, **options)
        except NotImplementedError:
            raise ValueError("it is in MATLAB's version 7.3, which is HDF5: save it with -v7") from None
        except (io.matlab.MatReadError, OSError, TypeError, IndexError) as error:
            raise ValueError("it is damaged, or is not a MATLAB file") from error

    def load(name: str) -> np.ndarray:
        values = read(io.loadmat, variable_names=[name])[name]
        values = values.toarray() if sparse.issparse(values) else values
        if values.dtype.kind == "U":  # the rows of a character matrix are padded with spaces
            values = np.char.rstrip(values)
        elif values.dtype.kind == "O" and all(np.size(cell) == 1 for cell in values.flat):
            values = np.array([np.asarray(cell).item() for cell in values.flat], dtype=object)
        return values.ravel() if len(shapes[name]) == 1 else values

    found = read(io.whosmat)
    # MATLAB has no arrays of one dimension.
    shapes = {name: (max(shape),) if len(shape) == 2 and 1 in shape else shape for name, shape, _ in found}
    return Arrays(shapes, load, tuple(name for name, _, kind in found if kind in ("char", "cell")))
