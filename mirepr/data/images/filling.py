"""Batches that workers fill in place."""

import math
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.data.images.workers import Workers

_BUFFERS = 5
# A job's images should stay in the processor's cache.
_VALUES_PER_JOB = 2**20
_IMAGES_PER_JOB = 16


def shared_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that forked workers share. They are plain memory, and no part of /dev/shm, which containers keep small."""
    count = math.prod(shape)
    return np.frombuffer(mmap.mmap(-1, max(1, int(count) * dtype.itemsize)), dtype, count).reshape(shape)


class BatchFiller:
    """Makes arrays of shape (views, images, bands, height, width), a few images to a job.

    Args:
        fill: It takes a job's columns of the array, to write to, and the same columns of each of the batch's inputs.
        options: For `Workers`.
    """

    def __init__(
        self, fill: Callable[..., None], shape: tuple[int, ...], dtype: np.dtype, workers: int | None, **options: bool
    ) -> None:
        step = min(_IMAGES_PER_JOB, max(1, _VALUES_PER_JOB // math.prod(shape[2:])))
        self._parts = [slice(start, start + step) for start in range(0, shape[1], step)]
        self._buffers = [shared_array(shape, dtype) for _ in range(_BUFFERS)]
        self._free = list(range(_BUFFERS))
        self._workers = Workers(partial(_do_job, fill, self._buffers), workers, **options)
        self._lock = threading.Lock()

    def batches(self, inputs: Iterable[tuple[np.ndarray, ...]], *, runs_ahead: bool) -> Iterator[Tensor]:
        """A batch for each set of inputs, whose second axes run over the images."""
        with Workers(self._batch, int(runs_ahead and self._workers.count > 0)) as feeder:
            yield from feeder.map(inputs)

    def close(self) -> None:
        self._workers.close()

    def _batch(self, inputs: tuple[np.ndarray, ...]) -> Tensor:
        """Fresh memory takes as long to touch as views take to make, so buffers are lent until they are dropped."""
        with self._lock:
            index = self._free.pop()
            lent = self._buffers[index].view()
            weakref.finalize(lent, self._free.append, index)
            try:
                for _ in self._workers.map((index, part, [each[:, part] for each in inputs]) for part in self._parts):
                    pass
                return torch.from_numpy(lent if self._free else lent.copy())
            finally:
                del lent  # a traceback must not keep the last buffer


def _do_job(fill: Callable[..., None], buffers: list[np.ndarray], job: tuple[int, slice, list[Any]]) -> None:
    index, part, inputs = job
    fill(torch.from_numpy(buffers[index][:, part]), *inputs)
