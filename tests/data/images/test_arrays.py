import hashlib
import pickle
import struct
import tracemalloc
from urllib.error import URLError

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision import datasets

from mirepr.data import load_images
from mirepr.data.splits import hold_out

PIXELS = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
LABELS = np.array([2, 0, 1, 2, 0, 1])


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS},
        {"X": PIXELS.transpose(0, 2, 3, 1) / 255, "Y": LABELS[:, None].astype(float)},
        {"x_train": PIXELS.astype(np.float16), "y_train": np.eye(3)[LABELS]},
        {"train_images": PIXELS.astype(np.int64), "train_labels": np.array([b"a", b"b", b"c"])[LABELS]},
        {"arr_0": np.asfortranarray(PIXELS), "arr_1": LABELS * 1000 + 5, "notes": np.array({"pickled": 1})},
    ],
)
def test_every_way_of_saving_gives_the_same_data(arrays, tmp_path):
    np.savez(tmp_path / "set.npz", **arrays)
    data = load_images(tmp_path / "set.npz")
    assert np.array_equal(data.train.images, PIXELS)
    assert np.array_equal(data.train.labels, LABELS)


def test_binary_images_are_black_and_white_and_the_callers_array_is_kept():
    sprites = (PIXELS[:, 0] > 128).astype(np.uint8)
    assert load_images(sprites).train.images.unique().tolist() == [0, 255]
    assert sprites.max() == 1


def test_a_class_that_the_test_split_lacks():
    data = load_images({"x_train": PIXELS, "y_train": LABELS, "x_val": PIXELS[:1], "y_val": [2]})
    assert data.classes[data.test.labels[0]] == "2"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": PIXELS}, "pictures"),
        ({"images": PIXELS.reshape(6, -1)}, r"\(6, 3072\)"),
        ({"images": PIXELS / 127.5 - 1}, "-1 to 1"),
        ({"images": PIXELS * np.nan}, "nan"),
        ({"images": PIXELS, "labels": LABELS[:5]}, "6 images"),
        ({"images": PIXELS, "labels": np.arange(6) / 4}, "continuous"),
        ({"images": np.array([PIXELS[0], None], dtype=object)}, "plain arrays"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(arrays, message, tmp_path):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(ValueError, match=f"set.npz.*{message}"):
        load_images(tmp_path / "set.npz")


def write_cifar(root, dataset, label_key, monkeypatch=None):
    """Small files in the official format. With `monkeypatch`, their checksums count as the official ones."""
    (root / dataset.base_folder).mkdir()

    def write(name, content):
        (root / dataset.base_folder / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5(pickle.dumps(content)).hexdigest()]

    batch = {"data": PIXELS.reshape(6, -1), label_key: LABELS.tolist()}
    lists = {key: [write(name, batch) for name, _ in getattr(dataset, key)] for key in ("train_list", "test_list")}
    _, checksum = write(dataset.meta["filename"], {dataset.meta["key"]: ["ant", "bee", "cow"]})
    for key, value in {**lists, "meta": dataset.meta | {"md5": checksum}}.items() if monkeypatch else ():
        monkeypatch.setattr(dataset, key, value)


@pytest.mark.parametrize(
    ("name", "dataset", "key"),
    [("CIFAR-10", datasets.CIFAR10, "labels"), ("cifar100", datasets.CIFAR100, "fine_labels")],
)
def test_cifar_by_name_and_by_folder(name, dataset, key, tmp_path, monkeypatch):
    write_cifar(tmp_path, dataset, key, monkeypatch)
    monkeypatch.setenv("MIREPR_DATA", str(tmp_path))
    for source in (name, tmp_path / dataset.base_folder):
        data = load_images(source)
        assert np.array_equal(data.test.images, PIXELS)
        assert (data.test.labels.tolist(), data.classes) == (LABELS.tolist(), ["ant", "bee", "cow"])


def test_pickles_that_are_not_the_official_ones_are_not_opened(tmp_path):
    write_cifar(tmp_path, datasets.CIFAR10, "labels")
    with pytest.raises(OSError, match="official cifar10 files"):
        load_images(tmp_path)


def test_mnist_by_name(tmp_path, monkeypatch):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 6, 32, 32) + PIXELS[:, 0].tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 6) + bytes(LABELS.tolist()))
    monkeypatch.setenv("MIREPR_DATA", str(tmp_path))
    data = load_images("mnist")
    assert np.array_equal(data.train.images, PIXELS[:, :1])
    assert np.array_equal(data.test.labels, LABELS)


def test_a_failed_download_is_named(tmp_path, monkeypatch):
    def offline(_):
        raise URLError("no network")

    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    monkeypatch.setenv("MIREPR_DATA", str(tmp_path))
    with pytest.raises(OSError, match="cannot download cifar10.*no network"):
        load_images("cifar10")


@given(st.lists(st.integers(0, 5), max_size=60), st.floats(0.05, 0.95))
def test_a_held_out_share_follows_each_class(labels, fraction):
    labels = np.array(labels, dtype=int)
    held = hold_out(labels, fraction, seed=0)
    for label in set(labels):
        size, taken = (labels == label).sum(), held[labels == label].sum()
        assert min(1, size - 1) <= taken < size
        assert abs(taken - fraction * size) <= 1


def test_a_file_of_arrays_takes_one_copy_of_its_images(tmp_path):
    images = np.zeros((2500, 64, 64, 3), np.uint8)
    images[:, 0, 0] = 9
    np.savez(tmp_path / "set.npz", images=images, unused=images)
    tracemalloc.start()
    found = load_images(tmp_path / "set.npz").train.images
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, images.transpose(0, 3, 1, 2))
    assert peak < 1.3 * images.nbytes


def test_empty_files_are_named(tmp_path):
    np.savez(tmp_path / "none.npz")
    np.savez(tmp_path / "zero.npz", images=PIXELS[:0])
    for name in ("nothing.npz", "nothing.npy"):
        (tmp_path / name).touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"cannot read .*{path.name}"):
            load_images(path)
