"""Two sets of features whose rows belong together, and ways to divide them."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirepr.arrays import as_codes, as_features, as_numpy, fingerprint
from mirepr.data.splits import divide_groups
from mirepr.data.tables.reading import Table, read_table


@dataclass(frozen=True)
class PairedData:
    a: np.ndarray
    b: np.ndarray
    groups: np.ndarray  # from 0 up; equal where ids are, and each row's own if there are none
    ids: np.ndarray | None
    labels: np.ndarray | None
    tables: tuple[Table, Table]

    def __len__(self) -> int:
        return len(self.a)

    def divide(self, rows: np.ndarray, shares: list[float], seed: int) -> list[np.ndarray]:
        return [rows[part] for part in divide_groups(self.groups[rows], shares, seed)]

    def require_pairs(self, **parts: np.ndarray) -> None:
        for name, rows in parts.items():
            if (count := len(np.unique(self.groups[rows]))) < 2:
                kind = "rows" if self.ids is None else "distinct ids"
                raise ValueError(
                    f"too few {kind}: of {self.groups.max() + 1}, the {name} split gets {count} and needs 2"
                )

    def fingerprint(self, *more: np.ndarray) -> str:
        return fingerprint(self.a, self.b, self.groups, *([] if self.labels is None else [self.labels]), *more)


def read_pairs(a: Any, b: Any, ids: Any = None, labels: Any = None) -> PairedData:
    """From arrays, tensors, tables or paths. `ids` and `labels` default to the tables' own."""
    first, second = (as_table(x, name) for x, name in ((a, "a"), (b, "b")))
    features = [as_features(table.features, table.source) for table in (first, second)]
    rows = len(features[0])
    if rows != len(features[1]):
        raise ValueError(
            f"{first.source} has {rows} rows and {second.source} has {len(features[1])}: they must pair up"
        )
    ids = agreed_keys(first, second, "ids") if ids is None else ids
    labels = agreed_keys(first, second, "labels") if labels is None else labels
    groups = np.arange(rows) if ids is None else as_codes(ids=(ids, rows))[0]
    label_codes = None if labels is None else as_codes(labels=(labels, rows))[0]
    names = None if ids is None else as_numpy(ids).reshape(rows).astype(str)
    return PairedData(features[0], features[1], groups, names, label_codes, (first, second))


def as_table(source: Any, name: str, **options: Any) -> Table:
    if isinstance(source, Table):
        return source
    return read_table(source, **options) if isinstance(source, str | os.PathLike) else Table(source, source=name)


def agreed_keys(first: Table, second: Table, role: str) -> np.ndarray | None:
    mine, theirs = getattr(first, role), getattr(second, role)
    if mine is not None and theirs is not None and (differing := np.flatnonzero(mine != theirs)).size:
        row = differing[0]
        raise ValueError(
            f"pair {row} (from 0) has {str(mine[row])!r} in {first.source} and {str(theirs[row])!r} in {second.source}:"
            f" put the rows in one order, or take the {role} from one file only"
        )
    return theirs if mine is None else mine
