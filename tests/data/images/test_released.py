"""Against released/images.npz, which holds what the code of format version 1 made of these same inputs."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mirepr.data import load_images
from mirepr.data.images.released import released_augment, released_data
from mirepr.data.images.views import ViewBatches

CASES = {"array": (8, 0.3), "small_files": (16, None), "large_files": (100, 0.3)}  # image size and validation


def make(name, root):
    random = np.random.default_rng(0)
    if name == "array":
        return {"images": random.random((20, 12, 10, 3)), "labels": random.integers(-1, 3, 20)}
    for index in range(12):
        height = (16 if name == "small_files" else 110) + index % 3
        path = root / ("training_set", "test_set")[index % 2] / "ab"[index // 6] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(height, height + 6, 3), dtype=np.uint8)).save(path)
    return root


@pytest.mark.parametrize("name", CASES)
def test_a_run_gets_the_splits_and_views_that_it_had(name, tmp_path):
    expected = np.load(Path(__file__).parents[2] / "released" / "images.npz")
    source, (size, validation) = make(name, tmp_path), CASES[name]
    data, fingerprint = released_data(source, size, validation)
    batches = ViewBatches(data.train, released_augment(data, 4, None, None, True), batch_size=2, seed=2, workers=0)
    assert fingerprint == expected[f"{name}_fingerprint"]
    np.testing.assert_allclose(next(batches.epoch(1)).views, expected[f"{name}_views"], atol=1e-5)

    today = load_images(source, image_size=size)
    first = next((today.test or today.train).batches(size, 1))  # test_set came first when it was a class
    np.testing.assert_allclose(first[0, :, :4, :4], expected[f"{name}_square"], atol=1e-6)
