"""Reading lists of images, torch Datasets and Hugging Face Datasets."""

import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from mirepr.data.images.items import IMAGE_KEYS, LABEL_KEYS, Items, find_key, is_instance
from mirepr.data.images.parts import Options, Part
from mirepr.data.images.scanning import scan
from mirepr.data.keys import UNLABELLED, is_continuous
from mirepr.messages import tell

_ITEMS_READ_TWICE = 8


def read_dataset(dataset: Any, options: Options) -> Part:
    """Anything with a length whose items can be taken by index."""
    if isinstance(dataset, DataLoader):
        raise TypeError("a DataLoader cannot be read by index: give its .dataset")
    is_stream = isinstance(dataset, IterableDataset) or is_instance(dataset, "datasets", "IterableDataset")
    if is_stream or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"cannot read images from a {type(dataset).__name__}: give a path, an array, a list, or a Dataset that has "
            "a length and is read by index"
        )
    if is_instance(dataset, "datasets", "Dataset"):
        return _read_hugging_face(dataset, options)
    if isinstance(dataset, list | tuple):
        return _read_list(dataset, options)

    part = _read_items(Items(dataset, True, options.label, options.channels_last), options)
    inner = dataset
    while isinstance(inner, Subset):
        inner = inner.dataset
    # A target_transform may give the numbers another meaning.
    classes = None if getattr(inner, "target_transform", None) else getattr(inner, "classes", None)
    return replace(_with_classes(part, classes), title=type(inner).__name__, paths=_root_of(inner))


def has_labels(dataset: Any, options: Options) -> bool:
    """Whether a split seems to be labelled, by its first item."""
    if is_instance(dataset, "datasets", "Dataset"):
        key = _label_column(dataset, options.label)
        return key is not None and dataset.with_format(None).select_columns(key)[0][key] not in (None, UNLABELLED)
    return True


def _label_column(dataset: Any, wanted: str | None) -> str | None:
    of_classes = [name for name, feature in dataset.features.items() if is_instance(feature, "datasets", "ClassLabel")]
    return find_key(dataset.column_names, [wanted] if wanted else [*LABEL_KEYS, *of_classes])


def _root_of(dataset: Any) -> list[Path]:
    root = getattr(dataset, "root", None)
    return [Path(root)] if isinstance(root, str | os.PathLike) else []


def _read_list(items: list[Any] | tuple[Any, ...], options: Options) -> Part:
    part = _read_items(Items(list(items), False, options.label, options.channels_last), options)
    files = [item[0] if isinstance(item, tuple) else item for item in items]
    if not all(isinstance(file, str | os.PathLike) for file in files):
        return part
    return replace(part, names=np.array([os.fspath(file) for file in files]), paths=[*map(Path, files)])


def _read_hugging_face(dataset: Any, options: Options) -> Part:
    library, features = sys.modules["datasets"], dataset.features
    image_columns = [name for name, feature in features.items() if isinstance(feature, library.Image)]
    image = find_key(image_columns or list(features), IMAGE_KEYS) or next(iter(image_columns), None)
    label = _label_column(dataset, options.label)
    if options.label and label is None:
        raise ValueError(f"the Dataset has no column named {options.label} among {list(features)}")

    if dataset.format["type"] == "custom":  # the user's own transform decides what an item is
        items = Items(dataset, True, None, options.channels_last)
    elif image is None:
        raise ValueError(f"the Dataset has no column of images among {list(features)}")
    else:
        columns = {image: "image"} | ({label: "label"} if label else {})
        plain = dataset.with_format(None).select_columns(list(columns)).rename_columns(columns)
        # Undecoded, its images are read as files are: at full depth, and at a reduced size where that will do.
        plain = plain.cast_column("image", library.Image(decode=False)) if image_columns else plain
        items = Items(plain, False, None, options.channels_last)
    classes = getattr(features.get(label), "names", None)
    return replace(_with_classes(_read_items(items, options), classes), title=dataset.info.dataset_name or "")


def _read_items(items: Items, options: Options) -> Part:
    found = scan(items, options.workers)
    if items.runs_user_code and _is_random(items):
        warnings.warn(
            "this Dataset gives another image each time that an item is read. Each item is read with one fixed seed, "
            "so those changes do not vary. Give plain images, and the random changes as transform=",
            stacklevel=2,
        )
    labels = found.labels
    if any(label is ... for label in labels) or is_continuous(labels):
        tell("The targets in this data are not classes, so its images count as unlabelled.")
        return Part.of(found.store)
    return Part.of(found.store, np.array(labels, dtype=object) if any(x is not None for x in labels) else None)


def _is_random(items: Items) -> bool:
    with items.isolated():
        rows = range(min(_ITEMS_READ_TWICE, len(items)))
        return any(not np.array_equal(items.read(row), items.read(row, seed=row + 1)) for row in rows)


def _with_classes(part: Part, classes: Any) -> Part:
    """The data set's own names for its classes, if its labels are indices into them."""
    if part.labels is None or not isinstance(classes, list | tuple | np.ndarray):
        return part
    labels = [UNLABELLED if label is None else label for label in part.labels]
    if not all(isinstance(label, int) and UNLABELLED <= label < len(classes) for label in labels):
        return part
    return replace(part, labels=np.array(labels), classes=[str(name) for name in classes])
