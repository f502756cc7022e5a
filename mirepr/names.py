"""Choosing by name, as people type it."""

import difflib
from collections.abc import Collection, Mapping


def look_up(name: str, known: Collection[str], kind: str, aliases: Mapping[str, str] | None = None) -> str:
    """The one of `known` that `name` is, in any letter case and with any hyphens or underscores."""

    def plain(text: str) -> str:
        return str(text).lower().replace("-", "").replace("_", "")

    spellings = {plain(each): each for each in known} | dict(aliases or {})
    if plain(name) in spellings:
        return spellings[plain(name)]
    nearest = difflib.get_close_matches(plain(name), spellings, cutoff=0.5)
    nearest.sort(key=lambda each: not each.startswith(plain(name)))
    hint = f"did you mean {spellings[nearest[0]]!r}? " if nearest else ""
    raise ValueError(f"unknown {kind} {name!r}; {hint}Choose from {', '.join(known)}")
