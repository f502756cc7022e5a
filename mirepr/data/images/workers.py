"""Work on images that runs ahead of its reader, with no need for a main guard."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

_adopted_work: Callable[[Any], Any]


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(16, cores // _local_ranks())


def total_memory() -> int:
    """The machine's bytes, or its container's."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 2**30
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def memory_for_images() -> int:
    """The bytes of decoded images that one process may keep."""
    return total_memory() // (4 * _local_ranks())


class Workers:
    """Threads or forked processes that do one kind of work, from its first job until `close`.

    Processes are used only on Linux. Elsewhere they would start by running the user's script again.

    Args:
        is_python_bound: Whether the work is mostly Python, which gains from processes and little from threads.
        runs_user_code: Such code draws from the global generators, so it never runs in threads.
    """

    def __init__(
        self,
        work: Callable[[Any], Any],
        count: int | None,
        *,
        is_python_bound: bool = False,
        runs_user_code: bool = False,
    ) -> None:
        if count is not None and count < 0:
            raise ValueError(f"workers must be at least 0, got {count}")
        can_fork = _can_fork()
        self._work = work
        self._pool: Executor | None = None
        self._forks = can_fork and (is_python_bound or runs_user_code)
        self.count = 0 if runs_user_code and not can_fork else default_workers() if count is None else count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def map(self, jobs: Iterable[Any], ahead: int = 0) -> Iterator[Any]:
        """Each job's result, in order. At least `ahead` jobs are under way while the caller uses one."""
        if self.count == 0:
            yield from map(self._work, jobs)
            return
        pool, waiting = self._started(), deque[Future[Any]]()
        try:
            for job in jobs:
                waiting.append(pool.submit(_do_adopted_work if self._forks else self._work, job))
                if len(waiting) > max(ahead, 2 * self.count):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        except BrokenExecutor as error:
            raise MemoryError(
                "a process that reads images was killed, often for lack of memory: lower workers"
            ) from error
        finally:
            wait([future for future in waiting if not future.cancel()])  # they may write to the caller's memory

    def _started(self) -> Executor:
        if self._pool is None:
            if self._forks:
                context = multiprocessing.get_context("fork")
                self._pool = ProcessPoolExecutor(self.count, context, _adopt, (self._work, os.getpid()))
            else:
                self._pool = _serial_threads(self.count)
            weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)
        return self._pool


def _can_fork() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def _serial_threads(count: int) -> ThreadPoolExecutor:
    """Threads in each of which torch uses one core. Otherwise each would start a team as large as the machine."""
    pool, all_started = ThreadPoolExecutor(count, "mirepr-images"), threading.Barrier(count)

    def use_one_core(_: int) -> None:
        torch.get_num_threads()  # a thread's first call of torch would reset its number
        torch.set_num_threads(1)
        all_started.wait(timeout=60)

    if torch.backends.openmp.is_available() and (own := torch.get_num_threads()) > 1:
        list(pool.map(use_one_core, range(count)))
        torch.set_num_threads(own)  # the last number set is also the one that new threads start with
    return pool


def _adopt(work: Callable[[Any], Any], parent: int) -> None:
    global _adopted_work
    _adopted_work = work
    _reopen_files()
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _reopen_files() -> None:
    """Forked processes share their position in each open file, such as a zip or a Dataset's, and would misread it."""
    import fcntl

    for link in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):
            inherited = int(link.name)
            if link.is_file() and fcntl.fcntl(inherited, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                with link.open("rb", buffering=0) as own:
                    own.seek(os.lseek(inherited, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), inherited, inheritable=False)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _do_adopted_work(job: Any) -> Any:
    return _adopted_work(job)


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def seed_generators(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python, from which users' transforms and Datasets draw."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def generators_restored() -> Iterator[None]:
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
