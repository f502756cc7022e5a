import hashlib
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mirepr.data import load_factored
from mirepr.data.builtin import dsprites


@pytest.fixture
def official(tmp_path):
    random = np.random.default_rng(0)
    arrays = {
        "imgs": random.integers(2, size=(50, 64, 64), dtype=np.uint8),
        "latents_classes": random.integers([1, 3, 6, 40, 32, 32], size=(50, 6)),
    }
    np.savez_compressed(tmp_path / "source.npz", **arrays, metadata=np.array({"pickled": True}))
    return tmp_path / "source.npz", arrays


def test_the_official_format_loads_in_parts_with_pickle_off(official, monkeypatch):
    monkeypatch.setattr(dsprites, "_IMAGES_AT_ONCE", 16)
    data = load_factored(official[0], image_size=64)
    assert data.factor_names == ["shape", "scale", "orientation", "x", "y"]
    assert torch.equal(data.images[:, 0], torch.from_numpy(official[1]["imgs"] * 255))
    np.testing.assert_array_equal(data.factors, official[1]["latents_classes"][:, 1:])


def test_a_download_is_checked(official, tmp_path, monkeypatch):
    monkeypatch.setenv("MIREPR_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", lambda _, path: shutil.copy(official[0], path))
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
    with pytest.raises(OSError, match="cannot download dSprites.*corrupted"):
        load_factored("dsprites")
    monkeypatch.setattr(dsprites, "MD5", hashlib.md5(official[0].read_bytes()).hexdigest())
    assert load_factored("dSprites").images.shape == (50, 1, 32, 32)


def test_factors_find_their_images_by_name(tmp_path):
    for index in range(12):
        Image.new("L", (8, 8), 20 * index).save(tmp_path / f"img{index}.png")
    rows = [f"{row};IMG{index};{index},5;{'ab'[index % 2]}" for row, index in enumerate(range(11, -1, -1))]
    (tmp_path / "factors.csv").write_text("\n".join(["My factors", "", "row;file;grey;kind", *rows]))
    data = load_factored(tmp_path, tmp_path / "factors.csv", image_size=8)
    assert data.factor_names == ["grey", "kind"]
    indices = data.images[:, 0, 0, 0].numpy() // 20
    np.testing.assert_array_equal(data.factors, np.column_stack([indices + 0.5, indices % 2]))
    (tmp_path / "factors.csv").write_text("\n".join(["row;file;grey;kind", *rows[1:]]))
    with pytest.raises(ValueError, match="no row names img11.png"):
        load_factored(tmp_path, tmp_path / "factors.csv")


def test_a_category_in_two_letter_cases_is_named(tmp_path):
    (tmp_path / "factors.csv").write_text("size,kind\n1,bolt\n1,nut\n2,Bolt\n2,nut")
    with pytest.raises(ValueError, match="row 4.*'Bolt', and another row has 'bolt'"):
        load_factored(np.zeros((4, 8, 8)), tmp_path / "factors.csv")
