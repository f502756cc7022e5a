"""Retrieval results as tables."""

from typing import Any

from mirepr.cli.console import print_table

_COUNTS = {"index_recall": "index's recall", "queries": "queries", "skipped": "not scored"}


def show_retrieval(scores: dict[str, Any], forward: str, backward: str = "", *, as_papers: bool = False) -> None:
    """From `RetrievalResult.as_dict`. Papers on images and captions give only the hit rate, as R@k, and the rank."""
    directions = {forward: scores, **({backward: scores["reverse"]} if "reverse" in scores else {})}

    def cell(direction: dict[str, Any], name: str) -> str:
        low, high = (_number(end, name) for end in direction["intervals"][name])
        return f"{_number(direction[name], name)} ({low} to {high})"

    titles = {name: name for name in scores if name in scores["intervals"]}
    if as_papers:
        titles = {name: name.replace("hit_rate", "R") for name in titles if name.startswith(("hit_rate", "median"))}
    rows = [[title, *(cell(each, name) for each in directions.values())] for name, title in titles.items()]
    for name, title in _COUNTS.items():
        if any(each.get(name) for each in directions.values()):
            rows.append([title, *(f"{round(each[name], 3):,.10g}" for each in directions.values())])
    print_table(["", *(f"{title} (95% interval)" for title in directions)], rows)


def show_differences(differences: dict[str, dict[str, Any]], first: str, second: str) -> None:
    """From `compare_retrieval`, with each `Difference` as a dict."""

    def row(name: str, each: dict[str, Any]) -> list[str]:
        style = "+.10g" if name == "median_rank" else "+.3f"
        change, low, high = (format(value, style) for value in (each["difference"], *each["interval"]))
        scores = [_number(each[system], name) for system in ("first", "second")]
        return [name, *scores, f"{change} ({low} to {high})", f"{each['p_value']:.2g}"]

    print_table(["", first, second, "difference (95% interval)", "p"], [row(*each) for each in differences.items()])


def show_matches(matches: list[dict[str, Any]]) -> None:
    """From `Listing.matches`, with a line for each query."""
    unit, lines = "pmi" if "pmi" in matches[0] else "score", []
    for row in matches:
        if row["rank"] == 1:
            lines.append([row["query"]])
        lines[-1].append(f"{row['match']} ({row[unit]:.2f})")
    print_table(["query", f"1 ({unit.replace('pmi', 'PMI')})", *map(str, range(2, max(map(len, lines))))], lines)


def show_rows(rows: list[dict[str, Any]], titles: dict[str, str], digits: int = 2) -> None:
    cells = [[f"{x:.{digits}f}" if isinstance(x, float) else x for x in row.values()] for row in rows]
    print_table([titles.get(name, name) for name in rows[0]], cells)


def _number(value: float | None, name: str) -> str:
    return "not found" if value is None else f"{value:.10g}" if name == "median_rank" else f"{value:.3f}"
