"""Matches by name, as rows for a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mirepr.evaluation.search.index import Matches
from mirepr.models.aligner import Aligner


@dataclass(frozen=True)
class Listing:
    """What a search found.

    Attributes:
        matches: A dict for each match, query by query and best first: "query", "rank", "match", and "score" or,
            through an aligner, "pmi".
        groups: The names in each group of near-duplicates, largest group first, or None if they were not asked for.
        index_recall: For an approximate index, the share of the exact top k that it found.
    """

    matches: list[dict[str, Any]] = field(default_factory=list)
    groups: list[list[Any]] | None = None
    index_recall: float | None = None

    def as_dict(self) -> dict[str, Any]:
        found = {"matches": self.matches} if self.groups is None else {"groups": self.groups}
        return {**found, **({} if self.index_recall is None else {"index_recall": self.index_recall})}


def match_rows(queries: Sequence[Any], found: Matches, aligner: Aligner | None) -> list[dict[str, Any]]:
    """A row for each match, with its PMI if there is a model to give one."""
    unit, scores = ("pmi", aligner.pmi_of_cosine(found.scores)) if aligner else ("score", found.scores)
    return [
        {"query": query, "rank": rank, "match": match, unit: score}
        for query, matches, values in zip(queries, found.ids.tolist(), scores.tolist(), strict=True)
        for rank, (match, score) in enumerate(zip(matches, values, strict=True), 1)
        if match is not None
    ]
