"""Crops of large images, which are decoded once where they fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.preprocessing import as_tensor
from mirepr.data.images.store import Store
from mirepr.data.images.workers import Workers, memory_for_images


class Decoded:
    """A store's images, shrunk if their sides are well over `at_least`. As many are kept as fit in memory."""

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
                if row not in self._kept and image.nbytes <= self._room:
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
    if at_least is None or shorter < 1.5 * at_least:
        return image
    height, width = (round(side * at_least / shorter) for side in image.shape[1:])
    return _resized(as_tensor(image), height, width).numpy()


def _resized(image: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(image[None], (height, width), mode="bilinear", antialias=True)[0]


def box_shares(augment: BatchAugment, draws: Tensor, shapes: np.ndarray) -> np.ndarray:
    """`BatchAugment.boxes` of shape (views, images, 4), in shares of the sides, which still hold for a shrunk image."""
    sides = torch.tensor(shapes, dtype=torch.float32).repeat(len(draws), 1)
    spans = torch.stack(augment.boxes(draws.flatten(0, 1), *sides.split(1, dim=1)), dim=1)
    return (spans / sides.repeat_interleave(2, dim=1)).view(len(draws), -1, 4).numpy()


class CropJob(NamedTuple):
    """A few images. The boxes, the draws and `out` each have a row for each view, and a column for each image."""

    images: list[np.ndarray]
    boxes: np.ndarray
    draws: Tensor
    finish: Callable[..., Tensor] | None  # the steps after the crop, if they are to be done here
    out: Tensor


def do_crop_job(job: CropJob) -> None:
    """Boxes are rounded to whole pixels."""
    size, images = job.out.shape[-1], [as_tensor(image) for image in job.images]
    for boxes, draws, out in zip(job.boxes, job.draws, job.out, strict=True):
        crops = out if job.finish is None else torch.empty(out.shape)
        for image, (top, height, left, width), crop in zip(images, boxes.tolist(), crops, strict=True):
            region = image[:, _span(top, height, image.shape[1]), _span(left, width, image.shape[2])]
            resized, flips = _resized(region, size, size), [axis for axis, x in ((1, height), (2, width)) if x < 0]
            crop.copy_(resized.flip(flips) if flips else resized)
        if job.finish is not None:
            job.finish(crops, draws, out=out)


def _span(start: float, extent: float, length: int) -> slice:
    count = max(1, round(abs(extent) * length))
    first = min(max(0, round(min(start, start + extent) * length)), length - count)
    return slice(first, first + count)
