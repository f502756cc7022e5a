"""The splits, fingerprint and views that runs of format version 1 had, so that those runs resume exactly."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mirepr.arrays import as_numpy, fingerprint, open_arrays
from mirepr.data.images.arrays import find_splits
from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.collection import LARGEST_DEFAULT_SIZE, ImageData
from mirepr.data.images.folders import list_files
from mirepr.data.images.items import Items
from mirepr.data.images.layouts import folder_key
from mirepr.data.images.scale import EIGHT_BIT, UNIT, PixelScale
from mirepr.data.images.scanning import scan
from mirepr.data.images.sources import load_images, official_files
from mirepr.data.images.split import Split
from mirepr.data.images.store import Store
from mirepr.data.keys import UNLABELLED
from mirepr.data.splits import TEST_SHARE, hold_out
from mirepr.messages import silenced

_SUFFIXES = tuple(f".{x}" for x in "avif bmp gif jfif jpeg jpg pgm png ppm tif tiff webp".split())  # noqa: SIM905
_FOLDERS = (("train", "training"), ("test", "testing", "val", "valid", "validation"), ("unlabeled", "unlabelled"))


def released_data(source: Any, image_size: int | None, validation: float | None) -> tuple[ImageData, str]:
    """The data, divided as such a run divided it, and the `data_fingerprint` that the run stored."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and (path.is_dir() or path.suffix.lower() == ".zip") and not official_files(path):
        data = _read_folder(path, image_size)
    else:
        with silenced():
            data = load_images(source, image_size=image_size, scale=EIGHT_BIT)
        data = _with_every_label(data, path if path and path.suffix.lower() == ".npz" else source)
        data = _with_splits(data, [_in_memory(split) for split in data.splits])

    if validation is not None or not _can_be_probed(data):
        known = np.flatnonzero(data.train.labels != UNLABELLED)
        held = known[hold_out(data.train.labels[known], validation or TEST_SHARE, seed=0)]
        kept = np.setdiff1d(np.arange(len(data.train)), held)
        divided = _with_splits(data, [data.train.select(kept), data.train.select(held)])
        data = divided if _can_be_probed(divided) else data

    def contents(split: Split) -> Any:
        names = "\n".join(map(ascii, split.names.tolist())).encode()
        return split.images if split.store.always_stacked else np.frombuffer(names, np.uint8)

    return data, fingerprint(*(part for split in data.splits for part in (contents(replace(split)), split.labels)))


def released_augment(
    data: ImageData, view_size: int | None, min_scale: float | None, color_strength: float | None, flip: bool
) -> "BatchAugment | _FileViews":
    """The transform of such a run, for the data that `released_data` gave."""
    is_held = data.train.store.always_stacked
    default_scale, default_strength = (0.2, 0.5) if is_held else (0.08, 1.0)
    augment = BatchAugment(
        view_size or data.image_size,
        min_scale=default_scale if min_scale is None else min_scale,
        color_strength=default_strength if color_strength is None else color_strength,
        flip_probability=0.5 * flip,
    )
    return augment if is_held else _FileViews(augment)


class _FileViews:
    def __init__(self, augment: BatchAugment) -> None:
        from lightly.transforms import SimCLRViewTransform

        self.at_least = round(augment.size / augment.min_scale**0.5)
        self._transform = SimCLRViewTransform(
            augment.size,
            cj_strength=augment.color_strength,
            min_scale=augment.min_scale,
            hf_prob=augment.flip_probability,
            normalize=None,
        )

    def __call__(self, image: Image.Image) -> Tensor:
        return self._transform(image).mul_(255).round_().to(torch.uint8)


def _can_be_probed(data: ImageData) -> bool:
    return len(np.setdiff1d(data.train.labels, [UNLABELLED])) > 1 and data.test is not None and data.test.is_labelled


def _with_splits(data: ImageData, splits: list[Split]) -> ImageData:
    return replace(data, train=splits[0], test=splits[1] if splits[1:] else None)


def _in_memory(split: Split) -> Split:
    pixels = replace(split).images.numpy()
    pixels = pixels if pixels.dtype == np.uint8 else (pixels * 255).round().astype(np.uint8)
    return replace(split, store=replace(Store.of_array(pixels), always_stacked=True), rows=np.arange(len(split)))


def _with_every_label(data: ImageData, source: Any) -> ImageData:
    """In an array, −1 and "nan" were classes."""
    with open_arrays(source) if isinstance(source, Path) else nullcontext(source) as arrays:
        found = find_splits(list(arrays)) if isinstance(arrays, Mapping) else {}
        keys = [found[name].labels for name in ("train", "test", "val") if name in found][:2]
        given = {index: as_numpy(arrays[key]) for index, key in enumerate(keys) if key is not None}
    if not given or any(labels.size != len(labels) or labels.dtype.kind in "SO" for labels in given.values()):
        return data
    classes = np.unique(np.concatenate([labels.ravel() for labels in given.values()]))
    splits = data.splits
    for index, labels in given.items():
        splits[index] = replace(splits[index], labels=classes.searchsorted(labels.ravel()))
    return replace(_with_splits(data, splits), classes=[str(name) for name in classes])


def _read_folder(root: Path, image_size: int | None) -> ImageData:
    loose, zipped = ([file for file in each if file.name.lower().endswith(_SUFFIXES)] for each in list_files(root))
    files = sorted(loose or zipped, key=lambda file: file.name)
    paths = [[folder_key(part) for part in file.name.split("/")[:-1]] for file in files]
    shared = len(os.path.commonprefix(paths))  # noqa: RUF071
    paths = [[*path[shared:], "", ""] for path in paths]
    tops = {path[0] for path in paths}
    train, test, unlabelled = (next((name for name in names if name in tops), None) for names in _FOLDERS)

    def inside(top: str | None) -> list[tuple[int, str]]:
        return [(row, path[1]) for row, path in enumerate(paths) if path[0] == top]

    parts = [[(row, path[0]) for row, path in enumerate(paths)]]
    if train and (test or unlabelled or all(label for _, label in inside(train))):
        parts = [inside(train) + [(row, "") for row, _ in inside(unlabelled)], inside(test)]
    rows, keys = zip(*(entry for part in parts for entry in part), strict=True)
    classes = sorted(set(keys) - {""})
    index = {key: label for label, key in enumerate(classes)}
    store = scan(Items([files[row] for row in rows]), None).store
    store = store.with_scale(
        EIGHT_BIT if store.values.is_uint8 else UNIT if store.values.is_float else PixelScale(0, 65535)
    )

    count, sides = len(parts[0]), store.shapes.min(1)
    size = image_size or min(int(np.median(sides[: count : max(1, count // 200)])), LARGEST_DEFAULT_SIZE)
    labels, names = np.array([index.get(key, UNLABELLED) for key in keys]), np.array([files[row].name for row in rows])
    whole = Split(store, np.arange(len(rows)), labels, names, size)
    side = min(int(sides.max()), size)
    if side <= 96 and len(rows) * 3 * side**2 <= 4 * 2**30:
        whole = _in_memory(whole)
    test_split = whole.select(slice(count, None)) if len(rows) > count else None
    return ImageData(whole.select(slice(count)), test_split, classes, size, paths=[root])
