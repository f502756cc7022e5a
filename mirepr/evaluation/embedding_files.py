"""Embeddings as .npz files."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from mirepr.arrays import open_arrays
from mirepr.data import UNLABELLED, ImageData
from mirepr.data.splits import TEST_SHARE, hold_out
from mirepr.evaluation.embedding import embed
from mirepr.files import atomic_write, check_format_version

FORMAT_VERSION = 1


def save_embeddings(encoder: nn.Module, data: ImageData, path: Path, workers: int | None = None) -> dict[str, int]:
    """Writes `classes`, and `x_`, `y_` and `names_` arrays for train and for any test split. Returns their sizes."""
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "classes": np.array(data.classes, dtype=str)}
    sizes = {}
    with atomic_write(path) as file:  # opened first, so that a path that cannot be written fails at once
        for name, split in (("train", data.train), ("test", data.test)):
            if split is not None:
                features = embed(encoder, split, workers=workers)
                arrays |= {f"x_{name}": features, f"y_{name}": split.labels, f"names_{name}": split.names}
                sizes[f"{name}_images"], sizes["features"] = features.shape
        np.savez(file, **arrays)
    return sizes


def load_labelled_embeddings(path: Path) -> list[np.ndarray]:
    """The four arrays that a probe takes. With no labelled test rows, part of each class is held out."""
    with open_arrays(path) as arrays:
        is_ours = "format_version" in arrays
        if is_ours:
            check_format_version(int(arrays["format_version"]), FORMAT_VERSION, path)
        splits = {}
        for name in ("train", "test"):
            if f"x_{name}" in arrays and f"y_{name}" in arrays:
                x, y = arrays[f"x_{name}"], arrays[f"y_{name}"]
                x, y = (x[y != UNLABELLED], y[y != UNLABELLED]) if is_ours else (x, y)
                splits[name] = [x, y] if len(y) else []
        if not splits.get("train"):
            raise ValueError(f"probes need labelled rows in x_train and y_train, and it has {sorted(arrays)}")
        if splits.get("test"):
            return splits["train"] + splits["test"]
        x, y = splits["train"]
        if y.shape != x.shape[:1]:
            raise ValueError(f"y_train must have one label for each row of x_train, got {y.shape} and {x.shape}")
    held = hold_out(y, TEST_SHARE, seed=0)
    return [x[~held], y[~held], x[held], y[held]]
