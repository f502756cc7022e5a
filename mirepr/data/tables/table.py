"""Rows of features, with what names the rows and the columns."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from mirepr.data.keys import as_text
from mirepr.provenance import Maker


@dataclass(frozen=True, eq=False)
class Table:
    """What `read_table` returns. Any function that takes a file of features takes one of these.

    Attributes:
        features: An array with a row for each row of the file.
        ids: Each row's id, as text, or None.
        labels: Each row's class, as text, or None. A row with no class has "".
        source: Where it came from, for messages.
        names: The names of the feature columns, if they have any.
        used: Which columns or arrays were read, in words.
        keys: The columns by which it may be joined to another table, under their names. `as_text` takes each.
        made_by: The model that made the features, if the file records it.
        is_chosen: Whether the features were asked for, so that none of them may be taken as a key.

    >>> table = Table(np.array([[1.0, 2.0]]), names=["Width", "Height"])
    >>> table.features_named(["height", "width"]).tolist()
    [[2.0, 1.0]]
    """

    features: np.ndarray
    ids: np.ndarray | None = None
    labels: np.ndarray | None = None
    source: str = "the array"
    names: list[str] | None = None
    used: str = ""
    keys: dict[str, Any] = field(default_factory=dict)
    made_by: Maker | None = None
    is_chosen: bool = True

    def __len__(self) -> int:
        return len(self.features)

    @property
    def row_names(self) -> np.ndarray | None:
        """The ids, or else the first key that tells every row apart."""
        if self.ids is not None:
            return self.ids
        named = (as_text(values) for name, values in self.keys.items() if not is_row_number_name(name))
        return next((values for values in named if len(set(values.tolist()) - {""}) == len(values)), None)

    def select(self, rows: Any) -> "Table":
        """The table of these rows, given as indices, a mask or a slice."""
        ids, labels = (None if values is None else values[rows] for values in (self.ids, self.labels))
        keys = {name: ids if values is self.ids else values[rows] for name, values in self.keys.items()}
        return replace(self, features=self.features[rows], ids=ids, labels=labels, keys=keys)

    def without(self, columns: Any) -> "Table":
        """The table without the features at these places."""
        names = self.names and [name for place, name in enumerate(self.names) if place not in columns]
        return replace(self, features=np.delete(self.features, list(columns), axis=1), names=names)

    def features_named(self, names: list[str] | None) -> np.ndarray:
        """The features in the order of `names`, in any letter case. If either has no names, they stay as they are."""
        if not (names and self.names) or names == self.names:
            return self.features
        exact, loose = _places(self.names), _places([plain_name(name) for name in self.names])
        places = [exact.get(name) or loose.get(plain_name(name), []) for name in names]
        if are_positions(names) != are_positions(self.names) and not all(places):
            return self.features
        for name, found in zip(names, places, strict=True):
            if len(found) != 1:
                raise ValueError(f"{self.source} needs one feature column named {name!r}, and has {len(found)}")
        return self.features[:, [found[0] for found in places]]


def plain_name(name: str) -> str:
    """A column's name without what differs between exports: "Image ID" and "image_id" are both "imageid"."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFC", name).casefold())


def are_positions(names: list[str]) -> bool:
    """Whether these are the names that pandas gives to columns that have none."""
    return names == [str(place) for place in range(len(names))]


def is_row_number_name(name: str) -> bool:
    return re.fullmatch(r"|index|idx|row|unnamed:\d+", plain_name(name)) is not None


@lru_cache(2**14)
def is_id_name(name: str) -> bool:
    """Such as "id", "image_id", "imageId" or "patient"."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    things = "patient|subject|participant|speaker|user|customer|person|image|img|item|doc|query|product"
    is_thing = re.fullmatch(
        rf"({things})(id|no|nr|num|number)?|(sample|record|case)(id|no|nr|num|number)", "".join(words)
    )
    return bool(is_thing) or bool(words and words[-1] in ("id", "ids", "uid", "uuid", "guid"))


def counts_rows(values: np.ndarray) -> bool:
    """Whether these numbers are 0, 1, 2 and so on, or the same from 1."""
    return len(values) > 2 and values[0] in (0, 1) and bool((np.diff(values) == 1).all())


def _places(names: list[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    return places
