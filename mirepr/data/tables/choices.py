"""Columns as users ask for them, and as messages name them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from mirepr.data.tables.table import plain_name

# Names or positions with commas between them, or a list of these.
Columns = str | int | Sequence[str | int] | None
ID_NAMES = ("id", "ids")


@dataclass(frozen=True)
class Choices:
    """The arguments of `read_table` that say what to take from a file. An empty `id` or `label` means none."""

    features: Columns = None
    id: Columns = None
    label: Columns = None
    categories: bool = False

    @property
    def roles(self) -> dict[str, Columns]:
        return {role: x for role, x in (("ids", self.id), ("labels", self.label)) if x not in (None, "")}


def pick(choice: Columns, names: list[str]) -> list[int]:
    """The places of the columns. Whole numbers are always positions, even where a header has them as names."""
    is_list = isinstance(choice, str) and choice not in names
    parts = str(choice).split(",") if is_list else np.atleast_1d(np.array(choice, object))
    picked = []
    for part in (str(part).strip() for part in parts):
        if not (found := _matches(part, names)):
            known = f": {', '.join(map(repr, names[:8]))}{', …' * (len(names) > 8)}" if any(names) else ""
            raise ValueError(f"it has no column {part!r} among its {len(names)}{known}")
        picked += found
    return list(dict.fromkeys(picked))


def pick_one(choice: Columns, names: list[str]) -> int:
    found = pick(choice, names)
    if len(found) > 1:
        raise ValueError(f"{choice!r} matches columns {spans(found)}: choose one by position")
    return found[0]


def describe_use(features: list[int], roles: dict[str, int], names: list[str]) -> str:
    used = [f"features from {_describe(features, names)}"]
    used += [f"{role} from {_describe([column], names)}" for role, column in roles.items()]
    if unused := sorted(set(range(len(names))) - {*features, *roles.values()}):
        used.append(f"not used: {_describe(unused, names)}")
    return "; ".join(used)


def spans(columns: list[int]) -> str:
    runs = np.split(np.array(columns), np.flatnonzero(np.diff(columns) != 1) + 1)
    shown = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(shown if len(shown) <= 8 else [*shown[:6], "…", shown[-1]])


def _matches(part: str, names: list[str]) -> list[int]:
    places = range(len(names))
    if re.fullmatch(r"-?\d+", part):
        return [places[int(part)]] if -len(names) <= int(part) < len(names) else []
    if span := re.fullmatch(r"(-?\d+)?:(-?\d+)?", part):
        return list(places[int(span[1] or 0) : int(span[2] or len(names))])
    return (
        [place for place in places if names[place] == part]
        or [place for place in places if names[place] and fnmatchcase(names[place].lower(), part.lower())]
        or [place for place in places if names[place] and plain_name(names[place]) == plain_name(part)]
    )


def _describe(columns: list[int], names: list[str]) -> str:
    shown = [repr(names[column]) for column in columns if names[column]]
    shown = shown if len(shown) <= 6 else [shown[0], "…", shown[-1]]
    return f"column{'s' * (len(columns) > 1)} {spans(columns)}" + (f" ({', '.join(shown)})" if shown else "")
