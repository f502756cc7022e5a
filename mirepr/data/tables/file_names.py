"""Matching the names of files, which two tables may give from different folders."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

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
    for spell in (_plain, _without_suffix):
        if waiting := {name: spell(name) for name in names if name not in found}:
            taken = set(found.values())
            matches = _match_tails(waiting, [spell(name) for name in known], may_move=not found)
            found |= {name: place for name, place in matches.items() if place not in taken}
    return np.array([found.get(name, _NO_MATCH) for name in names], dtype=np.int64)


def looks_like_file(name: str) -> bool:
    stem, _, suffix = name.rpartition(".")
    return bool(stem) and 2 <= len(suffix) <= 4 and suffix.isalnum() and suffix[0].isalpha()


def _match_tails(names: dict[str, str], known: list[str], may_move: bool) -> dict[str, int]:
    """Each name goes to the one file that shares most of its end, unless another name shares more with that file."""
    by_path = _places((path, place) for place, path in enumerate(known))
    by_tail = _places((tail, place) for place, path in enumerate(known) for tail in _tails(path)) | by_path
    tails = {path: next((tail for tail in _tails(path) if tail in by_tail), "") for path in names.values()}
    places = {path: by_tail[tail] for path, tail in tails.items() if by_tail.get(tail, _NO_MATCH) != _NO_MATCH}

    longest: dict[int, int] = {}
    for path, place in places.items():
        longest[place] = max(longest.get(place, 0), len(tails[path]))
    places = {path: place for path, place in places.items() if len(tails[path]) == longest[place]}
    claims = Counter(places.values())
    places = {path: place for path, place in places.items() if claims[place] == 1}

    def roots(path: str) -> tuple[str, str]:
        return path.removesuffix(tails[path]), known[places[path]].removesuffix(tails[path])

    # Different folders are two names for one place only if every match goes from the one to the other.
    if not (may_move and len(set(map(roots, places))) == 1):
        places = {path: place for path, place in places.items() if not all(roots(path))}
    return {name: places[path] for name, path in names.items() if path in places}


def _places(paths: Iterable[tuple[str, int]]) -> dict[str, int]:
    places: dict[str, int] = {}
    for path, place in paths:
        places[path] = _NO_MATCH if path in places else place
    return places


def _tails(path: str) -> Iterator[str]:
    """The path, and then the same without each folder in turn."""
    while path:
        yield path
        path = path.partition("/")[2]


def _plain(name: str) -> str:
    path = unicodedata.normalize("NFC", name).strip().casefold().replace("\\", "/")
    return "/".join(part for part in path.split("/") if part not in ("", "."))


def _without_suffix(name: str) -> str:
    path = _plain(name)
    return path.rpartition(".")[0] if looks_like_file(path) else path
