"""The pairs.csv of a run, which has a line for each pair."""

import csv

import numpy as np

from mirepr.data.tables.paired import PairedData
from mirepr.files import write_csv
from mirepr.training.loop.run_folder import Run

PAIRS_FILE = "pairs.csv"


def write_pairs(run: Run, data: PairedData, pmi: np.ndarray, **more: np.ndarray) -> None:
    columns = {"row": np.arange(len(pmi)), **({} if data.ids is None else {"id": data.ids}), **more, "pmi": pmi}
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    write_csv(run.folder / PAIRS_FILE, [dict(zip(columns, row, strict=True)) for row in rows])


def read_scored_pairs(run: Run) -> dict[str, np.ndarray]:
    """The columns that `write_pairs` wrote, as text."""
    with (run.folder / PAIRS_FILE).open(encoding="utf-8", newline="") as file:
        return {name: np.array(values) for name, *values in zip(*csv.reader(file), strict=True)}
