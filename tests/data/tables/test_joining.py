import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mirepr.data import read_table
from mirepr.data.tables.file_names import match_file_names
from mirepr.data.tables.joining import join, join_all, with_same_columns, with_shared_ids, without_shared_columns
from mirepr.data.tables.paired import read_pairs
from mirepr.data.tables.reading import as_table
from mirepr.data.tables.table import Table

ROWS = 12
TRUTH = np.arange(ROWS) + 0.5
NUMBERS = (np.arange(ROWS) * 7919 % 1000 + 1000).tolist()
FILES = [f"{kind}/{row // 2}.png" for row, kind in enumerate(["cats", "dogs"] * (ROWS // 2))]


def side(**columns):
    """Rows belong together where x is equal."""
    return pd.DataFrame({**columns, "x": TRUTH})


def shuffled(frame, seed=1):
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


@pytest.fixture(params=["file", "frame"])
def table(request, tmp_path):
    def make(frame, name, **options):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        return as_table(frame if request.param == "frame" else tmp_path / f"{name}.csv", name, **options)

    return make


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ({"id": FILES}, {"ID": FILES}),
        ({"image_id": NUMBERS}, {"Image ID": NUMBERS}),
        ({"sku": NUMBERS}, {"sku": NUMBERS}),
        ({"id": NUMBERS}, {"imageId": NUMBERS}),
        ({"photo": FILES}, {"file": [f"images\\{name.upper()}" for name in FILES]}),
        ({"file": [f"{n}.png" for n in NUMBERS]}, {"file": [f"audio/{n}.wav" for n in NUMBERS]}),
        ({"file": [f"{n}.png" for n in NUMBERS]}, {"image_id": NUMBERS}),
    ],
)
def test_rows_are_joined_by_any_shared_key(table, caplog, mine, theirs):
    joined = join(table(side(**mine), "a"), table(shuffled(side(**theirs)), "b"))
    assert joined.a.features.tolist() == joined.b.features.tolist() == TRUTH[:, None].tolist()
    assert "joined" in caplog.text


def test_one_to_many_either_way_round(table, caplog):
    images = side(id=NUMBERS)
    captions = shuffled(pd.concat([side(image_id=NUMBERS)] * 5)).assign(id=range(60))
    for tables in [(images, captions), (captions, images)]:
        data = read_pairs(table(tables[0], "a"), table(tables[1], "b"))
        assert data.a[:, 0].tolist() == data.b[:, 0].tolist() == captions["x"].tolist()
        assert data.ids.tolist() == list(map(str, captions["image_id"]))
    assert "one to many" in caplog.text
    labels = read_pairs(images, captions, labels=TRUTH > 6).labels
    assert labels.tolist() == (captions["x"] > 6).tolist()


def test_ids_that_only_count_rows_give_way_to_a_real_key(table):
    a, b = (shuffled(side(name=FILES), seed).assign(id=range(ROWS)) for seed in (1, 2))
    joined = join(table(a, "a"), table(b, "b"))
    assert np.array_equal(joined.a.features, joined.b.features)
    for choice in ("id", ""):
        assert join(table(a, "a", id=choice), table(b, "b", id=choice)).rows_b.tolist() == list(range(ROWS))


def test_repeated_ids_stay_the_groups(table):
    visits = side(id=np.arange(ROWS) // 3, visit=FILES)
    joined = join(table(visits, "a"), table(shuffled(visits), "b"))
    assert np.array_equal(joined.a.features, joined.b.features)
    assert joined.ids.tolist() == list(map(str, visits["id"]))


def test_a_frames_index_is_a_key():
    frame = side().set_axis(FILES)
    joined = join(as_table(frame, "a"), as_table(frame["x"].sample(frac=1, random_state=0), "b"))
    assert np.array_equal(joined.a.features, joined.b.features)
    with pytest.warns(UserWarning, match="paired by their row numbers"):
        joined = join(as_table(side(), "a"), as_table(side().sample(frac=1, random_state=0), "b"))
    assert np.array_equal(joined.a.features, joined.b.features)


def test_two_rows_swapped_far_down_are_noticed(table):
    frame = pd.DataFrame({"image_id": range(200), "x": np.arange(200) + 0.5})
    joined = join(table(frame, "a"), table(frame.iloc[[*range(198), 199, 198]].reset_index(drop=True), "b"))
    assert np.array_equal(joined.a.features, joined.b.features)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (side(), side(id=NUMBERS)),
        (side(text=FILES), side(text=[f"caption {row}" for row in range(ROWS)])),
        (side(id=np.arange(ROWS)[::-1]), side(index=range(ROWS))),
        (side(id=[1, 2] * 6), side(id=[1, 2] * 6)),
        (side(age=NUMBERS), side(age=[*NUMBERS[1:], 5])),
    ],
)
def test_with_no_shared_key_rows_pair_by_position(table, mine, theirs):
    joined = join(table(mine, "a"), table(theirs, "b"))
    assert joined.rows_a.tolist() == joined.rows_b.tolist() == list(range(ROWS))


@pytest.mark.parametrize(
    ("mine", "theirs", "message"),
    [
        (side(name=FILES), side(name=FILES)[1:], "1 of those in .*a.* is not in .*b.*, such as 'cats/0.png'"),
        (side(image_id=NUMBERS), side(image_id=[5, *NUMBERS[1:]]), "such as '1000'; .*such as '5'"),
        (side(id=NUMBERS), side(id=FILES), "do not match"),
        (side(patient=[1, 2] * 6), side(patient=[2, 1] * 6), "'patient' repeats in both"),
        (side(p=FILES, q=FILES), side(p=FILES, q=FILES[::-1]), "in one way by 'p', and in another by 'q'"),
        (side(), side()[1:], "has 12 rows and .* has 11: they must pair up"),
    ],
)
def test_rows_that_cannot_be_paired_are_refused(table, mine, theirs, message):
    with pytest.raises(ValueError, match=message):
        join(table(mine, "a"), table(theirs, "b"))


def test_three_tables_come_in_one_order():
    frames = [shuffled(side(name=FILES), 1), shuffled(side(name=FILES, user_id=NUMBERS), 2), side(user_id=NUMBERS)]
    joined = join_all(*(as_table(frame, "x") for frame in frames))
    assert [table.features[:, 0].tolist() for table in joined] == [frames[0]["x"].tolist()] * 3


@pytest.mark.parametrize("column", ["id", "doc_id"])
def test_embeddings_of_texts_meet_their_numeric_ids(column):
    texts = Table(TRUTH[:, None], keys={"names": np.array(NUMBERS).astype(str)})
    data = read_pairs(texts, shuffled(side(**{column: NUMBERS})))
    assert np.array_equal(data.a, data.b)


def test_embeddings_meet_their_captions(tmp_path):
    arrays = {"x_train": TRUTH[:, None], "y_train": np.zeros(ROWS, int), "names_train": FILES}
    np.savez(tmp_path / "e.npz", format_version=1, classes=["pet"], **arrays)
    captions = as_table(shuffled(side(image=[f"images/{name}" for name in FILES])), "captions")
    data = read_pairs(tmp_path / "e.npz", captions)
    assert np.array_equal(data.a, data.b)
    queries, gallery = with_shared_ids(captions.select(slice(5)), read_table(tmp_path / "e.npz"))
    found = [gallery.ids.tolist().index(id) for id in queries.ids]
    assert np.array_equal(gallery.features[found], queries.features)


@pytest.mark.parametrize(
    ("names", "known", "places"),
    [
        (["1.png", "2.PNG", "./3.jpg"], ["cats/1.png", "dogs/2.png", "dogs/3.png"], [0, 1, 2]),
        (["1.png"], ["cats/1.png", "dogs/1.png"], [-1]),
        (["cats/1.png", "dogs/1.png"], ["1.png"], [-1, -1]),
        (["/data/a/1.png", "/data/a/2.png"], ["b/2.png", "b/1.png"], [1, 0]),
        (["cats/1.png", "dogs/2.png"], ["cats/1.png", "cats/2.png"], [0, -1]),
        (["x/cats/1.png", "x/dogs/1.png"], ["cats/1.png"], [0, -1]),
        (["e\u0301.png", "a.png", "A.png"], ["é.png", "A.png", "a.png"], [0, 2, 1]),
    ],
)
def test_file_names_match_only_where_that_is_certain(names, known, places):
    assert match_file_names(names, known).tolist() == places


def test_columns_are_matched_by_name():
    a = Table(np.array([[1, 2, 3]]), names=["Width", "sepal length", "z"], source="a")
    b = Table(np.array([[3, 1, 2]]), names=["Z", "width", "Sepal_Length"], source="b")
    assert with_same_columns(a, b)[1].features.tolist() == b.features_named(a.names).tolist() == [[1, 2, 3]]
    assert with_same_columns(a, Table(b.features, names=list("pqr")))[1].features.tolist() == [[3, 1, 2]]
    with pytest.raises(ValueError, match="a has the feature 'z', and b has not"):
        with_same_columns(a, b.without([0]))
    with pytest.raises(ValueError, match="b needs one feature column named 'depth'"):
        b.features_named(["depth"])


def test_a_column_is_not_on_both_sides(table):
    frame = side(target=TRUTH**2)
    x, y = without_shared_columns(table(frame, "a", features="*"), table(frame, "a", features="target"))
    assert (x.names, y.names, x.features.shape) == (["x"], ["target"], (ROWS, 1))
    with pytest.raises(ValueError, match="both have 'target', 'x'"):
        without_shared_columns(*[table(frame, "a", features="*")] * 2)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(0, 99), st.integers(1, 3))
def test_shuffling_keyed_rows_changes_no_split(seed_a, seed_b, captions):
    random = np.random.default_rng(0)
    a, b = side(name=FILES), pd.concat([side(name=FILES)] * captions).assign(y=random.random(ROWS * captions))

    def splits(data):
        return [np.hstack([data.a, data.b])[rows].tolist() for rows in data.divide(np.arange(len(data)), [0.3], 0)]

    assert splits(read_pairs(shuffled(a, seed_a), shuffled(b, seed_b))) == splits(
        read_pairs(a, b.reset_index(drop=True))
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.permutations(range(5)), st.permutations("abc"))
def test_shuffling_named_columns_and_renaming_classes_changes_nothing(order, names):
    frame = pd.DataFrame(np.random.default_rng(0).random((6, 5))).add_prefix("f")
    a, b = with_same_columns(as_table(frame, "a"), as_table(frame.iloc[:, list(order)].rename(columns=str.upper), "b"))
    assert np.array_equal(a.features, b.features)
    labels = read_pairs(a, b, labels=[*names, *names]).labels
    assert np.array_equal(labels[:, None] == labels, np.tile(np.eye(3), (2, 2)))


def test_the_fingerprint_notices_renamed_ids():
    x = TRUTH[:, None]
    assert read_pairs(x, x, FILES).fingerprint() != read_pairs(x, x, [f"x{name}" for name in FILES]).fingerprint()


RELEASED = [
    ({"id": np.arange(ROWS) * 5 % 11, "label": [-1, 10, 2] * 4}, {"label": "label"}, "ab78e3e0292a37ed", [1, 2, 5, 10]),
    ({"image_id": NUMBERS}, {}, "698654ada49b06ed", [2, 4, 7, 9]),
]


@pytest.mark.parametrize(("columns", "options", "stored", "test_rows"), RELEASED)
def test_the_first_release_s_fingerprint_and_split(tmp_path, columns, options, stored, test_rows):
    """The expected values are what version 0.1 gave for the same file."""
    side(**columns).to_csv(tmp_path / "a.csv", index=False)
    data = read_pairs(*[read_table(tmp_path / "a.csv", **options)] * 2).as_released()
    rows = data.divide(np.arange(ROWS), [0.3], seed=0)[0]
    assert (data.fingerprint(rows), rows.tolist()) == (stored, test_rows)
