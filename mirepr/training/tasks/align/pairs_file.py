"""The tables of a run: pairs.csv, which has a line for each pair, and matches.csv."""

import csv
from typing import Any

import numpy as np

from mirepr.arrays import reading
from mirepr.files import write_csv
from mirepr.training.loop.run_folder import Run

PAIRS_FILE, MATCHES_FILE = "pairs.csv", "matches.csv"


def as_rows(columns: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def write_columns(run: Run, name: str, columns: dict[str, np.ndarray]) -> None:
    write_csv(run.folder / name, as_rows(columns))


def read_columns(run: Run, name: str = PAIRS_FILE) -> dict[str, np.ndarray]:
    """The columns that `write_columns` wrote, as text."""
    with reading(run.folder / name), (run.folder / name).open(encoding="utf-8", newline="") as file:
        return {name: np.array(values, dtype=object) for name, *values in zip(*csv.reader(file), strict=True)}


def example_matches(run: Run, queries: int) -> list[dict[str, Any]]:
    """The rows of matches.csv for this many of its queries, evenly spaced."""
    if not (queries and (run.folder / MATCHES_FILE).exists()):
        return []
    columns = read_columns(run, MATCHES_FILE)
    columns |= {"rank": columns["rank"].astype(int), "pmi": columns["pmi"].astype(float)}
    query_of_row = np.cumsum(columns["rank"] == 1) - 1
    is_shown = np.isin(query_of_row, np.linspace(0, query_of_row[-1], queries).astype(int))
    return as_rows({name: values[is_shown] for name, values in columns.items()})
