"""A collection of images, whether they are in an array, in files or in a Dataset."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mirepr.data.images.preprocessing import (
    Preprocessing,
    as_floats,
    as_picture,
    as_tensor,
    central_squares,
    check_channels,
    fit_square,
    with_channels,
)
from mirepr.data.images.scale import EIGHT_BIT, UNIT, PixelScale
from mirepr.data.images.store import Store
from mirepr.data.images.workers import Workers, total_memory
from mirepr.data.keys import UNLABELLED

# Pictures up to this side are cut to a square at their own size, and enlarged as floats.
_SMALL_SIDE = 96
# With plain preprocessing, a large JPEG may be decoded at a reduced size, down to this side.
_DECODED_SIDE = 512
_IMAGES_PER_JOB = 16


@dataclass(frozen=True, eq=False)
class Split:
    """Some images with their labels, as `load_images` gives them. Selecting rows copies no pixels.

    Attributes:
        labels: Each image's index into the data set's classes, or -1 if it has no label.
        names: Each image's file, or its row in the source.
        image_size: The side of the square that an encoder is given.

    >>> from mirepr.data import load_images
    >>> split = load_images("shapes").test.select(np.arange(100))
    >>> [tuple(batch.shape) for batch in split.batches(16, batch_size=64)]
    [(64, 3, 16, 16), (36, 3, 16, 16)]
    """

    store: Store = field(repr=False)
    rows: np.ndarray = field(repr=False)  # of the store
    labels: np.ndarray
    names: np.ndarray
    image_size: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def channels(self) -> int:
        return self.store.channels

    @property
    def scale(self) -> PixelScale:
        """What to store with an encoder that is trained on these images."""
        return EIGHT_BIT if self.store.scale == UNIT else self.store.scale

    @property
    def shapes(self) -> np.ndarray:
        """Each image's height and width."""
        return self.store.shapes[self.rows]

    @property
    def digests(self) -> np.ndarray:
        """A number for each image, which is equal for copies."""
        return self.store.digests[self.rows]

    @property
    def is_labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).any())

    def select(self, rows: Any) -> Self:
        """The images at these rows, which are indices, a slice or a mask."""
        return replace(self, rows=self.rows[rows], labels=self.labels[rows], names=self.names[rows])

    def labelled(self) -> Self:
        known = self.labels != UNLABELLED
        return self if known.all() else self.select(known)

    @cached_property
    def images(self) -> Tensor:
        """All the pixels, of shape (N, C, H, W): uint8, or floats from 0 to 1 for data of over 8 bits.

        Files, and images of unequal sizes, are cut to their central square. `batches` needs far less memory.
        """
        store = self.store
        side = self._square_side(self.image_size)
        is_whole = self._are_used_whole(side)
        if is_whole and store.held is not None:
            is_run = len(self) > 0 and (np.diff(self.rows) == 1).all()
            raw = store.held[self.rows[0] : self.rows[-1] + 1] if is_run else store.held[self.rows]
            return torch.from_numpy(np.require(store.to_pixels(raw), requirements=["C", "W"]))

        shape = (len(self), self.channels, *(store.shapes[0] if is_whole else (side, side)))
        if np.prod(shape, dtype=float) * store.pixel_type.itemsize > total_memory():
            raise MemoryError(f"these {len(self):,} images do not fit in memory together: read them with .batches")
        pixels = np.empty(shape, store.pixel_type)
        each = self._each(np.asarray) if is_whole else self._each(partial(fit_square, side=side), 2 * side)
        for row, image in enumerate(each):
            pixels[row] = image
        return torch.from_numpy(pixels)

    def batches(
        self,
        size: int | tuple[int, int],
        batch_size: int,
        device: torch.device | str = "cpu",
        *,
        channels: int | None = None,
        preprocessing: Preprocessing | None = None,
        workers: int | None = None,
    ) -> Iterator[Tensor]:
        """The images in order, as floats from 0 to 1 of shape (batch_size, channels, size, size).

        Args:
            size: The side, or the height and the width.
            channels: The bands to give. Grey becomes any number, and colour becomes grey.
            preprocessing: How timm would resize and crop. The default is each image's central square.
            workers: The threads that read files. The default is one for each core.
        """
        check_channels(self.channels, channels or self.channels)
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        is_plain = preprocessing is None or preprocessing[:3] == Preprocessing()[:3]
        # Plain preprocessing crops nothing from squares, so whole batches of them give the same, up to rounding.
        if isinstance(size, int) and (preprocessing is None or (is_plain and self._are_whole_squares(size))):
            stacks = self._stacks_for_squares(size, batch_size, workers)
            batches = (central_squares(as_floats(as_tensor(stack).to(device)), size) for stack in stacks)
        else:
            at_least = max(_DECODED_SIDE, 2 * int(np.max(size))) if is_plain else None
            resized = self._each((preprocessing or Preprocessing()).resizer(size), at_least, workers, batch_size)
            batches = (as_floats(as_tensor(stack).to(device)) for stack in _stacked(resized, batch_size))
        return (with_channels(batch, channels or self.channels) for batch in batches)

    def picture(self, row: int, at_least: int | None = None) -> Image.Image:
        """One whole image, in RGB. A JPEG may come smaller, though no side is cut below `at_least`."""
        return next(self.select([row]).pictures(at_least))

    def pictures(self, at_least: int | None = None, workers: int | None = None) -> Iterator[Image.Image]:
        """Every `picture`, in order."""
        return self._each(lambda pixels: as_picture(pixels).convert("RGB"), at_least, workers)

    def _square_side(self, size: int) -> int:
        largest = int(self.store.shapes.min(1).max())
        return largest if largest <= min(size, _SMALL_SIDE) else size

    def _are_used_whole(self, side: int) -> bool:
        """Whether the images have one shape, and are not pictures that must first be cut to a square of this side."""
        store = self.store
        return store.is_uniform and (not store.are_pictures or bool((store.shapes[0] == side).all()))

    def _are_whole_squares(self, size: int) -> bool:
        height, width = self.store.shapes[0]
        return height == width and self._are_used_whole(self._square_side(size))

    def _stacks_for_squares(self, size: int, batch_size: int, workers: int | None) -> Iterator[np.ndarray]:
        store, side = self.store, self._square_side(size)
        if self._are_used_whole(side):
            if store.held is None:
                return _stacked(self._each(np.asarray, None, workers, batch_size), batch_size)
            held, starts = store.held, range(0, len(self), batch_size)
            return (np.ascontiguousarray(store.to_pixels(held[self.rows[at : at + batch_size]])) for at in starts)
        return _stacked(self._each(partial(fit_square, side=side), 2 * side, workers, batch_size), batch_size)

    def _each(
        self,
        change: Callable[[np.ndarray], Any],
        at_least: int | None = None,
        workers: int | None = None,
        ahead: int = 0,
    ) -> Iterator[Any]:
        def read(rows: np.ndarray) -> list[Any]:
            with self.store.isolated():
                return [change(self.store.pixels(row, at_least)) for row in rows]

        jobs = [self.rows[start : start + _IMAGES_PER_JOB] for start in range(0, len(self), _IMAGES_PER_JOB)]
        with Workers(read, workers if len(jobs) > 2 else 0, runs_user_code=self.store.runs_user_code) as pool:
            yield from chain.from_iterable(pool.map(jobs, ahead // _IMAGES_PER_JOB))


def _stacked(images: Iterator[np.ndarray], batch_size: int) -> Iterator[np.ndarray]:
    while batch := list(islice(images, batch_size)):
        yield np.stack(batch, out=np.empty((len(batch), *batch[0].shape), batch[0].dtype))
