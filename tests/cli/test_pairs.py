import csv
from pathlib import Path

import numpy as np
import pytest
from shell import mirepr, results

from mirepr import load_aligner
from mirepr.evaluation import retrieval

SMALL = ["--epochs", 4, "--set", "hidden=32", "--set", "lr=0.01", "--no-progress", "--device", "cpu"]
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
    np.save("a.npy", A)
    np.save("b.npy", B)


def test_retrieve_by_row_by_id_by_label_and_within_one_file():
    by_row = retrieval(A, B).as_dict()
    assert results("retrieve", "a.npy", "b.npy") == results("retrieve", "a.csv", "reversed.csv") == by_row
    by_label = retrieval(A, B, LABELS, LABELS, ks=[2], metric="dot").as_dict()
    assert (
        results("retrieve", "a.csv", "b.csv", "--label", "label", "--label", -1, "--k", 2, "--metric", "dot")
        == by_label
    )
    assert results("retrieve", "a.csv", "--label", "label") == retrieval(A, query_ids=LABELS).as_dict()

    done = mirepr("retrieve", "a.csv", "reversed.csv")
    assert "features from columns 1 to 4 ('w', 'x', 'y', 'z')" in done.stderr
    assert f"{by_row['mrr']:.3f} ({by_row['intervals']['mrr'][0]:.3f} to" in done.stdout
    assert "b.npy has no ids" in mirepr("retrieve", "a.csv", "b.npy").stderr


@pytest.mark.parametrize("kind", ["flat", "hnsw"])
def test_a_saved_index_lists_the_same_matches(kind):
    first = results("retrieve", "a.csv", "b.csv", "--top", 2, "--index", kind, "--save-index", "b.index")
    assert results("retrieve", "a.csv", "b.index", "--top", 2) == first
    assert ("index_recall" in first) == (kind == "hnsw")
    hits = np.mean([row["query"] == row["match"] for row in first["matches"] if row["rank"] == 1])
    assert hits == pytest.approx(results("retrieve", "a.csv", "b.index")["hit_rate@1"])

    assert "[b]item 0" in mirepr("retrieve", "a.csv", "b.index", "--top", 2).stdout
    assert results("retrieve", "a.csv", "b.index", "--top", 2, "--out", "top.csv")["file"] == "top.csv"
    assert len(Path("top.csv").read_text().splitlines()) == 401
    assert "--overwrite" in mirepr("retrieve", "a.csv", "b.index", "--top", 2, "--out", "top.csv").stderr


def test_align_then_retrieve_by_pmi():
    arguments = ["align", "a.csv", "b.csv", "--out", "run", "--test", "::4", *SMALL]
    metrics, shown = results(*arguments), mirepr(*arguments).stdout
    assert metrics["test_rows"] == 50
    assert metrics["hit_rate@5"] > 0.8
    assert "1 (PMI)" in shown

    write("shuffled_columns.csv", A[:, ::-1], columns="zyxw")
    matches = results("retrieve", "shuffled_columns.csv", "b.csv", "--model", "run", "--top", 1)["matches"]
    pmi = load_aligner("run").pmi(A[:1], B)
    assert (matches[0]["match"], matches[0]["pmi"]) == (IDS[pmi.argmax()], pytest.approx(pmi.max(), abs=1e-4))
    assert "put the rows in one order" in mirepr("align", "a.csv", "reversed.csv", "--out", "other").stderr


def test_audit_lists_a_wrong_pair_first():
    write("b.csv", np.where(np.arange(200)[:, None] == 17, -B, B))
    arguments = ["audit", "a.csv", "b.csv", "--folds", 2, "--top", 3, "--out", "audit", *SMALL]
    assert results(*arguments)["suspects"][0]["id"] == IDS[17]
    assert IDS[17] in mirepr(*arguments).stdout
