"""Sharing work among threads that each keep to one core."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

# Like `map`. The jobs may start at once, and are done only when the results have been read.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

_MOST_THREADS = 32
_MULTIPLIES_PER_THREAD = 2**26


@contextmanager
def thread_map(multiplies: int) -> Iterator[Map]:
    """A `map` for jobs that mix torch's products with NumPy's loops, which use one core whatever torch does."""
    threads = min(torch.get_num_threads(), _MOST_THREADS, multiplies // _MULTIPLIES_PER_THREAD)
    with torch.autocast("cpu", enabled=False):
        if threads < 2:
            yield map
            return
        pool = ThreadPoolExecutor(threads, initializer=_keep_to_one_core, initargs=(_openmp(),))
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for every job


def spans(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


@cache
def _openmp() -> ThreadpoolController:
    """The runtimes whose limit belongs to the thread that sets it, so that the caller's stays as it is."""
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])


def _keep_to_one_core(openmp: ThreadpoolController) -> None:
    torch.get_num_threads()  # torch sets a thread's limit at its first call, which would undo ours
    openmp.limit(limits=1)
