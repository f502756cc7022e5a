import importlib.util
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mirepr.data import read_table
from mirepr.data.tables import frames
from mirepr.data.tables.frames import read_frame
from mirepr.data.tables.reading import as_table
from mirepr.provenance import Maker

FEATURES = np.array([[1.5, 1200], [-0.25, 3], [2.125, 40]])
WORDS = st.text("abzÉñ019 ,;|\t\"'\n.-#", min_size=1, max_size=8).map(lambda word: f"k{word}k")


def write_json_lines(frame, path):
    path.write_text("".join(json.dumps(record) + "\n" for record in frame.to_dict("records")))


WRITERS = {
    "a.xlsx": lambda frame, path: frame.to_excel(path),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "indexed.parquet": lambda frame, path: frame.set_index("id").to_parquet(path),
    "a.jsonl": write_json_lines,
    "a.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("records"), indent=1)),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t"),
    "a.csv.xz": lambda frame, path: frame.to_csv(path, index=False),
}


@st.composite
def tables(draw):
    ids = draw(st.lists(WORDS, min_size=4, max_size=9, unique=True) | st.just([str(2**64 + row) for row in (5, 1, 3)]))
    random = np.random.default_rng(draw(st.integers(0, 9)))
    values = random.normal(size=(len(ids), draw(st.integers(1, 4)))) * 10.0 ** draw(st.integers(-6, 6))
    labels = draw(st.lists(WORDS, min_size=len(ids), max_size=len(ids)))
    frame = pd.DataFrame(values).add_prefix("x").assign(id=ids, label=labels)
    return frame[draw(st.permutations(list(frame)))]


def assert_same(table, frame):
    assert table.names == [name for name in frame if name.startswith("x")]
    assert np.allclose(table.features, frame[table.names], rtol=1e-14, atol=0)
    assert (table.ids.tolist(), table.labels.tolist()) == (frame["id"].tolist(), frame["label"].tolist())


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    tables(),
    st.fixed_dictionaries(
        {
            "sep": st.sampled_from(",;\t|"),
            "decimal": st.sampled_from(".,"),
            "index": st.booleans(),
            "quoting": st.sampled_from([0, 1, 2]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        }
    ),
)
def test_any_dialect_of_pandas_reads_back_the_same(tmp_path_factory, frame, dialect):
    frame.to_csv(path := tmp_path_factory.getbasetemp() / "dialect.csv", **dialect)
    assert_same(read_table(path, label="label"), frame)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(tables())
def test_any_format_reads_back_the_same(tmp_path_factory, name, frame):
    WRITERS[name](frame, path := tmp_path_factory.getbasetemp() / name)
    assert_same(read_table(path, label="label"), frame)
    assert read_frame(path)["id"].tolist() == frame["id"].tolist()
    assert_same(as_table(frame, "frame", label="label"), frame)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv.xz"])
def test_a_column_of_lists(tmp_path, monkeypatch, name):
    monkeypatch.setattr(frames, "_PARQUET_VALUES", 4)
    frame = pd.DataFrame({"id": [2**60 + 1, 2**60, 7], "embedding": FEATURES.tolist(), "n_tokens": [5, 9, 2]})
    WRITERS[name](frame, tmp_path / name)
    table = read_table(tmp_path / name)
    assert (table.features.tolist(), table.ids.tolist()) == (FEATURES.tolist(), list(map(str, frame["id"])))


def test_parquet_keeps_an_index_that_it_stores_as_a_range(tmp_path):
    pd.DataFrame(FEATURES, index=pd.RangeIndex(9, 3, -2, name="id")).add_prefix("x").to_parquet(tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet").ids.tolist() == ["9", "7", "5"]


def test_a_workbook_with_a_cover_and_two_tables(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame(["Exported today"]).to_excel(book, sheet_name="Notes", header=False, index=False)
        for scale, name in enumerate(["Spring", "Autumn"], 1):
            pd.DataFrame(scale * FEATURES).add_prefix("x").to_excel(book, sheet_name=name, startrow=2, startcol=1)
    for sheet, scale in [(None, 1), ("autumn", 2), (2, 2)]:
        assert np.array_equal(read_table(tmp_path / "a.xlsx", sheet=sheet).features, scale * FEATURES)
    with pytest.raises(ValueError, match="no sheet 'Winter' among 'Notes'"):
        read_table(tmp_path / "a.xlsx", sheet="Winter")


@pytest.mark.parametrize("ids", [np.array(["ab", "é", "c"]), np.array(["ab", "é", "c"], dtype=object)])
def test_matlab(tmp_path, ids):
    scipy.io.savemat(tmp_path / "a.mat", {"X": FEATURES, "y": [1, 2, 1], "ids": ids, "version": 3})
    table = read_table(tmp_path / "a.mat", label="y")
    assert np.array_equal(table.features, FEATURES)
    assert (table.ids.tolist(), table.labels.tolist()) == (["ab", "é", "c"], ["1", "2", "1"])


def test_only_the_arrays_in_use_are_read(tmp_path):
    ids = np.array([name.encode() for name in "éñü"])
    np.savez(tmp_path / "a.npz", x=FEATURES, ids=ids, notes=np.array([{}], object), images=np.zeros((10**6, 2, 2)))
    tracemalloc.start()
    table = read_table(tmp_path / "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (table.features.tolist(), table.ids.tolist()) == (FEATURES.tolist(), list("éñü"))
    assert peak < 4 * 10**6


def test_arrays_of_objects_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=FEATURES, notes=np.array([[{}, {}]]), ids=np.array(list("abc"), object))
    assert np.array_equal(read_table(tmp_path / "a.npz", id="").features, FEATURES)
    with pytest.raises(ValueError, match="'ids' holds Python objects"):
        read_table(tmp_path / "a.npz")


def test_a_json_mapping_is_read_only_as_pandas_writes_it(tmp_path):
    pd.DataFrame(FEATURES, index=[5, 3, 4]).add_prefix("x").to_json(tmp_path / "a.json")
    table = read_table(tmp_path / "a.json")
    assert (table.features.tolist(), list(table.keys["index"])) == (FEATURES.tolist(), ["5", "3", "4"])
    (tmp_path / "a.json").write_text('{"cat": [1.5, 2], "dog": [3, 4]}')
    with pytest.raises(ValueError, match="a record for each row"):
        read_table(tmp_path / "a.json")


def test_a_file_of_nothing_but_targets_is_a_variable(tmp_path):
    (tmp_path / "y.csv").write_text("id,target\na,0.5\nb,1.75\n")
    assert read_table(tmp_path / "y.csv", categories=True).features.tolist() == [[0.5], [1.75]]


def test_embeddings_are_keyed_by_file_name(tmp_path):
    maker = Maker("abc", "a model")
    train = {"x_train": FEATURES[:2], "y_train": [1, -1], "names_train": ["dog/1.png", "2.png"]}
    test = {"x_test": FEATURES[2:], "y_test": [0], "names_test": ["cat/3.png"]}
    np.savez(tmp_path / "e.npz", format_version=1, classes=["cat", "dog"], made_by=maker.as_json(), **train, **test)
    table = read_table(tmp_path / "e.npz", label="label")
    assert (table.features.tolist(), table.labels.tolist()) == (FEATURES.tolist(), ["dog", "", "cat"])
    assert (table.row_names.tolist(), table.made_by) == (["dog/1.png", "2.png", "cat/3.png"], maker)
    assert read_table(tmp_path / "e.npz", features="x_test", id="names_test").ids.tolist() == ["cat/3.png"]


@pytest.mark.parametrize(
    "suffix", [*frames.FRAME_SUFFIXES, ".csv.gz", ".csv.xz", ".npy", ".npz", ".pt", ".mat", ".safetensors"]
)
@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04\x00\x00\x00\x00\x81\x8d", b"PK\x05\x06" + bytes(18)])
def test_a_missing_empty_or_damaged_file_gets_one_line(tmp_path, suffix, content):
    if content is not None:
        (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=rf"^cannot read .*a{suffix}: .*$"):
        read_table(tmp_path / f"a{suffix}")


def test_a_missing_engine_names_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for extra in ("parquet", "xlsx"):
        with pytest.raises(ImportError, match=rf"mirepr\[{extra}\]"):
            read_table(f"a.{extra}")


def test_python_says_which_columns_it_used(tmp_path, caplog):
    frame = pd.DataFrame({"x": [0.5, 2, 1], "target": [3.5, 1, 2]})
    frame.to_csv(tmp_path / "x.csv", index=False)
    assert as_table(tmp_path / "x.csv", "x", categories=True).names == ["x"]
    assert "not used: column 1 ('target')" in caplog.text
    assert as_table(frame, "x", categories=True).names == ["x", "target"]


def test_mixed_columns_of_a_frame():
    frame = pd.DataFrame(
        {
            "age": pd.array([30, None, 50], "Int64"),
            "town": ["Rome", None, "Rome"],
            "half": pd.qcut([1, 2, 3], 2, labels=[7, 8]),
            "day": pd.to_datetime(["1970-01-02", None, "1970-01-01"]),
            "is_new": [True, False, True],
        }
    )
    features = as_table(frame, "x", categories=True).features
    assert features[[0, 2]].tolist() == [[30, "Rome", "7", 86400, 1], [50, "Rome", "8", 0, 1]]
    assert pd.isna(features[1]).tolist() == [True, True, False, True, False]


def test_what_a_caller_holds_is_never_changed_or_shared():
    frame = pd.DataFrame(FEATURES.copy())
    as_table(frame, "a").features[:] = 0
    assert np.array_equal(frame, FEATURES)
    assert np.array_equal(as_table(torch.tensor(FEATURES, requires_grad=True), "a").features, FEATURES)


def test_a_plain_frame_keeps_keys_and_row_numbers(tmp_path):
    content = b"Photos\n\nfile;code;size;note\na.png;007;1,5;NA\n\nb.png;12;;big\n"
    frame = read_frame("inside-a-zip.csv", content=content)
    assert frame.index.tolist() == [4, 6]
    assert frame.fillna(-1).to_numpy(object).tolist() == [["a.png", "007", 1.5, "NA"], ["b.png", "12", -1, "big"]]
    assert list(read_frame("a.csv", content=b",path,label\n0,a.png,cat\n1,b.png,dog\n")) == ["", "path", "label"]
    assert read_frame("a.csv", content=b"a.png,a cat\nb.png,a dog\n").shape == (2, 2)
