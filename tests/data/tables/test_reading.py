import csv
import gzip
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from mirepr.data import read_table
from mirepr.data.tables import delimited, selection, text

CLEAN = "id,width,height,label\nÉa,1.5,1200,cat\nb,-0.25,3,dog\nc,2.125,40,cat\nd,7,5,dog\n"
FEATURES = np.array([[1.5, 1200], [-0.25, 3], [2.125, 40], [7, 5]])
IDS = ["Éa", "b", "c", "d"]


@pytest.fixture(params=["whole", "blocks", "at once"])
def read(tmp_path, request, monkeypatch):
    """A large file takes one of two other ways, which a small one must then take too."""
    if request.param != "whole":
        blocks = delimited._whole_rows

        def with_last_line_apart(given, layout):
            *lines, last = b"".join(given).splitlines(keepends=True)
            return blocks(iter([b"".join(lines), last]), layout)

        monkeypatch.setattr(delimited, "_whole_rows", with_last_line_apart)
        monkeypatch.setattr(delimited, "_is_worth_reading_at_once", lambda *_: request.param == "at once")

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


def test_text_has_limits_even_when_it_is_compressed(tmp_path, monkeypatch):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1.5,2.5\n" * 1000))
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 4000)
    with pytest.raises(ValueError, match="the limit for its format"):
        read_table(tmp_path / "a.csv.gz")
    monkeypatch.setattr(text, "BLOCK_BYTES", 2)
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 3)
    with pytest.raises(ValueError, match="a line of over"):
        read_table(tmp_path / "a.csv.gz")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_wide_file_of_long_cells(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**19 - 2**16)
    values = np.random.default_rng(0).normal(size=(12, 1000))
    header = ",".join(f"{'a long name ' * 24}{column}" for column in range(1000))
    np.savetxt(tmp_path / "a.csv", values, delimiter=",", header=header, encoding=encoding)
    assert np.allclose(read_table(tmp_path / "a.csv").features, values, rtol=1e-14, atol=0)


def test_an_open_quote_far_down_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**16)
    (tmp_path / "a.csv").write_text("note,x\n" + "a,1.5\n" * 20000 + '"b,2\n' + "a,1.5\n" * 50000)
    with pytest.raises(ValueError, match='row 20002 has a cell that starts with "'):
        read_table(tmp_path / "a.csv")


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


def test_keys_are_exact(read):
    ids = ["1", "1,000", "007", "7", "1.10", "1.1", str(2**63 + 1), str(2**63), "NA", "None"]
    rows = "".join(f'"{id}",{row}.5\n' for row, id in enumerate(ids))
    assert read("id,x\n" + rows).ids.tolist() == read("code,x\n" + rows, id="code").ids.tolist() == ids


@pytest.mark.parametrize("last", ["-12", "007", "+7", "1e3", "1.50", str(2**63)])
def test_a_key_far_below_plain_numbers_is_exact(read, last):
    ids = [*map(str, range(250)), last]
    assert read("id,x\n" + "".join(f"{id},0.5\n" for id in ids)).ids.tolist() == ids


def test_a_bar_in_the_last_column_is_text(read):
    rows = "".join(f"0.{row},1.5,2.5,3.5,ABC|10{row}\n" for row in range(1, 6))
    assert read(rows).features.shape == read("a,b,c,d,code\n" + rows).features.shape == (5, 4)


def test_stray_quotes_swallow_no_rows(tmp_path):
    captions = ['"Hello world', *["plain"] * 9, '12" pipe', '"So" she said']
    rows = [f"r{row}|{caption}|{row}.5\n" for row, caption in enumerate(captions)]
    (tmp_path / "a.tsv").write_text("".join(["id|caption|x\n", *rows]).replace("|", "\t"))
    table = read_table(tmp_path / "a.tsv", label="caption")
    assert (table.features[:, 0].tolist(), table.labels.tolist()) == ([row + 0.5 for row in range(12)], captions)
    for kept in (rows, rows[:5]):
        (tmp_path / "a.csv").write_text("".join(["id|caption|x\n", "a|b|1\n" * 3, *kept]).replace("|", ","))
        with pytest.raises(ValueError, match='row 5 has a cell that starts with "'):
            read_table(tmp_path / "a.csv")


def test_a_quoted_cell_may_hold_line_breaks(read):
    table = read('id,note,x\na,12" pipe,1\nc,,5\nb,"one,\n""two"",2\nthree",9\n', label="note")
    assert (table.labels.tolist(), table.features.tolist()) == (
        ['12" pipe', "", 'one,\n"two",2\nthree'],
        [[1], [5], [9]],
    )


@pytest.mark.parametrize("top", ["400,410,420,430", "400.5,410.5,420.5,430.5", "4000,3000,2000,1000", "# a,b,c,d"])
def test_a_scale_above_fractions_is_the_header(read, top):
    values = np.random.default_rng(0).random((8, 4))
    assert np.array_equal(read("\n".join([top, *(",".join(map(str, row)) for row in values)])).features, values)


@pytest.mark.parametrize("content", ["1,2,5\n3,4,9\n2,2,7\n", "1,5\n2.5,3.5\n4,1.5\n", "0,0,0\n0.5,1.5,2.5\n1,3,4.5\n"])
def test_a_first_row_of_plain_numbers_is_data(read, content):
    assert len(read(content)) == 3


def test_one_column_with_decimal_commas_is_not_taken_for_two(read):
    with pytest.raises(ValueError, match="'1,5' could be one number or two"):
        read("x\n1,5\n2,25\n")
    assert read("x\n1,5\n2,25\n", decimal=",").features.tolist() == [[1.5], [2.25]]


def test_a_short_row_does_not_shift_its_cells(read):
    with pytest.raises(ValueError, match="row 3 has 3 cells"):
        read("id,x,y,label\na,1.5,2.5,0\nb,3.5,1\nc,4.5,5.5,1\n")


@pytest.mark.parametrize("name", ["imageId", "patient", "Subject No", "userid", "serial"])
def test_numeric_ids_are_not_features(read, name):
    ids = np.random.default_rng(0).permutation(100) + 5000
    table = read(f"{name},x,price\n" + "".join(f"{id},0.{id},{id**2 % 99991}\n" for id in ids))
    assert table.names == ["x", "price"]


@pytest.mark.parametrize("cell", ['"[0.5, -1, 2e-3]"', "[0.5 -1.  0.002]", '"[0.5 -1\n 0.002]"'])
def test_lists_of_numbers_are_the_features(read, cell):
    table = read("id,embedding,n_tokens\n" + "".join(f"d{row},{cell},{row * row}\n" for row in range(4)))
    assert table.features.tolist() == [[0.5, -1, 0.002]] * 4


def test_a_short_list_does_not_displace_columns_of_numbers(read):
    assert read('a,b,box\n1.5,2,"[1, 2]"\n4,3,"[3, 4]"\n').names == ["a", "b"]


def test_other_encodings_are_named(read, caplog):
    content = "id,x\nИванов,1.5\nПетров,2\n".encode("cp1251")
    assert read(content, encoding="cp1251").ids.tolist() == ["Иванов", "Петров"]
    read(content)
    assert "--encoding" in caplog.text
    for encoding, message in [("utf-8", "--encoding"), ("klingon", "no encoding named")]:
        with pytest.raises(ValueError, match=message):
            read(content, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_file_of_many_blocks_with_a_late_accent(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text, "BLOCK_BYTES", 300)
    monkeypatch.setattr(selection, "_MANY_CELLS", 10)
    ids, values = [*(f"r{row}" for row in range(199)), "€é"], [*range(7, 405, 2), 2**24 + 1]
    rows = "".join(f"{id},{value},{'1' * 20}\n" for id, value in zip(ids, values, strict=True))
    (tmp_path / "a.csv").write_text("id,x,long\n" + rows, encoding=encoding)
    table = read_table(tmp_path / "a.csv", features="x")
    assert (table.ids.tolist(), table.features[:, 0].tolist()) == (ids, values)


def test_one_long_id_takes_little_memory(read):
    table = read("id,x\n" + "k" * 5000 + ",1\n" + "".join(f"r{row},2\n" for row in range(60)))
    assert table.ids.nbytes < 10**4
    assert len(table.ids[0]) == 5000


def test_what_looks_like_a_slip_is_warned_of(read):
    with pytest.warns(UserWarning, match="'cat' and 'Cat' are taken as two classes"):
        read(CLEAN.replace("40,cat", "40,Cat"), label="label")
    with pytest.warns(UserWarning, match="'price' is text, such as '\\$4.50'"):
        read("x,price\n1.5,$4.50\n2.5,$3\n")


@pytest.mark.parametrize(
    "labels",
    [
        "0,5\n1,3\n2,5\n3,3\n",
        ",y\n0,5\n1,3\n2,5\n3,3\n",
        "y\n5\n3\n5\n3\n",
        "5.0\n3.0\n5.0\n3.0",
        "id,y\nd,3\nz,9\nc,5\nb,3\nÉa,5\n",
    ],
)
def test_labels_from_a_file_of_their_own(read, tmp_path, labels):
    (tmp_path / "y.csv").write_text(labels)
    assert read(CLEAN, label=tmp_path / "y.csv").labels.tolist() == list("5353")


def test_a_file_of_ids_is_lines_of_text_and_must_exist(read, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.txt"):
        read(CLEAN, id="missing.txt")
    for name in ("ids.txt", "ids.csv"):
        (tmp_path / name).write_text("a cat, sitting\nb 1\nc;2\nd\n")
        assert read(CLEAN, id=str(tmp_path / name)).ids.tolist() == ["a cat, sitting", "b 1", "c;2", "d"]
