import csv
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from mirepr.data import read_table
from mirepr.data.tables import selection

CLEAN = "id,width,height,label\nÉa,1.5,1200,cat\nb,-0.25,3,dog\nc,2.125,40,cat\nd,7,5,dog\n"
FEATURES = np.array([[1.5, 1200], [-0.25, 3], [2.125, 40], [7, 5]])
IDS = ["Éa", "b", "c", "d"]


@pytest.fixture
def read(tmp_path):
    def read_text(content, **options):
        (tmp_path / "table.CSV").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / "table.CSV", **options)

    return read_text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode("windows-1252"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace("1200", '"1,200"').replace("-0", "−0"),
        CLEAN.replace(",", " , ").replace("label", "LABEL").replace("id ", "ID "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Measurements, spring\n\n" + CLEAN.replace("\nc", "\n\n,,,\nc") + ",,,\n",
        "Measurements,,,\n" + CLEAN,
        "".join(f",{line},,\n" for line in CLEAN.splitlines()),
        "".join(f"{number},{line}\n" for number, line in zip(["", 9, 4, 7, 1], CLEAN.splitlines(), strict=True)),
        "".join(f"{number},{line}\n" for number, line in zip(["n", 1, 2, 3, 4], CLEAN.splitlines(), strict=True)),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, content):
    table = read(content, label="label")
    assert np.array_equal(table.features, FEATURES)
    assert (table.ids.tolist(), table.labels.tolist(), table.names) == (IDS, ["cat", "dog"] * 2, ["width", "height"])


@given(
    st.integers(3, 9),
    st.integers(1, 6),
    st.sampled_from(",;\t "),
    st.sampled_from([None, "names", "pandas"]),
    st.booleans(),
)
def test_any_grid_of_numbers_comes_back_whole(tmp_path_factory, rows, columns, delimiter, header, numbered):
    values, text = np.random.default_rng(rows).normal(size=(rows, columns)), io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    if header:
        writer.writerow(["n"] * numbered + [f"x{c}" if header == "names" else c for c in range(columns)])
    writer.writerows([row] * numbered + values[row].tolist() for row in range(rows))
    (path := tmp_path_factory.getbasetemp() / "grid.csv").write_text(text.getvalue())
    assert np.array_equal(read_table(path).features, values)


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"features": "height,width"}, [1, 0]),
        ({"features": "1:3"}, [0, 1]),
        ({"features": [-2]}, [1]),
        ({"features": "W*"}, [0]),
        ({"label": 2}, [0]),
    ],
)
def test_columns_by_name_or_position(read, options, columns):
    assert np.array_equal(read(CLEAN, **options).features, FEATURES[:, columns])


def test_it_says_which_columns_it_used_and_a_numeric_label_is_no_feature(read):
    table = read(CLEAN.replace("cat", "0").replace("dog", "1"))
    assert (
        table.used
        == "features from columns 1 to 2 ('width', 'height'); ids from column 0 ('id'); not used: column 3 ('label')"
    )


def test_repeated_names_ask_for_a_choice(read):
    content = "0,1,2,3,0\n0,3,4,4,7\n0,0,6,5,7\n1,6,2,0,8\n"
    with pytest.raises(ValueError, match="columns 0, 4 are each named '0'.*--label=4"):
        read(content)
    assert read(content, label=-1).labels.tolist() == ["7", "7", "8"]
    assert read(content, label=-1).features.shape == read(content, features="0:4").features.shape == (3, 4)
    assert read(content, header=False).features.shape == (4, 5)


def test_an_ambiguous_mark_asks_for_a_choice(read):
    content = "a;b\n1,200;5\n3,400;6\n"
    with pytest.raises(ValueError, match="row 2.*'1,200'.*decimal mark"):
        read(content)
    assert [read(content, decimal=mark).features[0, 0] for mark in ",."] == [1.2, 1200]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("40", "forty"), {}, r"row 4, column 2 \('height'\) has 'forty'"),
        (CLEAN.replace("40", "NaN"), {}, r"row 4, column 2 \('height'\) has 'NaN'"),
        ("\n" + CLEAN.replace("-0.25", ""), {}, r"row 4, column 1 \('width'\) has ''"),
        ("1.5,x,3\n4,5,6\n7,8,9.5\n", {}, "row 1, column 1 has 'x'"),
        ("1.5,,\n4,5,6\n7,8,9.5\n", {}, "row 1, column 1 has ''"),
        (CLEAN.replace("\nb", "\n"), {}, r"row 3, column 0 \('id'\) is empty"),
        (CLEAN + "e,1\n", {}, "row 6 has 2 cells"),
        (CLEAN.replace("b,", "b,9,"), {}, "row 3 has 5 cells"),
        (CLEAN, {"features": "depth"}, "no column 'depth'"),
        (CLEAN, {"features": "label"}, "row 2.*'cat'"),
        (CLEAN + "Total,10.375,1248,\n", {}, "row 6 is the total"),
        ("a,b\n", {}, "no rows"),
        ("", {}, "empty"),
    ],
)
def test_a_fault_is_named_with_its_file_row_and_column(read, content, options, message):
    with pytest.raises(ValueError, match=rf"table\.CSV: .*{message}"):
        read(content, **options)


def test_a_huge_text_file_is_refused(read, monkeypatch):
    monkeypatch.setattr(selection, "MAX_CELLS", 7)
    with pytest.raises(ValueError, match=r"save it as \.npy"):
        read(CLEAN)


def test_every_array_format_gives_the_same_table(tmp_path):
    ids = np.array([7, 8, 9, 7])
    np.savez(tmp_path / "a.npz", embeddings=FEATURES, ids=ids)
    save_file({"x": FEATURES, "id": ids}, tmp_path / "a.safetensors")
    torch.save({"x": torch.tensor(FEATURES).half().requires_grad_(), "ids": list("7897")}, tmp_path / "a.pt")
    torch.save(torch.tensor(FEATURES), tmp_path / "bare.pt")
    np.save(tmp_path / "joined.npy", np.column_stack([ids, FEATURES]))
    np.save(tmp_path / "ids.npy", ids)
    (tmp_path / "ids.txt").write_text("7\n8\n9\n7\n\n")
    for name, choice in [
        ("a.npz", None),
        ("a.safetensors", None),
        ("a.pt", None),
        ("joined.npy", 0),
        ("bare.pt", str(tmp_path / "ids.npy")),
        ("bare.pt", str(tmp_path / "ids.txt")),
    ]:
        table = read_table(tmp_path / name, id=choice)
        assert np.array_equal(table.features, FEATURES)
        assert table.ids.tolist() == list("7897")


def test_faults_in_array_files_are_named(tmp_path):
    np.savez(tmp_path / "two.npz", x=FEATURES, y=np.where(FEATURES == 40, np.nan, FEATURES))
    torch.save(tmp_path, tmp_path / "object.pt")
    for name, options, message in [
        ("two.npz", {}, "x, y: choose one"),
        ("two.npz", {"features": "y"}, "row 2, column 1"),
        ("object.pt", {}, "objects other than tensors"),
        ("sheet.ods", {}, r"\.csv"),
    ]:
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            read_table(tmp_path / name, **options)
