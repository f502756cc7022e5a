"""Crops of large images, which are decoded once where they fit in memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import tee

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirepr.data.images.preprocessing import as_tensor
from mirepr.data.images.store import Store
from mirepr.data.images.workers import Workers, memory_for_images


class Decoded:
    """A store's images, shrunk if their sides are over twice `at_least`. As many are kept as fit in memory."""

    def __init__(self, store: Store, at_least: int | None, workers: int | None) -> None:
        self._workers = Workers(partial(_decode_each, store, at_least), workers, runs_user_code=store.runs_user_code)
        self._kept: dict[int, np.ndarray] = {}
        self._room = memory_for_images()

    def map(self, jobs: Iterable[np.ndarray], ahead: int = 0) -> Iterator[list[np.ndarray]]:
        """The images at each job's rows."""
        jobs, again = tee(jobs)
        missing = ([row for row in rows.tolist() if row not in self._kept] for rows in again)
        for rows, read in zip(jobs, self._workers.map(missing, ahead), strict=True):
            for row, image in read.items():
                if image.nbytes <= self._room:
                    self._kept[row] = image
                    self._room -= image.nbytes
            yield [read[row] if row in read else self._kept[row] for row in rows.tolist()]

    def close(self) -> None:
        self._workers.close()


def _decode_each(store: Store, at_least: int | None, rows: list[int]) -> dict[int, np.ndarray]:
    with store.isolated():
        return {row: _shrunk(store.pixels(row, at_least), at_least) for row in rows}


def _shrunk(image: np.ndarray, at_least: int | None) -> np.ndarray:
    shorter = min(image.shape[1:])
    if at_least is None or shorter < 2 * at_least:
        return image
    height, width = (round(side * at_least / shorter) for side in image.shape[1:])
    return _resized(as_tensor(image), height, width).numpy()


def _resized(image: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def crop_each(job: tuple[list[np.ndarray], np.ndarray], size: int) -> Tensor:
    """Crops of shape (views, images, bands, size, size), for boxes of shape (views, images, 4).

    A box is as `BatchAugment.boxes` gives it, in shares of the image's sides. It is rounded to whole pixels.
    """
    images, boxes = job
    crops = np.empty((len(boxes), len(images), len(images[0]), size, size), images[0].dtype)
    for index, image in enumerate(images):
        pixels = as_tensor(image)
        for view, (top, height, left, width) in enumerate(boxes[:, index].tolist()):
            region = pixels[:, _span(top, height, image.shape[1]), _span(left, width, image.shape[2])]
            crop = _resized(region, size, size).numpy()
            crops[view, index] = crop[:, :: 1 if height > 0 else -1, :: 1 if width > 0 else -1]
    return torch.from_numpy(crops)


def _span(start: float, extent: float, length: int) -> slice:
    count = max(1, round(abs(extent) * length))
    first = min(max(0, round(min(start, start + extent) * length)), length - count)
    return slice(first, first + count)
