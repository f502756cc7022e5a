"""Finding images and labels among named arrays."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from mirepr.arrays import as_numpy
from mirepr.data.images.decoding import bands_are_last
from mirepr.data.images.items import IMAGE_KEYS, LABEL_KEYS
from mirepr.data.images.store import Store, chunks

_SPLIT_WORDS = ("train", "", "test", "val", "valid", "validation", "unlabeled", "unlabelled")


class SplitKeys(NamedTuple):
    images: str
    labels: str | None


def find_splits(keys: Collection[str], label: str | None = None) -> dict[str, SplitKeys]:
    """Arrays named like images and labels, x_train and y_test, or train_images and val_labels, by split."""
    spellings = {_squeezed(key): key for key in keys}

    def find(split: str, words: Collection[str]) -> str | None:
        names = (_squeezed(name) for word in words for name in (split + word, word + split))
        return next((spellings[name] for name in names if name in spellings), None)

    found: dict[str, SplitKeys] = {}
    for split in _SPLIT_WORDS:
        if images := find(split, IMAGE_KEYS):
            found.setdefault(split or "train", SplitKeys(images, find(split, [label] if label else LABEL_KEYS)))
    if label and found and not any(each.labels for each in found.values()):
        raise ValueError(f"no array is named {label} among {sorted(keys)}")
    return found


def _squeezed(key: Any) -> str:
    return str(key).lower().replace("_", "").replace("-", "")


def store_array(values: Any, name: str, channels_last: bool | None, *, is_ours: bool = False) -> Store:
    """A batch of images. An array that `is_ours` is rearranged where it lies, and a caller's is never written to."""
    images = as_numpy(values)
    if images.ndim not in (3, 4):
        raise ValueError(f"{name} must have shape (N, H, W), (N, C, H, W) or (N, H, W, C), got {images.shape}")
    if images.ndim == 3:
        return Store.of_array(images[:, None])
    if not (bands_are_last(images.shape[1:]) if channels_last is None else channels_last):
        return Store.of_array(images)
    bands_first = images.transpose(0, 3, 1, 2)
    if not (is_ours and images.flags.c_contiguous and images.flags.writeable and images.size):
        return Store.of_array(bands_first)
    rearranged = images.reshape(bands_first.shape)
    for part in chunks(images):
        rearranged[part] = bands_first[part].copy()
    return Store.of_array(rearranged)


def as_batch(values: Any, channels_last: bool | None) -> np.ndarray:
    """An array with nothing beside it may be one image."""
    images = as_numpy(values)
    if images.ndim != 3:
        return images
    if channels_last is not None or (images.shape[2] <= 4 and images.shape[2] < images.shape[1]):
        return images[None]
    if len(images) == 3:
        raise ValueError(
            f"an array of shape {images.shape} could be one colour image or three grey ones: "
            "give images[None] for the first, or images[:, None] for the second"
        )
    return images
