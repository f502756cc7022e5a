import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mirepr.data.keys import as_keys, as_labels, as_text, is_continuous, shared_keys, shared_labels

BIG = 2**53


@pytest.mark.parametrize(
    "values",
    [
        [7, 3, 7],
        (7.0, 3, np.int8(7)),
        [[7], [3], [7]],
        ["7", b"3", 7],
        np.array([7, 3, 7], np.uint64),
        np.array([7, 3, 7], np.float16),
        np.array([b"7", b"3", b"7"]),
        np.array([7, 0, 3, 0, 7])[::-2],
        torch.tensor([7, 3, 7]).bfloat16(),
        list(torch.tensor([7, 3, 7])),
        pd.Series([7, 3, 7], index=[2, 1, 0], dtype="Int64"),
        pd.Index(["7", "3", "7"]),
        pd.Categorical([7, 3, 7], categories=[7, 5, 3]),
        pd.DataFrame({"id": [7, 3, 7]}),
    ],
)
def test_every_container_gives_the_same_keys(values):
    for keys in (as_keys(values, "ids", 3), as_labels(values, "labels", 3)):
        assert (keys.codes.tolist(), keys.names, keys.text().tolist()) == ([1, 0, 1], ["3", "7"], ["7", "3", "7"])


@given(st.lists(st.integers(), min_size=1) | st.lists(st.text(st.characters(exclude_characters="\0"), min_size=1)))
def test_keys_come_back_exactly(values):
    keys = as_keys(values, "ids")
    assert keys.values.tolist() == sorted(set(values))
    assert keys.values[keys.codes].tolist() == values
    assert keys.text().tolist() == list(map(str, values))


@pytest.mark.parametrize(
    "values", [[BIG, BIG + 1, None], [BIG, BIG + 1, np.nan], pd.Series([BIG, BIG + 1, None], dtype="Int64")]
)
def test_a_gap_does_not_round_large_integers(values):
    assert as_text(values).tolist() == [str(BIG), str(BIG + 1), ""]
    with pytest.raises(ValueError, match="ids has no value in row 2"):
        as_keys(values, "ids")


def test_signed_and_unsigned_keys_meet_without_rounding():
    signed, unsigned = shared_keys(a=(np.array([BIG + 1, -1]), 2), b=(np.array([BIG, BIG + 1], np.uint64), 2))
    assert (signed.codes.tolist(), unsigned.codes.tolist()) == ([2, 0], [1, 2])


def test_numbers_meet_text_as_text():
    assert [keys.codes.tolist() for keys in shared_keys(a=([7, 1], 2), b=(["7", "07"], 2))] == [[2, 1], [2, 0]]
    with pytest.raises(ValueError, match="a and b must be all text or all numbers"):
        shared_keys(a=([0, 1], 2), b=(["cat", "dog"], 2))


def test_one_long_id_does_not_widen_the_others():
    text = as_text(["x" * 5000, *map(str, range(2000))])
    assert text.nbytes < 10**5
    assert (len(text[0]), text[-1]) == (5000, "1999")


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (np.array([3, -1, 0, -1]), [1, -1, 0, -1]),
        (["3", "-1", "0", ""], [1, -1, 0, -1]),
        (["dog", np.nan, "cat", None], [1, -1, 0, -1]),
        (np.array(["dog", np.nan, "cat", np.nan]), [1, -1, 0, -1]),
        (pd.Series(["dog", pd.NA, "cat", None], dtype="category"), [1, -1, 0, -1]),
        (np.ma.masked_equal([3, 9, 0, 9], 9), [1, -1, 0, -1]),
        (np.array([[0, 1], [0, 0], [1, 0]]), [1, -1, 0]),
        (pd.qcut([4, 1, 3, 2], 2), [1, 0, 1, 0]),
        ([1, -1, 1], [1, 0, 1]),
        ([-2, -1, 0], [0, 1, 2]),
        ([-1, -1], [-1, -1]),
    ],
)
def test_which_rows_are_unlabelled(values, codes):
    assert as_labels(values, "labels").codes.tolist() == codes


def test_splits_agree_on_what_minus_one_means():
    train, test = shared_labels(train=([-1, 1], 2), test=([0, 1], 2))
    assert (train.codes.tolist(), test.codes.tolist(), test.names) == ([-1, 1], [0, 1], ["0", "1"])


def test_continuous_targets_are_told_from_classes():
    random = np.random.default_rng(0)
    for targets in (random.normal(size=30), random.normal(size=8).tolist(), random.normal(150, 70, 400).round()):
        assert is_continuous(targets)
        with pytest.raises(ValueError, match="y holds continuous targets"):
            as_labels(targets, "y")
    for classes in ([0.5, 1.5] * 9, np.arange(100.0).repeat(2), random.integers(10**6, size=50), ["a", 0.5]):
        assert not is_continuous(classes)


@pytest.mark.parametrize("values", [[1, 2], np.ones((3, 2)), "abc", [[1], [2, 3], [4]], 5])
def test_a_wrong_shape_is_named(values):
    with pytest.raises(ValueError, match="ids must have one"):
        as_keys(values, "ids", 3)
