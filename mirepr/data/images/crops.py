"""Crops of large images, which are decoded once where they fit in memory."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.filling import shared_array
from mirepr.data.images.preprocessing import as_tensor
from mirepr.data.images.split import Split
from mirepr.data.images.workers import memory_for_images


class Decoded:
    """Some images, shrunk if their sides are well over `at_least`. As many as fit are kept, for all the workers."""

    def __init__(self, images: Split, at_least: int | None) -> None:
        self._store, self._rows, self._at_least = images.store, images.rows, at_least
        shapes = images.shapes
        shorter = shapes.min(1, keepdims=True)
        is_shrunk = shorter >= 1.5 * (at_least or np.inf)
        self._shapes = np.where(is_shrunk, np.round(shapes * (at_least or 1) / shorter), shapes).astype(np.int64)

        dtype = images.store.pixel_type
        is_worth_keeping = is_shrunk[:, 0] | (images.store.held is None)
        sizes = images.channels * self._shapes.prod(1) * is_worth_keeping
        sizes[sizes.cumsum() * dtype.itemsize > memory_for_images()] = 0
        self._starts = np.append(0, sizes.cumsum())
        self._kept = shared_array((self._starts[-1],), dtype)
        self._is_kept = shared_array((len(images),), np.dtype(bool))

    def __getitem__(self, row: int) -> Tensor:
        """Of shape (bands, height, width). It must not be written to."""
        height, width = self._shapes[row].tolist()
        place = self._kept[self._starts[row] : self._starts[row + 1]]
        if not self._is_kept[row]:
            image = as_tensor(self._store.pixels(self._rows[row], self._at_least))
            image = image if image.shape[1:] == (height, width) else _resized(image, height, width)
            if not len(place):
                return image
            place.reshape(height, width, -1)[:] = image.permute(1, 2, 0).numpy()
            self._is_kept[row] = True
        return torch.from_numpy(place.reshape(height, width, -1).transpose(2, 0, 1))


def box_shares(augment: BatchAugment, draws: Tensor, shapes: np.ndarray) -> np.ndarray:
    """`BatchAugment.boxes` of shape (views, images, 4), in shares of the sides, which still hold for a shrunk image."""
    sides = torch.tensor(shapes, dtype=torch.float32).repeat(len(draws), 1)
    spans = torch.stack(augment.boxes(draws.flatten(0, 1), *sides.split(1, dim=1)), dim=1)
    return (spans / sides.repeat_interleave(2, dim=1)).view(len(draws), -1, 4).numpy()


def crop_into(out: Tensor, images: list[Tensor], boxes: np.ndarray) -> Tensor:
    """One view of each image. Its box is rounded to whole pixels."""
    size = out.shape[-1]
    for image, (top, height, left, width), crop in zip(images, boxes.tolist(), out, strict=True):
        region = image[:, _span(top, height, image.shape[1]), _span(left, width, image.shape[2])]
        resized = _resized(region, size, size)
        flips = [axis for axis, extent in ((1, height), (2, width)) if extent < 0]
        crop.copy_(resized.flip(flips) if flips else resized)
    return out


def _resized(image: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def _span(start: float, extent: float, length: int) -> slice:
    count = max(1, round(abs(extent) * length))
    first = min(max(0, round(min(start, start + extent) * length)), length - count)
    return slice(first, first + count)
