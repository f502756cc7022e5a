"""Pairing the rows of tables by key, and their columns by name."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mirepr.data.keys import Keys, as_keys, as_text
from mirepr.data.tables.file_names import match_file_names as match_file_names
from mirepr.data.tables.links import Link, find_links
from mirepr.data.tables.table import Table, are_positions, plain_name
from mirepr.messages import tell

_BY_POSITION = "--id='' pairs the rows by position"


@dataclass(frozen=True, eq=False)
class Joined:
    """Two tables in which row i of the one belongs with row i of the other.

    Attributes:
        rows_a: For each pair, its row in the first table as that was given. `rows_b` is the same for the second.
        ids: For each pair, as text: the tables' ids, or else the key that they were joined by.
    """

    a: Table
    b: Table
    rows_a: np.ndarray
    rows_b: np.ndarray
    ids: np.ndarray | None
    labels: np.ndarray | None

    def per_pair(self, values: Any, name: str) -> Keys:
        """A caller's own ids or labels, one for each pair or for each row of the first table, as keys."""
        keys = as_keys(values, name, allow_missing=True)
        if len(keys) != len(self.a) and len(keys) == self.rows_a.max() + 1:
            return replace(keys, codes=keys.codes[self.rows_a])
        return as_keys(keys, name, len(self.a), allow_missing=True)


def join(a: Table, b: Table) -> Joined:
    """Pair the rows by a key that the tables share, or else by position, and say which.

    The pairs are in the order of `a`, or of `b` if that has several rows for a key.
    """
    links = find_links(a, b)
    link = _joining_link(links, a, b)
    if link is None:
        _check_positions(links, a, b)
        rows_a = rows_b = np.arange(len(a))
        ids = b.ids if a.ids is None else a.ids
    else:
        rows_a, rows_b = _paired_rows(link)
        _tell_join(link, rows_a, rows_b, a, b)
        a, b = (
            _taken(table, rows, x.name) for table, rows, x in zip((a, b), (rows_a, rows_b), link.columns, strict=True)
        )
        ids = _ids_of_pairs(link, a, b, rows_a)
    labels = _agreed_labels(a, b)
    return Joined(a, b, rows_a, rows_b, ids, labels)


def join_all(*tables: Table) -> list[Table]:
    """Any number of tables, in one order of rows, each with the ids of the join."""
    joined = [tables[0]]
    for table in tables[1:]:
        keys = {name: values for each in reversed(joined) for name, values in each.keys.items()}
        pair = join(replace(joined[0], keys=keys), table)
        others = [each.select(pair.rows_a) for each in joined[1:]]
        joined = [replace(each, ids=pair.ids) for each in (pair.a, *others, pair.b)]
    return joined


def with_shared_ids(a: Table, b: Table) -> tuple[Table, Table]:
    """For a search: both tables with a key that they share as their ids, in one spelling. No row moves."""

    def is_key(link: Link) -> bool:
        if link.is_of_ids:
            return link.overlap > 0
        is_feature = any(column.name in (table.names or ()) for column, table in zip(link.columns, (a, b), strict=True))
        if is_feature or any(column.is_index and column.is_numeric for column in link.columns):
            return link.is_whole and link.tells_rows_apart and link.trust[0]
        return link.tells_rows_apart and link.overlap > 0.5 and "" not in link.a.distinct | link.b.distinct

    link = next(filter(is_key, find_links(a, b)), None)
    if link is None:
        return a, b
    if not link.is_of_ids:
        tell(f"the ids of {a.source} and {b.source} are the key that they share, {link.describe()}")
    first, second = (_without_feature(table, x.name) for table, x in zip((a, b), link.columns, strict=True))
    return replace(first, ids=link.a.text), replace(second, ids=link.b.text)


def with_same_columns(a: Table, b: Table) -> tuple[Table, Table]:
    """Both tables with their features in the order of `a`'s names. If they share no name, they stay as they are."""
    if not (a.names and b.names) or a.names == b.names:
        return a, b
    mine, theirs = set(map(plain_name, a.names)), set(map(plain_name, b.names))
    if not mine & theirs or (mine != theirs and all(map(str.isdecimal, mine | theirs)) and are_positions(a.names)):
        return a, b
    for table, other, known in ((a, b, theirs), (b, a, mine)):
        if extra := [name for name in table.names or () if plain_name(name) not in known]:
            raise ValueError(
                f"{table.source} has the feature {extra[0]!r}, and {other.source} has not: "
                "choose the same columns of both with --features"
            )
    return a, replace(b, features=b.features_named(a.names), names=a.names)


def without_shared_columns(a: Table, b: Table) -> tuple[Table, Table]:
    """Of joined tables. A column on both sides would seem to tell everything, so the wider side loses it."""
    if not (a.names and b.names) or are_positions(a.names) or are_positions(b.names):
        return a, b
    theirs = {plain_name(name): place for place, name in enumerate(b.names) if name}
    named_alike = {place: theirs[key] for place, name in enumerate(a.names) if (key := plain_name(name)) in theirs}
    shared = {
        mine: other for mine, other in named_alike.items() if _are_equal(a.features[:, mine], b.features[:, other])
    }
    if not shared:
        return a, b
    names = ", ".join(repr(a.names[place]) for place in list(shared)[:4]) + ", …" * (len(shared) > 4)
    covers_a, covers_b = len(shared) == len(a.names), len(shared) == len(b.names)
    if covers_a and covers_b and (a.source != b.source or len(shared) == 1):
        return a, b  # the information that a variable has about itself
    if covers_a == covers_b:
        raise ValueError(f"{a.source} and {b.source} both have {names}: give each its own columns with --features")
    tell(f"{names} is on both sides, and is left out of the features of {(a if covers_b else b).source}")
    return (a.without(shared), b) if covers_b else (a, b.without(set(shared.values())))


def _are_equal(x: np.ndarray, y: np.ndarray) -> bool:
    return bool(((x == y) | ((x != x) & (y != y))).all())


def _joining_link(links: list[Link], a: Table, b: Table) -> Link | None:
    """The most trusted key that pairs every row. One that is more trusted and leaves rows over is an error."""
    usable = [link for link in links if link.tells_rows_apart]
    whole = [link for link in usable if link.is_whole]
    if not whole or not whole[0].trust[0]:
        for link in usable:
            if link.is_nearly_whole and not link.is_whole:
                raise _one_sided(link, a, b)
    for rival in whole[1:]:
        if rival.trust == whole[0].trust and not np.array_equal(_paired_rows(rival), _paired_rows(whole[0])):
            raise ValueError(
                f"{a.source} and {b.source} pair up in one way by {whole[0].describe()}, "
                f"and in another by {rival.describe()}: choose the key with --id"
            )
    if not whole or (not whole[0].trust[0] and not whole[0].is_of_ids):
        return None
    return whole[0]


def _one_sided(link: Link, a: Table, b: Table) -> ValueError:
    sides = ((link.a, link.b, a, b), (link.b, link.a, b, a))
    problems = [
        f"{len(extra):,} of those in {table.source} {'are' if len(extra) > 1 else 'is'} not in {other.source}, "
        f"such as {min(extra)[:80]!r}"
        for mine, theirs, table, other in sides
        if (extra := mine.distinct - theirs.distinct)
    ]
    return ValueError(
        f"the keys in {link.describe()} do not match: {'; '.join(problems) or 'some are empty'}. "
        f"Keep the rows that both have, or name another key with --id ({_BY_POSITION})"
    )


def _check_positions(links: list[Link], a: Table, b: Table) -> None:
    """With no key to join by, whatever both tables say about a row must agree."""
    for link in (link for link in links if link.is_named_as_key and link.a.values != link.b.values):
        if link.is_whole:
            raise ValueError(
                f"{link.describe()} repeats in both {a.source} and {b.source}, in different orders, so it cannot say "
                f"which rows belong together: put the rows in one order, or add a column that names each row"
            )
        if link.is_of_ids:
            raise _one_sided(link, a, b)
        warnings.warn(f"{link.describe()} differs between {a.source} and {b.source}, and is not used", stacklevel=2)
    if len(a) != len(b):
        raise ValueError(
            f"{a.source} has {len(a)} rows and {b.source} has {len(b)}: they must pair up, in order or by a shared key"
        )
    if any(name for table in (a, b) for name in table.keys):
        tell(f"the rows of {a.source} and {b.source} are paired by position")


def _paired_rows(link: Link) -> tuple[np.ndarray, np.ndarray]:
    many, one = (link.a, link.b) if link.b.is_distinct else (link.b, link.a)
    row_of = {key: row for row, key in enumerate(one.values)}
    rows = np.arange(len(many.values)), np.array([row_of[key] for key in many.values])
    return rows if many is link.a else rows[::-1]


def _tell_join(link: Link, rows_a: np.ndarray, rows_b: np.ndarray, a: Table, b: Table) -> None:
    how = "whose rows are in the same order" if np.array_equal(rows_a, rows_b) else "whose rows are in different orders"
    if len(a) != len(b):
        one = a if len(a) < len(b) else b
        how = f"one to many: the {len(one):,} rows of {one.source} make {len(rows_a):,} pairs"
    if any(column.is_index and column.counts_rows for column in link.columns) and link.is_same_name:
        advice = "if the rows are in order as they stand, drop the index, as with reset_index(drop=True)"
        warnings.warn(f"{a.source} and {b.source} are paired by their row numbers: {advice}", stacklevel=2)
    tell(f"joined {a.source} and {b.source} by {link.describe()}, {how}")


def _taken(table: Table, rows: np.ndarray, key: str) -> Table:
    table = _without_feature(table, key)
    return table if np.array_equal(rows, np.arange(len(table))) else table.select(rows)


def _without_feature(table: Table, key: str) -> Table:
    if not table.names or key not in table.names or len(table.names) == 1:
        return table
    tell(f"{key!r} is a key, and is left out of the features of {table.source}")
    place = table.names.index(key)
    return replace(table.without([place]), keys={key: as_text(table.features[:, place])} | table.keys)


def _ids_of_pairs(link: Link, a: Table, b: Table, rows_a: np.ndarray) -> np.ndarray:
    """Ids may gather several keys, as a patient's visits. Ids that part one key's rows, as captions' do, are no use."""
    key = link.a.text[rows_a]
    for table, column, spelled in zip((a, b), link.columns, (link.a, link.b), strict=True):
        if table.ids is not None and spelled.is_distinct and not column.is_ids:
            is_coarser = len(set(table.ids.tolist())) < len(spelled.distinct)
            if is_coarser or (a.ids is None or b.ids is None):
                return table.ids
    return key


def _agreed_labels(a: Table, b: Table) -> np.ndarray | None:
    if a.labels is None or b.labels is None:
        return b.labels if a.labels is None else a.labels
    if (differing := np.flatnonzero(a.labels != b.labels)).size:
        row = differing[0]
        raise ValueError(
            f"pair {row} (from 0) has the label {str(a.labels[row])!r} in {a.source} and {str(b.labels[row])!r} in "
            f"{b.source}: put the rows in one order, or take the labels from one file only"
        )
    return a.labels
