"""Retrieval results as tables."""

from typing import Any

from mirepr.cli.console import print_table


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


def show_matches(queries: Any, matches: Any, scores: Any, unit: str) -> None:
    rows = [
        [query, *(f"{name} ({score:.2f})" for name, score in zip(names, values, strict=True) if name is not None)]
        for query, names, values in zip(queries, matches.tolist(), scores, strict=True)
    ]
    print_table(["query", f"1 ({unit})", *map(str, range(2, matches.shape[1] + 1))], rows)


def show_rows(rows: list[dict[str, Any]], titles: dict[str, str]) -> None:
    cells = [[f"{x:.2f}" if isinstance(x, float) else x for x in row.values()] for row in rows]
    print_table([titles.get(name, name) for name in rows[0]], cells)
