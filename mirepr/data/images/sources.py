"""Telling what kind of data a path, a name or an object is."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from mirepr.arrays import open_arrays, reading
from mirepr.data.builtin.shapes import draw_shapes
from mirepr.data.images.arrays import as_batch, find_splits, store_array
from mirepr.data.images.collection import ImageData
from mirepr.data.images.datasets import has_labels, read_dataset
from mirepr.data.images.decoding import image_suffixes
from mirepr.data.images.folders import find_images, read_folder
from mirepr.data.images.items import Items, is_instance
from mirepr.data.images.layouts import split_role
from mirepr.data.images.parts import Options, Part, assemble, choose_splits, rescaled
from mirepr.data.images.scale import as_scale
from mirepr.data.images.scanning import scan
from mirepr.data.images.split import Split
from mirepr.files import existing_paths

Source = (
    str
    | os.PathLike[str]
    | np.ndarray
    | Tensor
    | Image.Image
    | Mapping[str, Any]
    | Sequence[Any]
    | Dataset[Any]
    | ImageData
    | Split
    | None
)

BUILT_IN = "shapes"
LARGEST_IMAGE_SIZE = 4096
# For each data set that torchvision downloads: its class, and the folder that it unpacks to.
_DOWNLOADS = {
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
    "mnist": ("MNIST", "MNIST/raw"),
}


def load_images(
    source: Source = None,
    *,
    image_size: int | None = None,
    scale: Sequence[float] | None = None,
    label: str | None = None,
    channels_last: bool | None = None,
    workers: int | None = None,
) -> ImageData:
    """Check some images, say what was found, and give them as splits. They need not fit in memory.

    Args:
        source: A folder, a zip, an image file, an .npz or .npy file, or a table of paths and labels. In Python, also
            an array, a dict of arrays, a list of paths or images, a data frame, a torch or Hugging Face Dataset, or a
            dict of those under "train" and "test". The names "cifar10", "cifar100" and "mnist" are downloaded once,
            and "shapes", the default, is built in.
        image_size: The side of the square that an encoder is given. The default is the images' own, up to 224.
        scale: The raw values of black and white. By default they are measured, once for all the images.
        label: The column or key that holds the classes, if it is not named like "label".
        channels_last: Whether an array's bands come after its height and width. By default its shape decides.
        workers: How many threads or processes read files. The default is one for each core.

    >>> load_images().describe()
    '4,000 training and 1,000 test images at 24 px, 10 classes'
    """
    if image_size is not None and not 1 <= image_size <= LARGEST_IMAGE_SIZE:
        raise ValueError(f"image_size must be at least 1 and at most {LARGEST_IMAGE_SIZE:,}, got {image_size}")
    told = as_scale(scale)
    if isinstance(source, Split):
        source = ImageData(
            source, None, [str(code) for code in range(source.labels.max(initial=-1) + 1)], source.image_size
        )
    if isinstance(source, ImageData):
        data = source if told in (None, source.scale) else rescaled(source, told)
        train, *test = (replace(split, image_size=image_size or data.image_size) for split in data.splits)
        return replace(data, train=train, test=test[0] if test else None, image_size=train.image_size)

    name = str(source) if isinstance(source, str | os.PathLike) else BUILT_IN if source is None else "The data"
    paths = existing_paths([source])
    parts = read_parts(source, Options(label, channels_last, workers))
    with reading(paths[0]) if paths else nullcontext():
        data = assemble(parts, image_size, told)
    data = replace(data, paths=[*paths, *data.paths])
    data.report(name)
    return data


def load_listed(
    root: Path, names: Sequence[str] | None = None, *, scale: Sequence[float] | None = None, workers: int | None = None
) -> Split:
    """The images of a folder or a zip, with no splits or classes: those `names` in that order, or else all."""
    files = {file.name: file for file in find_images(root)}
    if missing := [name for name in names or () if name not in files]:
        raise ValueError(f"{root} has no image named {missing[0]}")
    chosen = list(files) if names is None else list(names)
    found = scan(Items([files[name] for name in chosen]), workers, skips_broken=names is None)
    return assemble([Part.of(found.store, names=np.array(chosen)[found.rows])], None, as_scale(scale)).train


def describe_source(source: Source) -> str | None:
    """A path or name that reads the same images from any working folder. Arrays and other objects have none."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return str(path.resolve() if path.exists() else source)
    return BUILT_IN if source is None else None


def read_parts(source: Any, options: Options) -> list[Part]:
    """The training images, and then any test images."""
    if source is None:
        return _read_mapping(draw_shapes(), options)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return _read_path(path, options) if path.exists() else _read_name(str(source), options)
    if isinstance(source, Mapping):
        return _read_mapping(source, options)
    if is_instance(source, "pandas", "DataFrame"):
        from mirepr.data.images.manifests import read_manifest

        return read_manifest(source, Path.cwd(), "the data frame", options)
    if isinstance(source, np.ndarray | Tensor):
        source = as_batch(source, options.channels_last)
    return [_read_images([source] if isinstance(source, Image.Image) else source, "images", options)]


def _read_images(images: Any, name: str, options: Options, *, is_ours: bool = False) -> Part:
    if is_instance(images, "pandas", "Series") or (isinstance(images, np.ndarray) and images.dtype.kind in "OU"):
        images = images.tolist()
    if isinstance(images, np.ndarray | Tensor):
        return Part.of(store_array(images, name, options.channels_last, is_ours=is_ours))
    return read_dataset(images, options)


def _read_mapping(mapping: Mapping[str, Any], options: Options, *, is_ours: bool = False) -> list[Part]:
    """Named arrays, or a source of any kind for each named split."""
    splits = find_splits(list(mapping), options.label)
    if "train" in splits:
        parts = []
        for split in choose_splits({name: keys.labels is not None for name, keys in splits.items()}):
            images, labels = splits[split]
            part = _read_images(mapping[images], images, replace(options, label=None), is_ours=is_ours)
            if labels is not None and len(given := mapping[labels]) != len(part.rows):
                raise ValueError(
                    f"{labels} must have a label for each of the {len(part.rows)} images, got {len(given)}"
                )
            parts.append(part if labels is None else replace(part, labels=given, classes=None))
        return parts
    if not is_instance(mapping, "datasets", "DatasetDict") and not any(split_role(str(key)) for key in mapping):
        raise ValueError(f"no array of images among {sorted(mapping)}: name it images, or x_train beside x_test")
    names = choose_splits({name: is_ours or has_labels(mapping[name], options) for name in mapping})
    found = [read_parts(mapping[name], options) for name in names]
    if any(len(parts) > 1 for parts in found):
        raise ValueError(f"the data under {' or '.join(names)} has splits of its own: give it alone")
    return [parts[0] for parts in found]


def _read_name(source: str, options: Options) -> list[Part]:
    name = source.lower().replace("-", "").replace("_", "")
    if name == BUILT_IN:
        return read_parts(None, options)
    if name in _DOWNLOADS:
        with download_folder(name) as folder:
            return _read_torchvision(name, folder, download=True)
    raise FileNotFoundError(f"{source} is not a file, a folder or one of {', '.join([*_DOWNLOADS, BUILT_IN])}")


def _read_path(path: Path, options: Options) -> list[Part]:
    if official := official_files(path):
        return _read_torchvision(*official, download=False)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".zip":
        return read_folder(path, options)
    if suffix in image_suffixes():
        return [read_dataset([path], options)]
    if suffix == ".npy":
        with reading(path):
            mapped = as_batch(np.load(path, mmap_mode="r", allow_pickle=False), options.channels_last)
            return [replace(_read_images(mapped, "it", options), title=path.name)]
    if suffix == ".npz":
        with open_arrays(path) as arrays:
            return [replace(part, title=path.name) for part in _read_mapping(arrays, options, is_ours=True)]

    from mirepr.data.images.manifests import read_manifest_file
    from mirepr.data.tables.frames import is_frame_file

    if is_frame_file(path):
        return read_manifest_file(path, options)
    raise ValueError(f"cannot read {path}: images come as a folder, a zip, an image, an .npz or .npy file, or a table")


def official_files(path: Path) -> tuple[str, Path] | None:
    """The name and the root of a data set that torchvision has unpacked at or in this folder."""
    for name, (_, unpacked) in _DOWNLOADS.items():
        if (path / unpacked).is_dir():
            return name, path
        if path.resolve().name == Path(unpacked).parts[0] and (path.resolve().parent / unpacked).is_dir():
            return name, path.resolve().parent
    return None


def data_folder() -> Path:
    """Where downloads are kept."""
    return Path(os.environ.get("MIREPR_DATA") or "~/.cache/mirepr").expanduser()


@contextmanager
def download_folder(name: str) -> Iterator[Path]:
    """The folder for downloads, held against the other ranks of a run, which would all fetch `name` at once."""
    cache = data_folder()
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{name}.lock"):
        yield cache


def _read_torchvision(name: str, root: Path, *, download: bool) -> list[Part]:
    from torchvision import datasets

    parts = []
    for split in ("train", "test"):
        try:
            # CIFAR's files are pickles. torchvision opens them only if their checksums are the official ones.
            dataset = getattr(datasets, _DOWNLOADS[name][0])(root, train=split == "train", download=download)
        except (OSError, RuntimeError) as error:
            action = f"download {name} to" if download else f"read the official {name} files in"
            raise OSError(f"cannot {action} {root}: {error}") from error
        store = store_array(dataset.data, name, None, is_ours=True)
        parts.append(Part.of(store, np.array(dataset.classes)[np.asarray(dataset.targets)], title=name))
    return parts
