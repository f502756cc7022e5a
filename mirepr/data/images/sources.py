"""Telling what kind of data a path or a name refers to."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor

from mirepr.arrays import open_arrays
from mirepr.data.builtin.shapes import draw_shapes
from mirepr.data.images.arrays import read_arrays
from mirepr.data.images.collection import ImageData
from mirepr.data.images.folders import read_folder

Source = str | os.PathLike[str] | np.ndarray | Tensor | Mapping[str, Any] | ImageData | None

BUILT_IN = "shapes"
# For each data set that torchvision downloads: its class, and the folder that it unpacks to.
_DOWNLOADS = {
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
    "mnist": ("MNIST", "MNIST/raw"),
}


def load_images(source: Source = None, *, image_size: int | None = None) -> ImageData:
    """Images from a folder, a zip, an .npz or .npy file, arrays, or a data set's name.

    The names are "cifar10", "cifar100" and "mnist", which are downloaded once, and "shapes", which is
    built in and is the default. `image_size` defaults to the images' own, up to 224.

    >>> load_images().describe()
    '4,000 training and 1,000 test images at 24 px, 10 classes'
    """
    if image_size is not None and image_size < 1:
        raise ValueError(f"image_size must be at least 1, got {image_size}")
    if isinstance(source, ImageData):
        return replace(source, image_size=image_size or source.image_size)
    if source is None:
        return read_arrays(draw_shapes(), image_size)
    if isinstance(source, np.ndarray | Tensor):
        return read_arrays({"images": source}, image_size)
    if isinstance(source, Mapping):
        return read_arrays(source, image_size)

    path = Path(source).expanduser()
    if path.exists():
        return _read_path(path, image_size)
    name = str(source).lower().replace("-", "").replace("_", "")
    if name == BUILT_IN:
        return load_images(image_size=image_size)
    if name in _DOWNLOADS:
        with download_folder(name) as folder:
            return _read_torchvision(name, folder, image_size, download=True)
    raise FileNotFoundError(f"{source} is not a file, a folder or one of {', '.join([*_DOWNLOADS, BUILT_IN])}")


def describe_source(source: Source) -> str | None:
    """A path or name that reads the same images from any working folder. Arrays have none."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return str(path.resolve() if path.exists() else source)
    return BUILT_IN if source is None else None


def _read_path(path: Path, image_size: int | None) -> ImageData:
    if path.is_dir():
        for name, (_, unpacked) in _DOWNLOADS.items():
            for root in (path, path.resolve().parent):
                if (root / unpacked).is_dir() and (root is path or path.resolve().name == Path(unpacked).parts[0]):
                    return _read_torchvision(name, root, image_size, download=False)
        return read_folder(path, image_size)
    if path.suffix.lower() == ".zip":
        return read_folder(path, image_size)
    if path.suffix.lower() in (".npz", ".npy"):
        with open_arrays(path) as arrays:
            return read_arrays(arrays, image_size)
    raise ValueError(f"cannot read {path}: images come as a folder, or as a .zip, .npz or .npy file")


@contextmanager
def download_folder(name: str) -> Iterator[Path]:
    """The folder for downloads, held against the other ranks of a run, which would all fetch `name` at once."""
    cache = Path(os.environ.get("MIREPR_DATA") or "~/.cache/mirepr").expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{name}.lock"):
        yield cache


def _read_torchvision(name: str, root: Path, image_size: int | None, *, download: bool) -> ImageData:
    from torchvision import datasets

    arrays = {}
    for split in ("train", "test"):
        try:
            # CIFAR's files are pickles. torchvision opens them only if their checksums are the official ones.
            dataset = getattr(datasets, _DOWNLOADS[name][0])(root, train=split == "train", download=download)
        except (OSError, RuntimeError) as error:
            action = f"download {name} to" if download else f"read the official {name} files in"
            raise OSError(f"cannot {action} {root}: {error}") from error
        arrays[f"x_{split}"], arrays[f"y_{split}"] = dataset.data, np.array(dataset.classes)[dataset.targets]
    return read_arrays(arrays, image_size)
