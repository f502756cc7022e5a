"""Finding images and labels among named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.arrays import as_numpy
from mirepr.data.images.collection import LARGEST_DEFAULT_SIZE, UNLABELLED, ImageData, Split

IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr_0")
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")
_CHANNEL_COUNTS = (1, 2, 3, 4)


def read_arrays(arrays: Mapping[str, Any], image_size: int | None) -> ImageData:
    """Arrays named like images and labels, x_train and y_test, or train_images and val_labels."""
    train = _find_split(arrays, "train") or _find_split(arrays, "")
    if train is None:
        raise ValueError(f"no array of images among {sorted(arrays)}: name it images, or x_train beside x_test")
    test = _find_split(arrays, "test") or _find_split(arrays, "val")
    found = [part for part in (train, test) if part is not None]
    if test is not None and train[0].shape[1] != test[0].shape[1]:
        raise ValueError(f"the training images have {train[0].shape[1]} channels, the test images {test[0].shape[1]}")

    given = [labels for _, labels in found if labels is not None]
    classes = np.unique(np.concatenate(given)) if given else np.array([])
    splits = [
        Split(
            images,
            np.full(len(images), UNLABELLED) if labels is None else classes.searchsorted(labels.astype(classes.dtype)),
            np.arange(len(images)),
        )
        for images, labels in found
    ]
    size = image_size or min(*train[0].shape[2:], LARGEST_DEFAULT_SIZE)
    return ImageData(splits[0], splits[1] if test else None, [str(name) for name in classes], size)


def _find_split(arrays: Mapping[str, Any], split: str) -> tuple[Tensor, np.ndarray | None] | None:
    spellings = {key.lower().replace("_", "").replace("-", ""): key for key in arrays}

    def find(words: tuple[str, ...]) -> str | None:
        names = (name.replace("_", "") for word in words for name in (split + word, word + split))
        return next((spellings[name] for name in names if name in spellings), None)

    images_key, labels_key = find(IMAGE_KEYS), find(LABEL_KEYS)
    if images_key is None:
        return None
    images = _as_pixels(as_numpy(arrays[images_key]), images_key)
    return images, None if labels_key is None else _as_labels(as_numpy(arrays[labels_key]), labels_key, len(images))


def _as_pixels(images: np.ndarray, key: str) -> Tensor:
    shape = images.shape
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and shape[3] in _CHANNEL_COUNTS:
        images = images.transpose(0, 3, 1, 2)
    elif images.ndim != 4 or shape[1] > min(shape[2:]):
        raise ValueError(f"{key} must have shape (N, H, W), (N, C, H, W) or (N, H, W, C ≤ 4), got {shape}")
    if images.size == 0 or images.dtype.kind not in "buif":
        raise ValueError(f"{key} must hold pixel values, got shape {shape} and type {images.dtype}")

    low, high = float(images.min()), float(images.max())
    # Floats just above 1 are neither 0 to 1 nor 0 to 255, and rounding them would leave almost nothing.
    if not (low >= 0 and high <= 255) or (images.dtype.kind == "f" and 1.01 < high < 8 and (images % 1).any()):
        raise ValueError(f"{key} must hold pixels from 0 to 1 or from 0 to 255, got {low:g} to {high:g}")
    scale = 255 if high <= 1.01 else 1
    if images.dtype == np.uint8 and scale == 1:
        return torch.from_numpy(np.require(images, requirements=["C", "W"]))
    pixels = np.empty(images.shape, dtype=np.uint8)
    for start in range(0, len(images), 1024):
        pixels[start : start + 1024] = (images[start : start + 1024] * np.float32(scale)).round().clip(0, 255)
    return torch.from_numpy(pixels)


def _as_labels(labels: np.ndarray, key: str, count: int) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise ValueError(f"{key} must have one label for each of the {count} images, got shape {labels.shape}")
    if labels.dtype.kind == "f":
        if (fractional := np.flatnonzero(labels % 1 != 0)).size:
            raise ValueError(f"{key} must hold classes, but row {fractional[0]} is {labels[fractional[0]]}")
        return labels.astype(np.int64)
    return labels.astype(str) if labels.dtype.kind in "SO" else labels
