"""Two sets of features whose rows belong together, and ways to divide them."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mirepr.arrays import as_features, fingerprint
from mirepr.data.keys import Keys, as_keys, as_labels, as_text
from mirepr.data.splits import divide_groups
from mirepr.data.tables.joining import join
from mirepr.data.tables.reading import as_table
from mirepr.data.tables.table import Table


@dataclass(frozen=True, eq=False)
class PairedData:
    """Row i of `a` belongs with row i of `b`.

    Attributes:
        groups: From 0 up. They are equal where ids are, and each pair has its own if there are no ids.
        labels: Classes from 0 up, and −1 for a pair with none.
        tables: The two tables, row for row.
        rows_a: Each pair's row in the first input. `rows_b` is the same for the second.
        released_codes: The groups and labels as version 0.1 numbered them, which knew no key but ids.
    """

    a: np.ndarray
    b: np.ndarray
    groups: np.ndarray
    ids: np.ndarray | None
    labels: np.ndarray | None
    tables: tuple[Table, Table]
    rows_a: np.ndarray
    rows_b: np.ndarray
    released_codes: tuple[np.ndarray, np.ndarray | None]
    is_as_released: bool = False

    def __len__(self) -> int:
        return len(self.a)

    def divide(self, rows: np.ndarray, shares: list[float], seed: int) -> list[np.ndarray]:
        """Random parts with about these shares, then the rest. With ids, the order of the files' rows has no say."""
        if self.ids is not None and not self.is_as_released:
            rows = rows[np.lexsort((*(x.sum(1)[rows] for x in (self.b, self.a)), self.groups[rows]))]
        return [rows[part] for part in divide_groups(self.groups[rows], shares, seed)]

    def require_pairs(self, **parts: np.ndarray) -> None:
        for name, rows in parts.items():
            if (count := len(np.unique(self.groups[rows]))) < 2:
                kind = "rows" if self.ids is None else "distinct ids"
                raise ValueError(
                    f"too few {kind}: of {self.groups.max() + 1}, the {name} split gets {count} and needs 2"
                )

    def fingerprint(self, *more: np.ndarray) -> str:
        parts = [self.a, self.b, self.groups, *([] if self.labels is None else [self.labels]), *more]
        if self.ids is not None and not self.is_as_released:
            parts.append(np.frombuffer(json.dumps(self.ids.tolist()).encode(), np.uint8))
        return fingerprint(*parts)

    def as_released(self) -> "PairedData":
        """The same pairs, with the splits and the fingerprint that a run of version 0.1 gave them."""
        groups, labels = self.released_codes
        return replace(self, groups=groups, labels=labels, is_as_released=True)


def read_pairs(a: Any, b: Any, ids: Any = None, labels: Any = None) -> PairedData:
    """From anything that `as_table` takes, joined by key. `ids` and `labels` default to the tables' own."""
    joined = join(as_table(a, "a"), as_table(b, "b"))
    tables = joined.a, joined.b
    features = [as_features(table.features, table.source) for table in tables]

    def given(values: Any, own: np.ndarray | None, name: str) -> Keys | None:
        values = own if values is None else values
        return None if values is None else joined.per_pair(values, name)

    id_keys, label_keys = given(ids, joined.ids, "ids"), given(labels, joined.labels, "labels")
    if labels is not None:
        as_labels(labels, "labels")  # refuses continuous targets
    own_groups = np.arange(len(joined.a))
    groups = own_groups if id_keys is None else as_keys(id_keys, "ids").codes
    had_ids = ids is not None or any(table.ids is not None for table in tables)
    return PairedData(
        features[0],
        features[1],
        groups,
        ids=None if id_keys is None else as_text(id_keys),
        labels=None if label_keys is None else as_labels(label_keys, "labels").codes,
        tables=tables,
        rows_a=joined.rows_a,
        rows_b=joined.rows_b,
        released_codes=(groups if had_ids else own_groups, None if label_keys is None else label_keys.codes),
    )
