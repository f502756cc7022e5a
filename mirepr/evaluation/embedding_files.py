"""Embeddings with their labels and names, and their .npz files."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mirepr.arrays import as_features, check_same_width, open_arrays, row_lengths
from mirepr.data.keys import UNLABELLED, Keys, as_labels, is_continuous
from mirepr.data.splits import TEST_SHARE, hold_out
from mirepr.evaluation.embedding import whitened
from mirepr.files import check_format_version
from mirepr.messages import tell
from mirepr.models.whitening import Whitening
from mirepr.provenance import Maker

FORMAT_VERSION = 1

# Of the features' spread. One image gives rows this close in different batches, which round differently.
_COPY_DISTANCE = 1e-4
_ROWS_AT_ONCE = 4096


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    names: np.ndarray

    def select(self, rows: np.ndarray) -> "Rows":
        return Rows(*(array[rows] for array in self))


@dataclass(frozen=True)
class Embeddings:
    """Labels index `classes`, or are `UNLABELLED`. With no `classes`, they are any targets that a probe takes."""

    train: Rows
    test: Rows | None
    classes: list[str] | None

    @property
    def splits(self) -> dict[str, Rows]:
        return {"train": self.train} if self.test is None else {"train": self.train, "test": self.test}

    def whitened(self, whitening: Whitening | None) -> Self:
        train, *test = (rows._replace(x=whitened(rows.x, whitening)) for rows in self.splits.values())
        return replace(self, train=train, test=test[0] if test else None)

    def targets(self, rows: Rows) -> Any:
        return rows.y if self.classes is None else Keys(rows.y, np.array(self.classes))

    def with_test_split(self) -> Self:
        """With no labelled test rows, a fifth of each class is held out. Copies stay on one side."""
        if self.test is not None and (self._strata(self.test) != UNLABELLED).any():
            groups = _copy_groups(np.concatenate([self.train.x, self.test.x]))
            if copies := int(np.isin(groups[len(self.train.x) :], groups[: len(self.train.x)]).sum()):
                count = f"{copies:,} of the {len(self.test.x):,}"
                warnings.warn(f"{count} test rows are copies of training rows, which flatters scores", stacklevel=2)
            return self
        strata, groups = self._strata(self.train), _copy_groups(self.train.x)
        known = np.flatnonzero(strata != UNLABELLED)
        is_held = np.isin(groups, groups[known[hold_out(strata[known], TEST_SHARE, seed=0, groups=groups[known])]])
        if not is_held.any():
            raise ValueError("probes need labelled rows, with two or more different ones in some class")
        tell(
            f"There is no labelled test split, so {is_held.sum():,} rows, a fifth of each class, are held out for one."
        )
        return replace(self, train=self.train.select(~is_held), test=self.train.select(is_held))

    def write(self, file: IO[bytes], maker: Maker) -> None:
        arrays: dict[str, Any] = {"classes": np.array(self.classes, dtype=str), "made_by": maker.as_json()}
        for name, rows in self.splits.items():
            names = rows.names.astype(str) if rows.names.dtype.kind == "O" else rows.names  # objects need pickle
            arrays |= {f"x_{name}": rows.x, f"y_{name}": rows.y, f"names_{name}": names}
        np.savez(file, format_version=FORMAT_VERSION, **arrays)

    def _strata(self, rows: Rows) -> np.ndarray:
        """Each row's class. Measurements and sets of labels count as one class."""
        if self.classes is not None:
            return rows.y
        has_classes = rows.y.shape[1:] in ((), (1,)) and not is_continuous(rows.y)
        return as_labels(rows.y, "the labels").codes if has_classes else np.zeros(len(rows.y), dtype=np.int64)


def read_embeddings(path: Path) -> Embeddings:
    """What `embed` wrote, or anyone's `x_train` and `y_train`, with or without `x_test` and `y_test`."""
    with open_arrays(path) as arrays:
        classes = None
        if "format_version" in arrays and "classes" in arrays:
            check_format_version(int(arrays["format_version"]), FORMAT_VERSION, path)
            classes = arrays["classes"].tolist()
        spellings, splits = {name.lower(): name for name in arrays}, {}
        for split in ("train", "test"):
            if f"x_{split}" in spellings and f"y_{split}" in spellings:
                x, y = as_features(arrays[spellings[f"x_{split}"]], f"x_{split}"), arrays[spellings[f"y_{split}"]]
                if y.shape[:1] != x.shape[:1]:
                    raise ValueError(f"y_{split} must have a row for each of x_{split}'s, got {y.shape} and {x.shape}")
                splits[split] = Rows(x, y, np.arange(len(x)))
        if "train" not in splits:
            raise ValueError(f"probes need labelled rows in x_train and y_train, and it has {sorted(arrays)}")
        check_same_width(**{f"x_{split}": rows.x for split, rows in splits.items()})
    return Embeddings(splits["train"], splits.get("test"), classes)


def _copy_groups(x: np.ndarray) -> np.ndarray:
    """A number for each row, which is equal for rows that differ only by rounding."""
    sample = x[:: len(x) // 1000 + 1]
    limit = _COPY_DISTANCE * np.median(row_lengths(sample - sample.mean(0)))
    pairs = []
    # Copies lie side by side along a random line, unless another row falls between. It will not on both of two.
    for positions in np.random.default_rng(0).standard_normal((2, x.shape[1]), dtype=np.float32) @ x.T:
        order = np.argsort(positions)
        for start in range(0, len(x), _ROWS_AT_ONCE):
            rows = order[start : start + _ROWS_AT_ONCE + 1]
            is_copy = row_lengths(np.diff(x[rows], axis=0)) <= limit
            pairs.append(np.stack([rows[:-1][is_copy], rows[1:][is_copy]]))
    first, second = np.concatenate(pairs, axis=1)
    return connected_components(coo_array((np.ones(len(first)), (first, second)), shape=(len(x), len(x))))[1]
