"""Numbers as people write them in cells."""

import math
import re
from collections import Counter
from collections.abc import Iterable

MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "inf", "-inf", "-", "?"})
BOOLEANS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(r"[-+−]?(\d+([.,'’ \xa0\u202f]\d{2,3})*([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
# 1,234 is a decimal in some countries and a whole number in others.
_COULD_BE_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
_INEXACT = re.compile(r"0\d+|-?\d{16,}")
_GROUPED = {mark: re.compile(rf"([-+]?[1-9]\d?\d?(?:[^\d{mark}eE]\d{{3}})+)([{mark}]\d*)?") for mark in ".,"}


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def are_numbers(cells: Iterable[str]) -> bool:
    """Whether at least half are. A column of nothing but NaN is a column of numbers gone wrong."""
    filled = [cell for cell in map(str.strip, cells) if cell]
    others = [cell for cell in filled if not _NUMBER.fullmatch(cell)]
    words = [cell for cell in others if cell.lower() not in MISSING]
    return bool(filled) and len(filled) - len(others) >= len(words)


def is_ambiguous(cell: str) -> bool:
    return _COULD_BE_GROUPED.fullmatch(cell.strip()) is not None


def is_inexact(cell: str) -> bool:
    """Whether it is a whole number that parsing would change: 007, or one too long for a float."""
    return _INEXACT.fullmatch(cell.strip()) is not None


def parse_number(cell: str, decimal: str | None) -> float:
    """NaN if it is no number, or if it needs the decimal mark and that is not known."""
    if decimal is None and is_ambiguous(cell):
        return math.nan
    text, decimal = cell.strip().replace("−", "-"), decimal or "."
    if grouped := _GROUPED[decimal].fullmatch(text):
        text = re.sub(r"[^-\d]", "", grouped[1]) + (grouped[2] or "")
    elif "_" in text or (decimal == "," and "." in text):
        return math.nan
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return BOOLEANS.get(text.lower(), math.nan)


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark that most numbers use, or None if every one of them could be read in two ways."""
    undecided, votes = set(), Counter[str]()
    for cell in cells:
        if (marks := re.findall("[.,]", cell)) and is_number(cell):
            last = marks[-1]
            if is_ambiguous(cell):
                undecided.add(last)
            elif marks.count(last) == 1:
                votes[last] += 1
            else:  # it parts thousands, so the other one is the decimal mark
                votes["." if last == "," else ","] += 1
    if votes:
        return votes.most_common(1)[0][0]
    return None if "," in undecided or (undecided and delimiter == ";") else "."
