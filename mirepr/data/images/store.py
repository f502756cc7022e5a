"""Where a collection's images are, and what one pass over them found."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from mirepr.data.images.items import Inspection, Items, digest_of
from mirepr.data.images.scale import (
    EIGHT_BIT,
    FULL_BYTES,
    PixelScale,
    ValueRange,
    fits_a_byte,
    joint_range,
    measure_range,
    to_bytes,
    to_floats,
)
from mirepr.data.images.workers import Workers, memory_for_images
from mirepr.messages import progress_bar

# Images of one shape with up to this many pixels are held as one array, and cropped a batch at a time.
SMALL_PIXELS = 128 * 128
# Below this many images, starting processes takes longer than it saves.
_WORTH_FORKING = 2000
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
        return np.fromiter(map(digest_of, self.held), np.uint64, len(self))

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


class Scan(NamedTuple):
    store: Store  # of the items that could be read
    rows: np.ndarray  # those items' rows
    labels: list[Any]


def scan(items: Items, workers: int | None, *, skips_broken: bool = False) -> Scan:
    """Read every item once: to check it, to learn its shape, values and label, and to keep it if all are small."""
    count = len(items)
    if count == 0:
        raise ValueError("there are no images in the data")
    wanted = _shape_to_hold(items)
    step = 256 if wanted else 16
    jobs = [range(start, min(start + step, count)) for start in range(0, count, step)]
    is_many = count >= _WORTH_FORKING
    pool = Workers(
        partial(_inspect, items, wanted, skips_broken),
        workers if is_many or (len(jobs) > 1 and not wanted) else 0,
        is_python_bound=is_many,
        runs_user_code=items.runs_user_code,
    )

    found: list[_Found] = []
    held, filled = None, 0
    with pool, progress_bar(count, "reading", "images") as bar:
        for job, (part, raw) in zip(jobs, pool.map(jobs), strict=True):
            if raw is not None and filled == 0:
                held = np.empty((count, *raw.shape[1:]), raw.dtype)
            if held is not None and raw is not None and raw.dtype == held.dtype:
                held[filled : filled + len(raw)] = raw
            elif part.rows:
                held = None
            found.append(part)
            filled += len(part.rows)
            bar.update(len(job))
    return _gathered(items, found, None if held is None else held[:filled])


class _Found(NamedTuple):
    """One job's inspections, in a form that is quick to send between processes."""

    rows: list[int]
    shapes: np.ndarray
    digests: np.ndarray
    values: set[ValueRange]
    byte_pictures: int
    are_pictures: bool
    labels: list[Any]
    failures: list[str]


def _shape_to_hold(items: Items) -> tuple[int, ...] | None:
    for row in range(min(8, len(items))):
        try:
            with items.isolated():
                first = items.inspect(row, None)
        except ValueError:
            continue
        size = len(items) * np.prod(first.shape, dtype=float) * (1 if first.values.is_uint8 else 4)
        return first.shape if first.shape[1] * first.shape[2] <= SMALL_PIXELS and size <= memory_for_images() else None
    return None


def _inspect(
    items: Items, wanted: tuple[int, ...] | None, skips_broken: bool, rows: range
) -> tuple[_Found, np.ndarray | None]:
    read: dict[int, Inspection] = {}
    failures = []
    with items.isolated():
        for row in rows:
            try:
                read[row] = items.inspect(row, wanted)
            except ValueError as error:
                if not skips_broken:
                    raise
                failures.append(str(error))
    images = read.values()
    found = _Found(
        list(read),
        np.array([each.shape for each in images], np.int64).reshape(-1, 3),
        np.array([each.digest for each in images], np.uint64),
        {joint_range(each.values for each in images)} if read else set(),
        sum(each.is_picture and each.values.is_uint8 for each in images),
        all(each.is_picture for each in images),
        [each.label for each in images],
        failures,
    )
    raws = [each.raw for each in images if each.raw is not None]
    is_stackable = len(raws) == len(read) and len({raw.dtype for raw in raws}) == 1
    return found, np.stack(raws) if is_stackable else None


def _gathered(items: Items, found: Sequence[_Found], held: np.ndarray | None) -> Scan:
    rows = np.array([row for part in found for row in part.rows], np.int64)
    failures = [failure for part in found for failure in part.failures]
    if len(failures) > len(rows):
        raise ValueError(f"{failures[0]} ({len(failures):,} of the {len(items):,} images cannot be read)")
    if failures:
        count = f"{len(failures):,} broken images are" if failures[1:] else "a broken image is"
        warnings.warn(f"{count} skipped: {'; '.join(failures[:10])}", stacklevel=2)
        items = replace(items, sequence=[items.sequence[row] for row in rows])
    shapes = np.concatenate([part.shapes for part in found])
    channels = int(shapes[:, 0].max())
    if (odd := np.flatnonzero((shapes[:, 0] != channels) & (shapes[:, 0] != 1))).size:
        first, second = (items.name(int(row)) for row in (shapes[:, 0].argmax(), odd[0]))
        raise ValueError(
            f"images must have the same bands, but {first} has {channels} and {second} {shapes[odd[0], 0]}"
        )
    store = Store(
        held,
        items,
        shapes[:, 1:],
        channels,
        joint_range(values for part in found for values in part.values),
        are_pictures=all(part.are_pictures for part in found),
        are_mostly_bytes=2 * sum(part.byte_pictures for part in found) > len(rows),
        known_digests=np.concatenate([part.digests for part in found]),
    )
    return Scan(store, rows, [label for part in found for label in part.labels])
