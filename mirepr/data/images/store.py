"""Where a collection's images are, and how their raw values become pixels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from mirepr.data.images.items import Items, digest_of
from mirepr.data.images.scale import (
    EIGHT_BIT,
    FULL_BYTES,
    PixelScale,
    ValueRange,
    fits_a_byte,
    measure_range,
    to_bytes,
    to_floats,
)
from mirepr.data.images.workers import memory_for_images

# Images of one shape with up to this many pixels are held as one array, and cropped a batch at a time.
SMALL_PIXELS = 128 * 128
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Store:
    """Raw images, in an array of shape (N, bands, height, width), or as items that are read when needed, or both."""

    held: np.ndarray | None = field(repr=False)
    items: Items | None = field(repr=False)
    shapes: np.ndarray = field(repr=False)  # each image's height and width
    channels: int
    values: ValueRange
    are_pictures: bool = False  # files or PIL images, and not arrays
    known_digests: np.ndarray | None = field(default=None, repr=False)
    scale: PixelScale = EIGHT_BIT
    are_mostly_bytes: bool = False  # a few deep files among ordinary ones do not make the data deep
    always_stacked: bool = False

    @classmethod
    def of_array(cls, images: np.ndarray) -> Self:
        shapes = np.broadcast_to(images.shape[2:], (len(images), 2))
        return cls(images, None, shapes, images.shape[1], measure_range(images))

    def __len__(self) -> int:
        return len(self.shapes)

    @cached_property
    def digests(self) -> np.ndarray:
        if self.known_digests is not None:
            return self.known_digests
        assert self.held is not None
        images = map(self.to_pixels, self.held) if self.is_8_bit else self.held
        return np.fromiter(map(digest_of, images), np.uint64, len(self))

    @cached_property
    def is_uniform(self) -> bool:
        return bool((self.shapes == self.shapes[0]).all())

    @property
    def is_stacked(self) -> bool:
        """Whether views are cropped from a stack of whole images. That depends on their shapes alone."""
        return self.is_uniform and (self.always_stacked or self.shapes[0].prod() <= SMALL_PIXELS)

    @property
    def is_8_bit(self) -> bool:
        return self.are_mostly_bytes or fits_a_byte(self.values, self.scale, self.channels)

    @property
    def pixel_type(self) -> np.dtype:
        return np.dtype(np.uint8 if self.is_8_bit else np.float32)

    @property
    def runs_user_code(self) -> bool:
        return self.held is None and self.items is not None and self.items.runs_user_code

    def isolated(self) -> AbstractContextManager[None]:
        return self.items.isolated() if self.items and self.runs_user_code else nullcontext()

    def with_scale(self, scale: PixelScale) -> Self:
        """An array of ordinary pixels becomes uint8 once, and not for each batch."""
        store = self if scale == self.scale else replace(self, scale=scale)
        held = store.held
        if held is None or not store.is_8_bit or held.size > memory_for_images():
            return store
        # Narrow integers stay as they are, since a dark image of a deeper kind may yet be told its scale.
        if held.dtype.kind in "iu" and held.itemsize <= 4 and scale == EIGHT_BIT:
            return store
        pixels = np.empty(held.shape, np.uint8)
        for part in chunks(held):
            pixels[part] = to_bytes(held[part], scale)
        return replace(store, held=pixels, items=None, values=FULL_BYTES, scale=EIGHT_BIT)

    def to_pixels(self, raw: np.ndarray) -> np.ndarray:
        """uint8 for ordinary images, and float32 from 0 to 1 for deeper ones."""
        scale = EIGHT_BIT if raw.dtype == np.uint8 and not self.values.is_uint8 else self.scale
        return to_bytes(raw, scale) if self.is_8_bit else to_floats(raw, scale)

    def pixels(self, row: int, at_least: int | None = None) -> np.ndarray:
        """One image, of shape (channels, height, width). It must not be written to."""
        # A JPEG that is wanted small is decoded small, held or not, so that its pixels do not depend on memory.
        is_file = self.items is not None and self.are_pictures and not self.items.runs_user_code
        if self.held is not None and not (is_file and at_least and 2 * at_least <= min(self.held.shape[2:])):
            return self.to_pixels(self.held[row])
        assert self.items is not None
        pixels = self.to_pixels(self.items.read(int(row), at_least))
        return np.broadcast_to(pixels, (self.channels, *pixels.shape[1:])) if len(pixels) < self.channels else pixels


def chunks(images: np.ndarray) -> Iterator[slice]:
    """Slices of rows that are small enough to convert at once."""
    step = max(1, _VALUES_AT_ONCE // max(1, images[0].size))
    return (slice(start, start + step) for start in range(0, len(images), step))
