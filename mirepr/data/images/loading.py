"""Batches of images, read in worker processes when they come from disk."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mirepr.data.images.files import ImageFiles

_FILES_PER_JOB = 1000


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(16, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def read_in_workers(
    read: Callable[[Any], Any], jobs: Iterable[Any], *, workers: int | None, **options: Any
) -> Iterator[Any]:
    """``map(read, jobs)``, in order, running ahead of the caller."""
    loader = DataLoader(
        _Reader(read),
        batch_size=None,
        sampler=jobs,
        num_workers=default_workers() if workers is None else workers,
        generator=torch.Generator(),  # so that the caller's random state is left alone
        **options,
    )
    for result in loader:
        if isinstance(result, ValueError):
            raise result
        yield result


class _Reader(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.read(job)
        except ValueError as error:
            return error  # if raised in a worker, its message would be buried in a traceback


def read_into_memory(files: ImageFiles, size: int) -> Tensor:
    """`files.read_squares`, on every core where processes can be forked. Other ways to start them take seconds."""
    workers = min(default_workers(), len(files) // _FILES_PER_JOB)
    if workers < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return files.read_squares(size)

    def read(start: int) -> bytes:  # a tensor would come through shared memory, of which containers have little
        return ImageFiles(files.files[start : start + _FILES_PER_JOB]).read_squares(size).numpy().tobytes()

    pixels, starts = np.empty((len(files), 3, size, size), np.uint8), range(0, len(files), _FILES_PER_JOB)
    parts = read_in_workers(read, starts, workers=workers, multiprocessing_context="fork")
    for start, part in zip(starts, parts, strict=True):
        pixels[start : start + _FILES_PER_JOB] = np.frombuffer(part, np.uint8).reshape(-1, 3, size, size)
    return torch.from_numpy(pixels)


def square_batches(
    images: Tensor | ImageFiles, size: int, batch_size: int, device: torch.device, workers: int | None = None
) -> Iterator[Tensor]:
    """Each image's central square at `size` px, as floats from 0 to 1 on `device`."""
    batches: Iterable[Tensor]
    if isinstance(images, Tensor):
        batches = images.split(batch_size)
    else:
        starts = range(0, len(images), batch_size)
        jobs = [(ImageFiles(images.files[start : start + batch_size]), size) for start in starts]
        batches = read_in_workers(_read_squares, jobs, workers=workers if len(jobs) > 1 else 0)
    for batch in batches:
        height, width = batch.shape[2:]
        side = min(height, width)
        square = batch.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side).to(device) / 255
        yield square if side == size else F.interpolate(square, size, mode="bilinear", antialias=True)


def _read_squares(job: tuple[ImageFiles, int]) -> Tensor:
    files, size = job
    return files.read_squares(size)
