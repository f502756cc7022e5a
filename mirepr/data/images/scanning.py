"""The one pass that checks every image before any work."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import distributed

from mirepr.data.images.items import Inspection, Items
from mirepr.data.images.scale import (
    ValueRange,
    joint_range,
)
from mirepr.data.images.store import SMALL_PIXELS, Store
from mirepr.data.images.workers import Workers, memory_for_images
from mirepr.files import printable
from mirepr.messages import progress_bar

# Below this many images, starting processes takes longer than it saves.
_WORTH_FORKING = 2000
_is_shared = ContextVar("is_shared", default=False)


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
    rank, rank_count = _ranks_to_share_with(wanted is None)
    jobs = jobs[len(jobs) * rank // rank_count : len(jobs) * (rank + 1) // rank_count]
    is_many = count >= _WORTH_FORKING
    pool = Workers(
        partial(_inspect, items, wanted, skips_broken),
        workers if is_many or (len(jobs) > 1 and not wanted) else 0,
        is_python_bound=is_many,
        runs_user_code=items.runs_user_code,
    )

    found: list[_Found] = []
    held, filled = None, 0
    with pool, progress_bar(sum(map(len, jobs)), "reading", "images") as bar:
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
    if rank_count > 1:
        found = [part for parts in _from_each_rank(found) for part in parts]
    return _gathered(items, found, None if held is None else held[:filled])


@contextmanager
def ranks_share_reading() -> Iterator[None]:
    """In this block, which every rank must run alike, each checks only its part of the images that are not held."""
    token = _is_shared.set(distributed.is_available() and distributed.is_initialized())
    try:
        yield
    finally:
        _is_shared.reset(token)


def _ranks_to_share_with(is_willing: bool) -> tuple[int, int]:
    """This rank and their number. A rank that will hold all the images must read them all itself."""
    is_shared = _is_shared.get() and all(_from_each_rank(is_willing))
    return (distributed.get_rank(), distributed.get_world_size()) if is_shared else (0, 1)


def _from_each_rank(own: Any) -> list[Any]:
    every = [None] * distributed.get_world_size()
    distributed.all_gather_object(every, own)
    return every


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
        warnings.warn(f"{count} skipped: {printable('; '.join(failures[:10]))}", stacklevel=2)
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
