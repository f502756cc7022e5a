"""Matching the names of files, which two tables may give from different folders."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

Parts = tuple[str, ...]
_NO_MATCH = -1


def match_file_names(names: Iterable[Any], known: Iterable[Any]) -> np.ndarray:
    """For each name, the place in `known` of the file that it means, or −1 if it means none or several.

    A name may have more folders than the known one or fewer, another letter case, and another suffix or none.

    >>> match_file_names(["images/cats/1.png", "2", "1.png"], ["cats/1.png", "dogs/1.png", "dogs/2.png"]).tolist()
    [0, 2, -1]
    """
    names, known = [str(name) for name in names], [str(name) for name in known]
    exact = {name: place for place, name in enumerate(known)}
    found = {name: exact[name] for name in names if name in exact}
    for split in (_parts, _parts_without_suffix):
        if waiting := {name: split(name) for name in names if name not in found}:
            taken = set(found.values())
            matches = _match_tails(waiting, [split(name) for name in known], may_move=not found)
            found |= {name: place for name, place in matches.items() if place not in taken}
    return np.array([found.get(name, _NO_MATCH) for name in names], dtype=np.int64)


def looks_like_file(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and 2 <= len(suffix) <= 4 and suffix.isalnum() and suffix[0].isalpha()


def _match_tails(names: dict[str, Parts], known: list[Parts], may_move: bool) -> dict[str, int]:
    """Each name goes to the one file that shares most of its end."""
    by_tail: dict[Parts, list[int]] = defaultdict(list)
    for place, parts in enumerate(known):
        for start in range(len(parts)):
            by_tail[parts[start:]].append(place)

    claims: dict[int, list[tuple[int, str]]] = defaultdict(list)
    roots = {}
    for name, parts in names.items():
        tail = next((parts[start:] for start in range(len(parts)) if parts[start:] in by_tail), ())
        places = by_tail.get(tail, [])
        places = [place for place in places if known[place] == tail] or places if len(places) < 100 else []
        if len(places) == 1:
            claims[places[0]].append((len(tail), name))
            if len(tail) < min(len(parts), len(known[places[0]])):
                roots[name] = (parts[: -len(tail)], known[places[0]][: -len(tail)])

    matches: dict[str, int] = {}
    for place, claimants in claims.items():
        longest = max(length for length, _ in claimants)
        best = [name for length, name in claimants if length == longest]
        if len({names[name] for name in best}) == 1:
            matches |= dict.fromkeys(best, place)
    # Different folders are two names for one place only if every match goes from the one to the other.
    is_one_move = may_move and len({roots.get(name) for name in matches}) == 1
    return {name: place for name, place in matches.items() if is_one_move or name not in roots}


def _parts(name: str) -> Parts:
    path = unicodedata.normalize("NFC", name).strip().casefold().replace("\\", "/")
    return tuple(part for part in path.split("/") if part not in ("", "."))


def _parts_without_suffix(name: str) -> Parts:
    parts = _parts(name)
    return (*parts[:-1], parts[-1].rpartition(".")[0]) if parts and looks_like_file(parts[-1]) else parts
