"""Which pairs train a model, which guide its choices, and which score it."""

import numbers
import re
from typing import Any, NamedTuple

import numpy as np

from mirepr.arrays import as_numpy, fingerprint
from mirepr.data.keys import UNLABELLED
from mirepr.data.tables.paired import PairedData
from mirepr.training.tasks.align.settings import TowerSettings

TEST_SHARE = 0.2
# Validation scores every pair of its rows, so it takes no more than this many.
_MAX_VALIDATION_ROWS = 4096
_OWN_SPLIT, _CHOSEN = "the captions' own", "chosen rows"


class Splits(NamedTuple):
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray = np.empty(0, dtype=int)

    @property
    def checked(self) -> np.ndarray:
        """The validation rows that are used, in random order."""
        return np.random.default_rng(0).permutation(self.validation)[:_MAX_VALIDATION_ROWS]

    def names(self) -> np.ndarray:
        """Each pair's split."""
        names = np.empty(sum(map(len, self)), dtype=object)
        for name, rows in self._asdict().items():
            names[rows] = name
        return names


def stored_test(test: Any, own: np.ndarray | None) -> float | str:
    """The plain value under which a run stores its choice of test rows. `own` has the splits that the data names."""
    if test is None:
        return _OWN_SPLIT if own is not None and "test" in own else TEST_SHARE
    if isinstance(test, slice):
        return ":".join("" if end is None else str(end) for end in (test.start, test.stop, test.step))
    if isinstance(test, str) and (test == _OWN_SPLIT or test.startswith(_CHOSEN)):
        return test
    if isinstance(test, str) and re.fullmatch(r"(-?\d+)?(:(-?\d+)?){1,2}", test):
        return stored_test(_as_slice(test), own)
    if not isinstance(test, str | numbers.Real):
        rows = as_numpy(test)
        return f"{_CHOSEN} {fingerprint(np.flatnonzero(rows) if rows.dtype == bool else np.unique(rows))}"
    try:
        return float(test)
    except ValueError:
        raise ValueError(f"test takes a share such as 0.2, or a slice such as ::4, got {test!r}") from None


def split_pairs(data: PairedData, test: Any, own: np.ndarray | None, settings: TowerSettings) -> Splits:
    """`test` is what the caller gave, or else what the run stored."""
    rows, stored = np.arange(len(data)), stored_test(test, own)
    if isinstance(stored, float):
        if not 0 <= stored < 1:
            raise ValueError(f"a test share must be at least 0 and below 1, got {stored}")
        test_rows, rest = data.divide(rows, [stored], settings.seed)
    else:
        test_rows = _named_rows(data, test, stored, own)
        rest = np.setdiff1d(rows, test_rows)
        if stored != _OWN_SPLIT:
            _refuse_straddling(data, test_rows, rest)
    if stored:
        data.require_pairs(test=test_rows)
    if stored == _OWN_SPLIT and own is not None and "val" in own and "validation" not in settings.given:
        splits = Splits(rest[own[rest] != "val"], rest[own[rest] == "val"], test_rows)
    else:
        validation, train = data.divide(rest, [settings.validation], settings.seed)
        splits = Splits(train, validation, test_rows)
    data.require_pairs(training=splits.train, validation=splits.validation)
    return splits


def _as_slice(text: str) -> slice:
    return slice(*(int(part) if part else None for part in text.split(":")))


def _named_rows(data: PairedData, test: Any, stored: str, own: np.ndarray | None) -> np.ndarray:
    if stored == _OWN_SPLIT:
        return np.flatnonzero(own == "test")
    if isinstance(test, str) and stored.startswith(_CHOSEN):
        raise ValueError("this run's test rows were given as a mask or as indices, which must be given again")
    choice = as_numpy(test) if stored.startswith(_CHOSEN) else _as_slice(stored)
    if isinstance(choice, np.ndarray) and choice.dtype == bool and len(data) != len(choice) == data.rows_a.max() + 1:
        choice = choice[data.rows_a]  # a mask of the side that has one row for many pairs
    try:
        return np.unique(np.arange(len(data))[choice])
    except (IndexError, ValueError) as error:
        raise ValueError(f"test must be a share, or a mask or indices for {len(data)} rows: {error}") from error


def _refuse_straddling(data: PairedData, test_rows: np.ndarray, rest: np.ndarray) -> None:
    straddling = test_rows[np.isin(data.groups[test_rows], data.groups[rest])]
    if data.ids is not None and straddling.size:
        raise ValueError(f"id {str(data.ids[straddling[0]])!r} has rows both in the test split and outside it")


def match_keys(data: PairedData, settings: TowerSettings) -> np.ndarray:
    """For each pair, a number that is equal where training takes two rows for a match."""
    if not settings.supervised:
        return data.groups
    if data.labels is None or len(set(data.labels.tolist()) - {UNLABELLED}) < 2:
        raise ValueError("supervised training needs labels of at least two classes: give labels, or --label")
    return np.where(data.labels == UNLABELLED, -1 - data.groups, data.labels)


def first_pairs(origins: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` that are the first to use their row of an input, such as one pair for each image."""
    return rows[np.sort(np.unique(origins[rows], return_index=True)[1])]
