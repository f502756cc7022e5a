import json

import pytest

from mirepr.files import atomic_write, check_output, json_text


def test_of_two_writers_one_wins_whole(tmp_path):
    path = tmp_path / "out.npz"
    with pytest.raises(OSError, match="File exists"), atomic_write(path, replace=False) as slow:
        slow.write(b"slow")
        with atomic_write(path, replace=False) as quick:
            quick.write(b"quick")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"out.npz": b"quick"}


def test_an_input_is_refused_as_an_output_under_any_name(tmp_path):
    (tmp_path / "a.npz").touch()
    (tmp_path / "link.npz").symlink_to(tmp_path / "a.npz")
    for out in (tmp_path / "link.npz", tmp_path):
        with pytest.raises(FileExistsError, match="would destroy the input"):
            check_output(out, overwrite=True, inputs=[None, "a long sentence " * 99, str(tmp_path / "a.npz")])


def test_json_has_no_infinity():
    assert json.loads(json_text({"a": [float("inf"), float("nan"), 1e25]})) == {"a": [None, None, 1e25]}
