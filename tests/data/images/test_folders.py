import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from mirepr.data import UNLABELLED, load_images


def write(root, *names, side=8):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side, side), (index, 0, 0)).save(root / name)
    return root


def class_names(data, split):
    return [None if label == UNLABELLED else data.classes[label] for label in split.labels]


def test_files_load_as_a_person_sees_them(tmp_path):
    picture = Image.new("RGB", (16, 16), "white")
    picture.paste("black", (0, 0, 8, 16))
    picture.save(tmp_path / "upper.JPG", quality=95)
    for mode, name in [("L", "grey.png"), ("P", "palette.gif"), ("1", "bits.bmp"), ("CMYK", "print.tiff")]:
        picture.convert(mode).save(tmp_path / name)
    transparent = Image.new("RGBA", (16, 16), (255, 0, 0, 0))
    transparent.paste("black", (0, 0, 8, 16))
    transparent.save(tmp_path / "alpha.png")
    Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 255 + 500).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90).save(tmp_path / "turned.jpeg", exif=exif, quality=95)
    picture.resize((96, 48), Image.Resampling.NEAREST).save(tmp_path / "wide.webp", lossless=True)
    (tmp_path / "__MACOSX").mkdir()
    for junk in (".DS_Store", "._upper.JPG", "__MACOSX/upper.JPG", "notes.txt"):
        (tmp_path / junk).write_text("junk")

    data = load_images(tmp_path)
    assert data.train.images.shape == (9, 3, 16, 16)
    assert data.train.images[..., :7].max() < 5
    assert data.train.images[..., 9:].min() > 250
    assert not data.train.is_labelled


@pytest.mark.parametrize("side", [8, 120])
@pytest.mark.parametrize("keep", [0, 0.6])
def test_a_broken_file_is_named(tmp_path, side, keep):
    broken = write(tmp_path, "a.png", "b.png", "c.png", side=side) / "b.png"
    broken.write_bytes(broken.read_bytes()[: int(keep * broken.stat().st_size)])
    with pytest.warns(UserWarning, match=r"skipped: cannot read .*b\.png: "):
        assert load_images(tmp_path).train.names.tolist() == ["a.png", "c.png"]


def test_labels_match_by_name_across_splits(tmp_path):
    decomposed = unicodedata.normalize("NFD", "Élan")
    write(
        tmp_path,
        "Train/cat/1.png",
        "Train/dog/deep/1.png",
        "Train/élan/1.png",
        f"VAL/{decomposed}/1.png",
        "VAL/dog/1.png",
    )
    data = load_images(tmp_path)
    assert class_names(data, data.train) == ["cat", "dog", "élan"]
    assert class_names(data, data.test) == ["élan", "dog"]


def test_train_can_be_a_class(tmp_path):
    data = load_images(write(tmp_path, "bus/1.png", "train/1.png"))
    assert (data.classes, data.test) == (["bus", "train"], None)


def test_unlabelled_images_train_and_are_not_scored(tmp_path):
    labelled = [f"train/{name}/{i}.png" for name in "ab" for i in range(5)]
    data = load_images(write(tmp_path, *labelled, "unlabeled/1.png", "test/no_class.png")).for_scoring()
    assert class_names(data, data.train) == [*"aaaabbbb", None]
    assert class_names(data, data.test) == ["a", "b"]
    assert not set(data.train.names) & set(data.test.names)


def test_a_folder_that_is_left_out_is_named(tmp_path):
    with pytest.warns(UserWarning, match="extra"):
        load_images(write(tmp_path, "train/a/1.png", "test/a/1.png", "extra/a/1.png"))


@pytest.mark.parametrize("side", [8, 120])
def test_zips_wrappers_and_links_read_as_the_plain_folder_does(tmp_path, side):
    plain = write(tmp_path / "outer" / "set", "train/a/1.png", "train/b/1.png", "test/b/1.png", side=side)
    (tmp_path / "parts").mkdir()
    for split in ("train", "test"):
        shutil.make_archive(tmp_path / "parts" / split, "zip", plain, split)
    whole = shutil.make_archive(tmp_path / "whole", "zip", tmp_path / "outer")
    (plain / "train" / "a" / "loop").symlink_to(plain)
    for source in (plain, plain.parent, tmp_path / "parts", whole):
        data = load_images(source)
        pixels = torch.cat(list(data.train.batches(side, 1, workers=2)))
        assert (pixels[:, 0, 0, 0] * 255).round().tolist() == [0, 1]
        assert (class_names(data, data.train), class_names(data, data.test)) == (["a", "b"], ["b"])


def test_large_images_stay_on_disk(tmp_path):
    write(tmp_path, "1.png", "2.png", side=300)
    assert load_images(tmp_path).train.store.held is None
    assert load_images(tmp_path).image_size == 224
    assert load_images(tmp_path, image_size=32).train.images.shape == (2, 3, 32, 32)


def test_empty_and_missing_folders_are_named(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        load_images(tmp_path)
    with pytest.raises(FileNotFoundError, match="cifar10"):
        load_images(tmp_path / "absent")
