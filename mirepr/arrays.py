"""Taking in arrays, from callers and from NumPy's files."""

import csv
import hashlib
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np


def as_numpy(values: Any) -> np.ndarray:
    """Any array, list or tensor, sharing its memory where that is possible."""
    torch = sys.modules.get("torch")  # only a caller who has imported it can hold a tensor
    if torch is not None and isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def as_features(values: Any, name: str, *, keep_float64: bool = False) -> np.ndarray:
    """Finite float32 rows. They may share the caller's memory, so they must not be written to."""
    array = as_numpy(values)
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"{name} must have shape (rows, features), got {array.shape}")
    if array.dtype.kind not in "buif":
        raise ValueError(f"{name} must hold numbers, got {array.dtype}")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(
            array, dtype=np.float64 if keep_float64 and array.dtype == np.float64 else np.float32
        )
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        raise ValueError(f"{name} has NaN or infinity in row {np.argmin(np.isfinite(array).all(1))}")
    return array


def check_same_width(**arrays: np.ndarray) -> None:
    if len({array.shape[1] for array in arrays.values()}) > 1:
        shapes = " and ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the widths differ: {shapes}")


def fingerprint(*arrays: Any) -> str:
    """A short hash of the arrays' contents."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def row_lengths(features: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", features, features, dtype=np.float64))


def unit_rows(features: np.ndarray) -> np.ndarray:
    lengths = row_lengths(features)
    return features / np.where(lengths > 0, lengths, 1).astype(np.float32)[:, None]


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Puts the file's name on an error that is raised in the block."""
    try:
        yield
    except UnicodeError as error:
        advice = "name the right one, as in --encoding=cp1251"
        raise ValueError(f"cannot read {path}: it is not text in the encoding that was tried: {advice}") from error
    except (ValueError, EOFError, RecursionError, csv.Error, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        if str(error).startswith("cannot read "):
            raise
        reason = "it is not a NumPy file of plain arrays" if "pickle" in str(error) else error
        raise ValueError(f"cannot read {path}: {reason}") from error
    except OSError as error:
        if str(error).startswith("cannot "):
            raise
        cause = error.strerror or ("there is no such file" if isinstance(error, FileNotFoundError) else error)
        raise type(error)(f"cannot read {path}: {cause}") from error


@contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, np.ndarray]]:
    """An .npz file's arrays, each read when it is asked for, or an .npy file's one, inside `reading`."""
    with reading(path), path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        yield {"arr_0": content} if isinstance(content, np.ndarray) else content


def array_shapes(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """The shape and type of each of `open_arrays`' arrays, without reading an .npz file's."""
    if not isinstance(arrays, np.lib.npyio.NpzFile):
        return {name: (array.shape, array.dtype) for name, array in arrays.items()}
    found, archive = {}, cast(zipfile.ZipFile, arrays.zip)
    for member in (member for member in archive.namelist() if member.endswith(".npy")):
        with archive.open(member) as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read_header(file)
        found[member.removesuffix(".npy")] = (shape, dtype)
    return found
