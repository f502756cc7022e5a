import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from shell import mirepr, results

from mirepr import align, load_aligner, retrieve
from mirepr.evaluation import Index, retrieval
from mirepr.provenance import Maker

A = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
B = (A[:, ::-1] + 0.2 * np.random.default_rng(1).normal(size=A.shape)).astype(np.float32)
NEAR = B[:, ::-1]
IDS, LABELS = [f"[b]item_{row}" for row in range(200)], np.arange(200) % 7


def write(name, features, order=slice(None), columns="wxyz", key="id"):
    frame = pd.DataFrame(features, columns=list(columns)).assign(**{key: IDS}, label=LABELS)
    frame[order].to_csv(name, index=False)


def error(*arguments):
    done = mirepr(*arguments)
    assert done.exit_code == 1, done.stderr
    return done.stderr


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a.csv", A)
    write("near.csv", NEAR)
    write("reversed.csv", NEAR[:, ::-1], slice(None, None, -1), columns="ZYXW")
    for name, features in {"a": A, "b": B, "near": NEAR}.items():
        np.save(f"{name}.npy", features)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return align(
        A, B, out=tmp_path_factory.mktemp("align") / "run", epochs=4, hidden=32, lr=0.01, blend=False, device="cpu"
    ).folder


def test_by_row_by_id_by_label_and_within_one_file():
    by_row = retrieval(A, NEAR).as_dict()
    assert results("retrieve", "a.npy", "near.npy") == results("retrieve", "a.csv", "reversed.csv") == by_row
    by_label = retrieval(A, NEAR, LABELS, LABELS, ks=[2], metric="dot").as_dict()
    assert results("retrieve", "a.csv", "near.csv", "--label", "label", "--k", 2, "--metric", "dot") == by_label
    assert results("retrieve", "a.csv", "--label", "label") == retrieval(A, query_ids=LABELS).as_dict()
    assert (
        f"{by_row['mrr']:.3f} ({by_row['intervals']['mrr'][0]:.3f} to" in mirepr("retrieve", "a.csv", "near.csv").stdout
    )
    assert "near.npy has no ids" in error("retrieve", "a.csv", "near.npy")


@pytest.mark.parametrize("key", ["image_id", "file", "sku"])
def test_any_shared_key_joins_the_rows_through_an_index_too(key):
    write("a.csv", A, key=key)
    write("reversed.csv", NEAR[:, ::-1], slice(None, None, -1), columns="ZYXW", key=key)
    expected = retrieval(A, NEAR).mrr
    assert retrieve("a.csv", "reversed.csv", save_index="b.index").mrr == expected
    assert retrieve("a.csv", "b.index").mrr == expected


def test_what_embed_wrote_is_joined_by_file_name_and_held_to_its_model():
    def embedded(path, features, space):
        names = {"names_train": [f"images/{name}.png" for name in IDS], "y_train": np.full(200, -1), "classes": []}
        np.savez(path, format_version=1, x_train=features, made_by=Maker(space, f"model {space}").as_json(), **names)

    embedded("a.npz", A, "one")
    embedded("other.npz", NEAR, "two")
    pd.DataFrame(NEAR).assign(file=[f"{name}.png" for name in IDS])[::-1].to_csv("captions.csv", index=False)
    assert retrieve("captions.csv", "a.npz", save_index="a.index").mrr == retrieval(NEAR, A).mrr
    assert retrieve("captions.csv", "a.index").mrr == retrieval(NEAR, A).mrr
    for gallery in ("a.npz", "a.index"):
        for more in ((), ("--top", 1)):
            assert "different models" in error("retrieve", "other.npz", gallery, *more)


def test_ids_against_an_index_with_none_are_refused():
    Index(NEAR).save("plain.index")
    pd.DataFrame(A).assign(id=np.arange(1, 201)).to_csv("numbered.csv", index=False)
    assert "plain.index has no ids" in error("retrieve", "numbered.csv", "plain.index")
    assert results("retrieve", "a.npy", "plain.index")["mrr"] == retrieval(A, NEAR).mrr


def test_one_file_given_twice_does_not_find_itself():
    alone = results("retrieve", "a.csv", "--label", "label", "--save-index", "a.index")
    for gallery in ("a.csv", "a.index"):
        assert results("retrieve", "a.csv", gallery, "--label", "label")["map"] == pytest.approx(alone["map"])
        assert "the query itself" in error("retrieve", "a.csv", gallery)
    assert "the query itself" in error("retrieve", "a.npy", "a.npy")

    write("some.csv", A, slice(50, 60))
    for files in (["a.npy"], ["a.npy", "a.npy"], ["a.csv", "a.index"], ["some.csv", "a.csv"]):
        matches = results("retrieve", *files, "--top", 2)["matches"]
        assert matches[1]["rank"] == 2
        assert all(row["query"] != row["match"] for row in matches)


@pytest.mark.parametrize("kind", ["flat", "hnsw"])
def test_a_saved_index_lists_the_same_matches(kind):
    first = results("retrieve", "a.csv", "near.csv", "--top", 2, "--index", kind, "--save-index", "b.index")
    assert results("retrieve", "a.csv", "b.index", "--top", 2) == first
    assert ("index_recall" in first) == (kind == "hnsw")
    hits = np.mean([row["query"] == row["match"] for row in first["matches"] if row["rank"] == 1])
    assert hits == pytest.approx(results("retrieve", "a.csv", "b.index")["hit_rate@1"])

    assert "[b]item_0" in mirepr("retrieve", "a.csv", "b.index", "--top", 2).stdout
    assert results("retrieve", "a.csv", "b.index", "--top", 2, "--out", "top.csv")["file"] == "top.csv"
    assert len(Path("top.csv").read_text().splitlines()) == 401
    assert "--overwrite" in error("retrieve", "a.csv", "b.index", "--top", 2, "--out", "top.csv")


def test_an_input_is_never_an_output():
    Path("ids.csv").write_text("\n".join(IDS))
    Index(NEAR).save("b.index")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments in (
        ("a.csv", "near.csv", "--out", "a.csv"),
        ("a.npy", "near.npy", "--id", "ids.csv", "--out", "ids.csv"),
        ("a.npy", "b.index", "--save-index", "b.index"),
        ("a.npy", "near.npy", "--run", "near.npy"),
    ):
        assert "would destroy the input" in error("retrieve", *arguments, "--top", 1, "--overwrite")
    with pytest.raises(FileExistsError, match="would destroy"):
        retrieve("a.csv", "near.csv", top=1, out="near.csv", overwrite=True)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_huge_inner_products_are_numbers_in_json():
    np.save("huge.npy", 1e25 * A)
    np.save("also.npy", 1e25 * NEAR)
    best = results("retrieve", "huge.npy", "also.npy", "--metric", "dot", "--top", 1)["matches"][0]
    assert best["score"] == pytest.approx(1e50 * (NEAR.astype(float) @ A[0]).max(), rel=1e-5)


def test_judgements_runs_and_a_comparison():
    Path("qrels.txt").write_text("".join(f"{name} 0 {name} 2\n" for name in IDS[:80]))
    write("far.csv", NEAR + A[::-1])
    good = results("retrieve", "a.csv", "reversed.csv", "--qrels", "qrels.txt", "--save", "good.json")
    poor = results("retrieve", "a.csv", "far.csv", "--qrels", "qrels.txt", "--run", "poor.run")
    assert good["map"] == pytest.approx(retrieval(A, NEAR).per_query["map"][:80].mean())
    gain = results("compare-retrieval", "good.json", "poor.run", "--qrels", "qrels.txt")["map"]
    assert (gain["difference"], gain["p_value"]) == (pytest.approx(good["map"] - poor["map"]), pytest.approx(2e-4))
    assert (
        f"{gain['difference']:+.3f}"
        in mirepr("compare-retrieval", "good.json", "poor.run", "--qrels", "qrels.txt").stdout
    )
    assert json.loads(Path("good.json").read_text())["query_ids"] == IDS[:80]


def test_the_hubness_correction_is_saved_with_the_index():
    np.save("typical.npy", A[::-1] + 1)
    expected = retrieval(A, NEAR, hubness=A[::-1] + 1).mrr
    assert (
        results("retrieve", "a.npy", "near.npy", "--hubness", "typical.npy", "--save-index", "b.index")["mrr"]
        == expected
    )
    assert results("retrieve", "a.npy", "b.index")["mrr"] == expected != retrieval(A, NEAR).mrr


def test_either_side_of_an_aligner_can_be_the_queries(run):
    aligner = load_aligner(run)
    expected = retrieval(aligner.embed_a(A), aligner.embed_b(B))
    assert expected.hit_rate[10] > 0.5
    assert "--side a or --side b" in error("retrieve", "b.npy", "a.npy", "--model", run)
    assert results("retrieve", "a.npy", "b.npy", "--model", run, "--side", "a")["mrr"] == expected.mrr
    assert results("retrieve", "b.npy", "a.npy", "--model", run, "--side", "b")["mrr"] == expected.reverse.mrr

    best, pmi = retrieve(B, A, model=run, side="b", top=1, save_index="a.index").matches[0], aligner.pmi(A, B[:1])
    assert (best["match"], best["pmi"]) == (pmi.argmax(), pytest.approx(pmi.max(), abs=1e-4))
    assert retrieve("b.npy", "a.index", model=run).mrr == pytest.approx(expected.reverse.mrr)


def test_column_names_tell_the_side(run):
    aligner = load_aligner(run)
    aligner.columns = [list("wxyz"), list("pqrs")]
    write("b.csv", B[:, ::-1], columns="SRQP")
    assert retrieve("b.csv", "a.csv", model=aligner).mrr == retrieval(aligner.embed_b(B), aligner.embed_a(A)).mrr
    with pytest.raises(ValueError, match="fits neither side"):
        retrieve(A[:, :3], "a.csv", model=aligner)


def test_an_index_through_an_aligner_that_has_changed_is_refused(run):
    aligner = load_aligner(run)
    retrieve(A, B, model=run, side="a", save_index="b.index")
    assert retrieve(A, "b.index", model=aligner).hit_rate[10] > 0.5
    assert "give that as --model" in error("retrieve", "a.npy", "b.index")
    with torch.no_grad():
        next(aligner.parameters()).mul_(-1)
    with pytest.raises(ValueError, match="trained again, build the index again"):
        retrieve(A, "b.index", model=aligner)
