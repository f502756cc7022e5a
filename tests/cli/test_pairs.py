import csv
from pathlib import Path

import numpy as np
import pytest
from shell import mirepr, results

from mirepr import load_aligner

SMALL = ["--epochs", 2, "--no-blend", "--set", "hidden=32", "--set", "lr=0.01", "--no-progress", "--device", "cpu"]
A = np.random.default_rng(0).normal(size=(200, 4))
B = A + 0.2 * np.random.default_rng(1).normal(size=A.shape)
IDS, LABELS = [f"[b]item {row}" for row in range(200)], np.arange(200) % 7


def write(name, features, order=slice(None), columns="wxyz"):
    rows = np.column_stack([IDS, features, LABELS])[order]
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([["id", *columns, "label"], *rows])


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.csv", A)
    write("b.csv", B)
    write("reversed.csv", B[:, ::-1], slice(None, None, -1), columns="zyxw")


def test_align_then_retrieve_by_pmi():
    arguments = ["align", "a.csv", "reversed.csv", "--out", "run", "--test", "::4", *SMALL]
    metrics, shown = results(*arguments), mirepr(*arguments).stdout
    assert metrics["test_rows"] == 50
    assert metrics["hit_rate@5"] > 0.8
    assert "1 (PMI)" in shown
    assert "[b]item 0" in shown

    write("shuffled_columns.csv", A[:, ::-1], columns="zyxw")
    matches = results("retrieve", "shuffled_columns.csv", "b.csv", "--model", "run", "--side", "a", "--top", 1)[
        "matches"
    ]
    pmi = load_aligner("run").pmi(A[:1], B[:, ::-1])
    assert (matches[0]["match"], matches[0]["pmi"]) == (IDS[pmi.argmax()], pytest.approx(pmi.max(), abs=1e-4))


def test_audit_lists_a_wrong_pair_first():
    write("b.csv", np.where(np.arange(200)[:, None] == 17, -B, B), slice(None, None, -1))
    arguments = ["audit", "a.csv", "b.csv", "--folds", 2, "--top", 3, "--out", "audit", *SMALL]
    worst = results(*arguments)["suspects"][0]
    assert (worst["id"], worst["row"], worst["row_b"]) == (IDS[17], 17, 182)
    assert IDS[17] in mirepr(*arguments).stdout
