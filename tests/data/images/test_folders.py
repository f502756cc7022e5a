import shutil
import struct
import unicodedata
import zipfile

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


PETS = ["cat/1.png", "cat/2.png", "dog/1.png"]


def under(*folders):
    return [f"{folder}/{name}" for folder in folders for name in PETS]


@pytest.mark.parametrize(
    ("names", "test_folder", "unlabelled"),
    [
        (under("training_set", "test_set"), "test_set", 0),
        (under("seg_train/seg_train", "seg_test/seg_test"), "seg_test", 0),
        (under("train2017", "Val2017"), "Val2017", 0),
        (under("train/train", "test"), "test", 0),
        (under("images", "test"), "test", 0),
        (under("val", "test"), "test", 0),
        (under("train", "val", "test"), "test", 0),
        ([*under("train", "val"), "test/1.png"], "val", 0),
        ([*under("train", "valid"), "test/unknown/1.png"], "valid", 0),
        ([name.replace("/", f"/{split}/") for split in ("train", "test") for name in PETS], "/test/", 0),
        ([*under("set/train", "set/test"), "docs/figure.png"], "set/test", 0),
        ([*PETS, *under("test")], "test", 0),
        (under("train/train"), None, 0),
        ([*under("images"), "preview.png"], None, 1),
        ([*PETS, "unlabeled/1.png"], None, 1),
        ([*under("labeled"), "unlabeled/x/1.png"], None, 1),
        ([*PETS, "runs/a/.lock.png", "runs/a/views.png"], None, 0),
    ],
)
def test_layouts(names, test_folder, unlabelled, tmp_path):
    write(tmp_path, *names)
    for lock in tmp_path.rglob(".lock.png"):
        lock.rename(lock.with_name(".lock"))
    data = load_images(tmp_path)
    assert sorted(class_names(data, data.train), key=str) == [None] * unlabelled + ["cat", "cat", "dog"]
    if test_folder is None:
        assert data.test is None
    else:
        assert class_names(data, data.test) == ["cat", "cat", "dog"]
        assert all(test_folder in name for name in data.test.names)


def test_tiny_imagenet_is_scored_on_held_out_training_images(tmp_path, caplog):
    labelled = [f"train/{name}/images/{index}.png" for name in ("n01", "n02") for index in range(5)]
    data = load_images(write(tmp_path, *labelled, "val/images/1.png", "test/images/1.png")).for_scoring()
    assert (data.classes, len(data.train), class_names(data, data.test)) == (["n01", "n02"], 8, ["n01", "n02"])
    assert "held out" in caplog.text


@pytest.mark.parametrize(
    "classes", [["bullet train", "cab", "cat", "dog", "test tube"], ["invalid", "valid"], ["bus", "train"]]
)
def test_classes_whose_names_hold_a_splits(classes, tmp_path):
    assert load_images(write(tmp_path, *(f"{name}/images/1.png" for name in classes))).classes == classes


def test_folders_that_could_be_splits_are_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match=r"\(monday, tuesday\).*\(cat, dog\)"):
        load_images(write(tmp_path, *under("monday", "tuesday")))


def test_zips_named_as_splits_and_a_stray_beside_them(tmp_path, caplog):
    source = write(tmp_path / "source", *under("train", "test"))
    for split in ("train", "test"):
        shutil.make_archive(tmp_path / "zips" / f"pets_{split}", "zip", source / split)
    data = load_images(write(tmp_path / "zips", "preview.png"))
    assert class_names(data, data.train) == class_names(data, data.test) == ["cat", "cat", "dog"]
    assert "preview.png" in caplog.text


def test_the_report_counts_skipped_files_unlabelled_images_and_copies(tmp_path, caplog):
    write(tmp_path, *PETS, "dog/2.jp2", "loose.png")
    shutil.copy(tmp_path / "cat/1.png", tmp_path / "cat/again.png")
    for name in ("a.heic", "b.HEIC", "notes.txt"):
        (tmp_path / "cat" / name).write_text("x")
    load_images(tmp_path)
    for part in ("6 training images", "(cat, dog)", "2 .heic, 1 .txt", "not scored: 1", "cat/1.png and cat/again.png"):
        assert part in caplog.text


def test_unread_files_are_refused_if_they_are_most_and_annotations_are_not(tmp_path):
    write(tmp_path, "1.png", "2.png")
    for name in ("1.xml", "2.xml", "1.txt", "2.txt", "1.mat", "2.mat", "1.cr2"):
        (tmp_path / name).write_text("x")
    assert len(load_images(tmp_path).train) == 2
    for index in range(3, 6):
        (tmp_path / f"{index}.heic").write_text("x")
    with pytest.raises(ValueError, match="most files.*3 .heic"):
        load_images(tmp_path)


@pytest.mark.parametrize("side", [40, 200])
@pytest.mark.parametrize("progressive", [False, True])
def test_the_fingerprint_follows_the_images_that_are_used(side, progressive, tmp_path):
    root, random = tmp_path / "set", np.random.default_rng(0)

    def save(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).save(
            root / name, progressive=progressive
        )

    for name in [*under("train", "test"), "test/dog/cut.png"]:
        save(name.replace("png", "jpg"))
    cut = root / "test/dog/cut.jpg"
    cut.write_bytes(cut.read_bytes()[:-300])
    with pytest.warns(UserWarning, match="cut.jpg.*truncated"):
        first = load_images(root).fingerprint()
    cut.unlink()
    assert load_images(shutil.make_archive(tmp_path / "moved", "zip", root)).fingerprint() == first
    save("train/cat/2.jpg")
    assert load_images(root).fingerprint() != first


def test_a_tag_of_the_wrong_type_does_not_stop_a_turn(tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    Image.new("RGB", (20, 10)).save(tmp_path / "1.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    split = load_images(tmp_path).train
    assert (split.picture(0).size, split.shapes.tolist()) == ((10, 20), [[20, 10]])


def test_a_jpeg_past_pillows_limit_is_read_small(tmp_path, monkeypatch):
    Image.new("L", (400, 400), 51).save(tmp_path / "huge.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 20_000)
    monkeypatch.setattr("mirepr.data.images.decoding._LARGEST_DECODED_PIXELS", 40_000)
    split = load_images(tmp_path).train
    assert next(split.batches(8, 1)).unique().tolist() == pytest.approx([0.2])
    assert (split.picture(0).size, Image.MAX_IMAGE_PIXELS) == ((100, 100), 20_000)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("compress_type", 9, "deflate64"), ("flag_bits", 1, "password"), ("file_size", 2**31 - 1, "1 GB")],
)
def test_a_zip_that_cannot_be_read_is_refused_at_once(field, value, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("1.png", b"x")
        setattr(archive.getinfo("1.png"), field, value)
    with pytest.raises(ValueError, match=f"set.zip.*{message}"):
        load_images(tmp_path / "set.zip")


def test_forked_workers_read_a_zip_and_name_a_broken_image(tmp_path, monkeypatch):
    source = write(tmp_path / "source", *(f"{index:03}.png" for index in range(256)))
    (source / "100a.png").write_bytes(b"x")
    monkeypatch.setattr("mirepr.data.images.scanning._WORTH_FORKING", 1)
    with pytest.warns(UserWarning, match="100a.png: it is not an image"):
        data = load_images(shutil.make_archive(tmp_path / "set", "zip", source), workers=2)
    assert data.train.images[:, 0, 0, 0].tolist() == list(range(256))


def test_an_image_size_past_the_limit():
    with pytest.raises(ValueError, match="at most 4,096"):
        load_images(image_size=100_000)
