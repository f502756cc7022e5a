"""Finding the key that two tables share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from mirepr.data.keys import as_keys, as_text
from mirepr.data.tables.file_names import looks_like_file, match_file_names
from mirepr.data.tables.table import Table, counts_rows, is_id_name, is_row_number_name, plain_name


@dataclass(frozen=True, eq=False)
class KeyColumn:
    name: str
    cells: Any
    is_ids: bool = False

    @property
    def text(self) -> np.ndarray:
        return as_text(self.cells)

    @cached_property
    def top(self) -> list[str]:
        return as_text(self.cells[:100]).tolist()

    @cached_property
    def values(self) -> list[str]:
        keys = as_keys(self.cells, self.name, allow_missing=True)
        return np.array([*keys.names, ""], dtype=object)[keys.codes].tolist()

    @cached_property
    def distinct(self) -> set[str]:
        return set(self.values)

    @property
    def is_distinct(self) -> bool:
        return len(self.distinct) == len(self.values) and "" not in self.distinct

    @cached_property
    def is_numeric(self) -> bool:
        return all(re.fullmatch(r"-?\d{1,100}", value) for value in self.top)

    @cached_property
    def counts_rows(self) -> bool:
        if not (self.is_numeric and counts_rows(np.array([float(value) for value in self.top]))):
            return False
        start = int(self.top[0])
        if self.cells.dtype.kind in "iuf":
            return counts_rows(np.asarray(self.cells))
        return self.values == list(map(str, range(start, start + len(self.cells))))

    @property
    def is_index(self) -> bool:
        return is_row_number_name(self.name) and not self.is_ids

    @property
    def names_rows(self) -> bool:
        """Whether these are a table's ids, or the ids of the texts in a file of embeddings."""
        return self.is_ids or self.name == "names"

    @property
    def names_files(self) -> bool:
        return looks_like_file(self.top[0])

    def describe(self) -> str:
        return repr(self.name) if self.name else "the index"


@dataclass(frozen=True, eq=False)
class Link:
    """A column of each table. `a` and `b` are their values in one spelling."""

    columns: tuple[KeyColumn, KeyColumn]
    a: KeyColumn
    b: KeyColumn

    @cached_property
    def overlap(self) -> float:
        """The share of the smaller set of keys that is also in the other."""
        return len((self.a.distinct & self.b.distinct) - {""}) / min(len(self.a.distinct), len(self.b.distinct))

    @property
    def is_nearly_whole(self) -> bool:
        """Whether the columns are surely meant as one key. Numbers overlap by chance, and need a key's name."""
        if self.is_named_as_key or all(column.is_numeric for column in self.columns):
            return self.is_named_as_key and self.overlap > 0
        sizes = len(self.a.distinct), len(self.b.distinct)
        return self.overlap * min(sizes) > (min(sizes) if self.is_same_name else max(sizes)) / 2

    @property
    def is_whole(self) -> bool:
        return self.a.distinct == self.b.distinct and "" not in self.a.distinct

    @property
    def tells_rows_apart(self) -> bool:
        return self.a.is_distinct or self.b.is_distinct

    @property
    def is_of_ids(self) -> bool:
        return all(column.is_ids for column in self.columns)

    @property
    def is_same_name(self) -> bool:
        return plain_name(self.columns[0].name) == plain_name(self.columns[1].name)

    @property
    def is_named_as_key(self) -> bool:
        return self.is_of_ids or (self.is_same_name and is_id_name(self.columns[0].name))

    @property
    def trust(self) -> tuple[bool, ...]:
        """Row numbers say least, since any two files have them. Numbers agree by chance more often than text."""
        return (
            not all(column.counts_rows for column in self.columns),
            self.is_of_ids,
            not any(column.is_index and column.is_numeric for column in self.columns),
            not any(column.is_numeric for column in self.columns),
            self.is_same_name,
        )

    def describe(self) -> str:
        return " and ".join(dict.fromkeys(column.describe() for column in self.columns))


def find_links(first: Table, second: Table) -> list[Link]:
    """The pairs of columns that may be one key, the most trusted first."""
    columns = [list(_key_columns(table, other)) for table, other in ((first, second), (second, first))]
    links = [_linked(a, b) for a, b in product(*columns) if _may_link(a, b)]
    return sorted(links, key=lambda link: link.trust, reverse=True)


def _key_columns(table: Table, other: Table) -> Iterator[KeyColumn]:
    own = [name for name, values in table.keys.items() if values is table.ids]
    if table.ids is not None:
        yield KeyColumn([*own, "ids"][0], table.ids, is_ids=True)
    yield from (KeyColumn(name, values) for name, values in table.keys.items() if name not in own)
    yield from (KeyColumn(name, values) for name, values in _whole_features(table, other).items())


def _whole_features(table: Table, other: Table) -> dict[str, np.ndarray]:
    """Whole numbers among the default features, under a name that the other table has too."""
    if table.is_chosen or not table.names or len(table.names) < 2 or table.features.dtype.kind not in "fO":
        return {}
    theirs = set(map(plain_name, [*(other.names or ()), *other.keys]))
    shared = [place for place, name in enumerate(table.names) if plain_name(name) in theirs]
    top = table.features[:100]
    whole = [
        place for place in shared if all(not isinstance(x, str | None) and x % 1 == 0 for x in top[:, place].tolist())
    ]
    is_copy = table.features.shape == other.features.shape and np.array_equal(table.features, other.features)
    # A table of counts has many such columns, and none is a key.
    return {} if is_copy or len(whole) > 3 else {table.names[place]: table.features[:, place] for place in whole}


def _may_link(a: KeyColumn, b: KeyColumn) -> bool:
    """Text links by its values alone. Numbers need a reason, since many columns count from 0."""
    if a.is_index and b.is_index and a.counts_rows and b.counts_rows:
        return False
    if (a.is_ids and b.is_ids) or plain_name(a.name) == plain_name(b.name) or not (a.is_numeric or b.is_numeric):
        return True
    if a.is_numeric and b.is_numeric:
        if a.names_rows and b.names_rows:
            return True
        return any(x.names_rows and is_id_name(y.name) and not y.counts_rows for x, y in ((a, b), (b, a)))
    return any(x.names_files and (y.names_rows or is_id_name(y.name)) for x, y in ((a, b), (b, a)))


def _linked(a: KeyColumn, b: KeyColumn) -> Link:
    is_prose = any(not x.names_files and " " in x.top[0] for x in (a, b))
    if is_prose or not (a.names_files or b.names_files) or a.distinct <= b.distinct or b.distinct <= a.distinct:
        return Link((a, b), a, b)
    if not a.names_files:
        return Link((a, b), _respelled(a, b), b)
    return Link((a, b), a, _respelled(b, a))


def _respelled(column: KeyColumn, model: KeyColumn) -> KeyColumn:
    """With the model's spelling of each file that it names."""
    known, names = sorted(model.distinct), sorted(column.distinct)
    places = match_file_names(names, known).tolist()
    spelling = {name: name if place < 0 else known[place] for name, place in zip(names, places, strict=True)}
    return KeyColumn(column.name, np.array([spelling[value] for value in column.values], dtype=object))
