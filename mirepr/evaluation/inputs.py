"""Checks on the arrays that evaluators are given."""

from typing import Any

import numpy as np

from mirepr.data.arrays import as_numpy


def as_features(values: Any, name: str) -> np.ndarray:
    """Finite float32 rows. They may share the caller's memory, so they must not be written to."""
    array = as_numpy(values)
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"{name} must have shape (rows, features), got {array.shape}")
    if array.dtype.kind not in "buif":
        raise ValueError(f"{name} must hold numbers, got {array.dtype}")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, dtype=np.float32)
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        raise ValueError(f"{name} has NaN or infinity in row {np.argmin(np.isfinite(array).all(1))}")
    return array


def check_same_width(**arrays: np.ndarray) -> None:
    if len({array.shape[1] for array in arrays.values()}) > 1:
        shapes = " and ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the widths differ: {shapes}")


def as_codes(**labelled: tuple[Any, int]) -> list[np.ndarray]:
    """Several sets of labels, each with its expected length, as integers that are equal where they are."""
    arrays = []
    for name, (values, rows) in labelled.items():
        array = as_numpy(values)
        if array.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"{name} must have one value for each of {rows} rows, got shape {array.shape}")
        array = array.reshape(rows)
        if array.dtype.kind in "fO" and (missing := np.flatnonzero((array != array) | np.equal(array, None))).size:  # type: ignore[call-overload]
            raise ValueError(f"{name} has no value in row {missing[0]}")
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
        arrays.append(array.astype(str) if array.dtype.kind == "S" else array)
    if len({array.dtype.kind == "U" for array in arrays}) > 1:
        raise ValueError(f"{' and '.join(labelled)} must be all text or all numbers")
    codes = np.unique(np.concatenate(arrays), return_inverse=True)[1]
    return np.split(codes, np.cumsum([len(array) for array in arrays[:-1]]))


def unit_rows(features: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features, dtype=np.float64))
    return features / np.where(lengths > 0, lengths, 1).astype(np.float32)[:, None]
