import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from mirepr.data import read_captions

PAIRS = [("2.png", 'a 12" pipe, bent'), ("2.png", "NA"), ("0.png", "un café"), ("1.png", "=1+1"), ("0.png", "a cup")]
FRAME = pd.DataFrame(PAIRS, columns=["File Name", "Caption"])
BY_FILE = FRAME.groupby("File Name", sort=False)["Caption"].agg(list)
COCO = {
    "images": [{"id": 10 + number, "file_name": f"{number}.png"} for number in range(4)],
    "annotations": [{"image_id": 10 + int(file[0]), "id": 0, "caption": f"{text}\n"} for file, text in PAIRS],
}


def karpathy(split_of=lambda file: "test"):
    images = [
        {"filepath": "val2014", "filename": file, "split": split_of(file), "sentences": [{"raw": x} for x in texts]}
        for file, texts in BY_FILE.items()
    ]
    return {"dataset": "coco", "images": images}


WRITERS = {
    "captions.csv": lambda path: FRAME.to_csv(path, index=False),
    "indexed.csv": lambda path: FRAME.to_csv(path, sep=";", encoding="utf-8-sig"),
    "no_header.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False, header=False),
    "swapped.csv": lambda path: FRAME.iloc[:, ::-1].set_axis(["words", "photo"], axis=1).to_csv(path, index=False),
    "stems.csv": lambda path: FRAME.replace(r"\.png", "", regex=True).to_csv(path, index=False),
    "lists.csv": lambda path: BY_FILE.to_csv(path),
    "wide.csv": lambda path: BY_FILE.apply(pd.Series).add_prefix("caption_").to_csv(path),
    "flickr.token": lambda path: path.write_text("".join(f"{a}#{n}\t{b}\n" for n, (a, b) in enumerate(PAIRS)), "utf-8"),
    "metadata.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "records.json": lambda path: BY_FILE.reset_index().to_json(path, orient="records"),
    "mapping.json": lambda path: BY_FILE.to_json(path),
    "captions_val.json": lambda path: path.write_text(json.dumps(COCO)),
    "dataset_coco.json": lambda path: path.write_text(json.dumps(karpathy())),
}


@pytest.fixture
def folder(tmp_path):
    (images := tmp_path / "data" / "images").mkdir(parents=True)
    for number in range(4):
        Image.new("RGB", (8, 6), (number, 0, 0)).save(images / f"{number}.png")
    return images.parent


def pairs_of(data):
    """By each image's pixels, and not its name."""
    return sorted(
        (f"{data.images.picture(row).getpixel((0, 0))[0]}.png", x)
        for row, x in zip(data.image_rows, data.texts, strict=True)
    )


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_pairs(name, folder):
    WRITERS[name](folder / name)
    data = read_captions(folder)
    assert pairs_of(data) == sorted(PAIRS)
    assert data.names.tolist() == ["images/2.png", "images/0.png", "images/1.png"]


def test_captions_in_a_zip_beside_each_image_or_in_memory(folder, tmp_path):
    for given in (FRAME, BY_FILE.to_dict(), COCO, BY_FILE.to_frame()):
        assert pairs_of(read_captions(folder, given)) == sorted(PAIRS)
    WRITERS["captions.csv"](folder / "captions.csv")
    assert pairs_of(read_captions(shutil.make_archive(tmp_path / "all", "zip", folder))) == sorted(PAIRS)
    assert pairs_of(read_captions(folder / "captions.csv")) == sorted(PAIRS)
    for file, texts in BY_FILE.items():
        (folder / "images" / file).with_suffix(".txt").write_text("\n".join(texts), "utf-8")
    assert pairs_of(read_captions(folder / "images")) == sorted(PAIRS)


def test_a_split_needs_only_its_own_images(folder):
    document = karpathy(lambda file: "test" if file == "0.png" else "restval")
    assert read_captions(folder, document).splits.tolist() == ["restval", "test", "restval"]
    (folder / "images" / "1.png").unlink()
    assert read_captions(folder, document, "auto").texts == ["un café", "a cup"]
    with pytest.raises(ValueError, match="1 of 3 images .* such as 'val2014/1.png'"):
        read_captions(folder, document)
    with pytest.raises(ValueError, match="no split named 'val', only restval, test"):
        read_captions(folder, document, "val")


def test_other_columns_follow_the_captions(folder):
    frame = FRAME.assign(group=list("aabcb"), Caption=["x", None, "y", " ", "z"])
    data = read_captions(folder, frame)
    assert (data.texts, data.column("GROUP").tolist()) == (list("xyz"), list("abb"))
    assert np.array_equal(data.image_rows, [0, 1, 1])
    assert read_captions(folder, frame, column="group").texts == list("aabcb")


@pytest.mark.parametrize(
    ("captions", "message"),
    [
        (None, "are not there"),
        (FRAME.set_axis(["file", "a"], axis=1).assign(b="words"), "which of the columns"),
        (FRAME[["Caption"]], "one column that names the images"),
        (FRAME.assign(split=["train", "test", "train", "train", "train"]), "2.png in two splits"),
        ({"images": COCO["images"], "annotations": [{"image_id": 10, "bbox": []}]}, "has no 'caption'"),
    ],
)
def test_what_cannot_be_read_is_named(captions, message, folder):
    with pytest.raises(ValueError, match=message):
        read_captions(folder, captions)


def test_two_files_of_captions_are_not_chosen_between(folder):
    for name in ("captions.csv", "captions_val.json"):
        WRITERS[name](folder / name)
    with pytest.raises(ValueError, match="any of captions.csv, captions_val.json"):
        read_captions(folder)
