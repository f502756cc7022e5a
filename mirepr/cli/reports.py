"""Retrieval results as tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mirepr.cli.console import print_table

if TYPE_CHECKING:
    from mirepr.evaluation.search.index import Matches
    from mirepr.models.aligner import Aligner


def show_retrieval(scores: dict[str, Any], forward: str, backward: str) -> None:
    """From `RetrievalResult.as_dict`."""
    directions = {forward: scores, **({backward: scores["reverse"]} if "reverse" in scores else {})}

    def cell(direction: dict[str, Any], name: str) -> str:
        def number(value: float | None) -> str:
            return "not found" if value is None else f"{value:.10g}" if name == "median_rank" else f"{value:.3f}"

        return f"{number(direction[name])} ({' to '.join(map(number, direction['intervals'][name]))})"

    rows = [
        [name, *(cell(each, name) for each in directions.values())] for name in scores if name in scores["intervals"]
    ]
    for name, title in {
        "index_recall": "index's recall",
        "queries": "queries",
        "skipped": "with nothing relevant",
    }.items():
        if any(each.get(name) for each in directions.values()):
            rows.append([title, *(f"{each[name]:,.10g}" for each in directions.values())])
    print_table(["", *(f"{title} (95% interval)" for title in directions)], rows)


def match_rows(queries: Sequence[Any], found: "Matches", aligner: "Aligner | None") -> list[dict[str, Any]]:
    """A row for each match, with its PMI if there is a model to give one."""
    unit, scores = ("pmi", aligner.pmi_of_cosine(found.scores)) if aligner else ("score", found.scores)
    return [
        {"query": query, "rank": rank, "match": match, unit: score}
        for query, matches, values in zip(queries, found.ids.tolist(), scores.tolist(), strict=True)
        for rank, (match, score) in enumerate(zip(matches, values, strict=True), 1)
        if match is not None
    ]


def show_matches(matches: list[dict[str, Any]]) -> None:
    """From `match_rows`, with a line for each query."""
    unit, lines = "pmi" if "pmi" in matches[0] else "score", []
    for row in matches:
        if row["rank"] == 1:
            lines.append([row["query"]])
        lines[-1].append(f"{row['match']} ({row[unit]:.2f})")
    print_table(["query", f"1 ({unit.replace('pmi', 'PMI')})", *map(str, range(2, max(map(len, lines))))], lines)


def show_rows(rows: list[dict[str, Any]], titles: dict[str, str]) -> None:
    cells = [[f"{x:.2f}" if isinstance(x, float) else x for x in row.values()] for row in rows]
    print_table([titles.get(name, name) for name in rows[0]], cells)
