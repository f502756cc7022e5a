"""Estimating for many pairs of a table's columns, each with its own missing values."""

import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from mirepr.estimation.estimating import Settings
from mirepr.estimation.neighbours import ROWS_FOR_THREADS
from mirepr.estimation.observing import NoEstimate, is_missing
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Observations
from mirepr.messages import progress_bar, tell


class Pair(NamedTuple):
    name: str
    sides: list[list[np.ndarray]]  # x, y and anything given

    @property
    def gaps(self) -> np.ndarray:
        """Whether each row lacks any of its values."""
        return np.logical_or.reduce([is_missing(column) for side in self.sides for column in side])


class Found(NamedTuple):
    method: str
    finding: Finding
    data: Observations
    copies: int


def find_each(
    pairs: Iterable[Pair], count: int, keys: np.ndarray | None, settings: Settings
) -> Iterator[tuple[int, Found]]:
    """The place of each pair that allows an estimate, and its finding. Each kind of note is given once, at the end."""
    with_gaps, with_copies, serial, refused = [], [], [], []
    with progress_bar(count, "estimating", "pairs") as bar:
        for index, (pair, found) in enumerate(_in_threads(iter(pairs), keys, settings)):
            with_gaps += [f"{pair.name} ({gaps:,})"] if (gaps := pair.gaps.sum()) else []
            if isinstance(found, NoEstimate):
                refused.append(f"{pair.name} ({found})")
                if len(refused) == count:
                    raise found
            else:
                with_copies += [pair.name] if found.copies else []
                serial += [pair.name] if found.data.memory else []
                yield index, found
            bar.update()
    if with_gaps:
        tell(f"rows with a missing value were left out for {_some(with_gaps)}")
    if serial:
        tell(f"neighbouring rows depend on each other in {_some(serial)}. If they are only sorted, set serial=False")
    if with_copies:
        message = f"rows that look like copies were left out for {_some(with_copies)}; copies=False keeps them"
        warnings.warn(message, stacklevel=3)
    if refused:
        warnings.warn(f"there is no estimate for {_some(refused)}", stacklevel=3)


def _in_threads(
    pairs: Iterator[Pair], keys: np.ndarray | None, settings: Settings
) -> Iterator[tuple[Pair, Found | NoEstimate]]:
    """A few pairs at a time, so that memory does not grow with their number."""
    find, threads = partial(_find, keys=keys, settings=settings), torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)
    try:
        while batch := list(islice(pairs, 5 * threads)):
            is_long = threads > 1 and len(batch[0].sides[0][0]) >= ROWS_FOR_THREADS
            yield from zip(batch, pool.map(find, batch) if is_long else map(find, batch), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _find(pair: Pair, keys: np.ndarray | None, settings: Settings) -> Found | NoEstimate:
    sides = pair.sides
    if (gaps := pair.gaps).any():
        sides, keys = [[column[~gaps] for column in side] for side in sides], None if keys is None else keys[~gaps]
    try:
        data, copies = settings.observe(sides, keys)
    except NoEstimate as error:
        return error
    return Found(*settings.find(data), data, copies)


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
