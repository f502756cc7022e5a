import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from mirepr.data import load_images
from mirepr.data.images.scanning import ranks_share_reading

PIXELS = np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
LABELS = np.arange(12) // 6
NAMES = [f"{['cat', 'dog'][label]}/{row:02}.png" for row, label in enumerate(LABELS)]


class Made(Dataset):
    def __init__(self, make, count=12):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.make(row)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("listed") / "images"
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)
    return root


def class_names(data, split):
    return [data.classes[label] if label >= 0 else None for label in split.labels]


@pytest.mark.parametrize(
    "image", [lambda row: Image.fromarray(PIXELS[row]), PIXELS.__getitem__, lambda row: EXPECTED[row] / 255]
)
@pytest.mark.parametrize(
    ("item", "is_labelled"),
    [
        (lambda x, y: x, False),
        (lambda x, y: (x,), False),
        (lambda x, y: (x, torch.tensor(y)), True),
        (lambda x, y: [x, "ab"[y], "more"], True),
        (lambda x, y: {"id": 1, "Label": y, "pixel_values": x}, True),
        (lambda x, y: {"photo": x, "target": np.eye(2)[y]}, True),
        (lambda x, y: (x, np.zeros((8, 8))), False),
        (lambda x, y: (x, random.random()), False),
    ],
)
def test_items_of_every_form(image, item, is_labelled):
    items = [item(image(row), LABELS[row]) for row in range(12)]
    for source in (items, Made(items.__getitem__)):
        split = load_images(source).train
        assert torch.equal(split.images, EXPECTED)
        assert split.labels.tolist() == (LABELS.tolist() if is_labelled else [-1] * 12)


def test_torchvisions_datasets_keep_their_classes(folder):
    data = load_images({"train": Subset(ImageFolder(folder), range(10)), "val": TensorDataset(EXPECTED[10:])})
    assert class_names(data, data.train) == ["cat"] * 6 + ["dog"] * 4
    assert torch.equal(data.test.images, EXPECTED[10:])


def test_a_dataset_that_normalises_is_refused(folder):
    normalising = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.4, 0.5, 0.6], [0.2] * 3)])
    with pytest.raises(ValueError, match="normalised already"):
        load_images(ImageFolder(folder, normalising))


def test_a_random_dataset_reads_the_same_each_time_and_leaves_the_generators_alone(folder):
    dataset = ImageFolder(folder, transforms.RandomCrop(4))
    before = torch.get_rng_state(), random.getstate()
    with pytest.warns(UserWarning, match="transform="):
        assert load_images(dataset).fingerprint() == load_images(dataset).fingerprint()
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


def test_a_dataset_that_does_not_fit_is_read_when_needed(monkeypatch):
    monkeypatch.setattr("mirepr.data.images.scanning.memory_for_images", lambda: 0)
    split = load_images(Made(lambda row: PIXELS[row % 12], 60)).train
    assert split.store.held is None
    assert torch.equal(torch.cat(list(split.batches(8, 7, workers=2))), EXPECTED.repeat(5, 1, 1, 1) / 255)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (DataLoader([1]), TypeError, r"\.dataset"),
        (iter([1]), TypeError, "read by index"),
        (Made(lambda row: ([EXPECTED[0], EXPECTED[1]], 0)), ValueError, "item 0.*several views"),
        (Made(lambda row: {"text": "a"}), ValueError, "no image among"),
        ([PIXELS[0], np.zeros((8, 8, 13))], ValueError, "same bands.*item 1 has 13"),
        (["absent.png"], ValueError, "absent.png: No such file"),
        ([], ValueError, "no images"),
    ],
)
def test_what_cannot_be_read_is_named(source, error, message):
    with pytest.raises(error, match=message):
        load_images(source)


def test_hugging_face(folder):
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=["kitten", "hound"])})

    def made(images, labels):
        return datasets.Dataset.from_dict({"img": images, "kind": labels}, features)

    train = made([str(folder / name) for name in NAMES[:8]], LABELS[:8])
    held = [*map(Image.fromarray, PIXELS[8:])]
    data = load_images(datasets.DatasetDict(train=train, test=made(held, [-1] * 4), validation=made(held, LABELS[8:])))
    assert torch.equal(torch.cat([data.train.images, data.test.images]), EXPECTED)
    assert class_names(data, data.test) == ["hound"] * 4
    assert torch.equal(load_images(train.with_format("torch")).train.images, EXPECTED[:8])
    mirrored = train.with_transform(lambda rows: {"image": [np.asarray(x)[:, ::-1] for x in rows["img"]]})
    assert torch.equal(load_images(mirrored).train.images, EXPECTED[:8].flip(3))
    arrays = datasets.Dataset.from_dict({"image": PIXELS.tolist(), "label": LABELS})
    assert torch.equal(load_images(arrays).train.images, EXPECTED)


def test_a_list_keeps_its_order_and_one_file_is_one_image(folder):
    paths = [folder / name for name in NAMES[::-1]]
    data = load_images(paths)
    assert torch.equal(data.train.images, EXPECTED.flip(0))
    assert data.paths == paths
    assert load_images({"images": paths, "labels": LABELS}).train.labels.tolist() == LABELS.tolist()
    assert torch.equal(load_images(paths[0]).train.images, EXPECTED[-1:])


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: frame.to_csv(path),
        lambda frame, path: frame.replace({"label": {"cat": " cat"}}).assign(set=[1, 2] * 6).to_csv(path),
        lambda frame, path: frame.assign(label=frame.label.where(frame.index != 2, "CAT")).to_csv(path),
        lambda frame, path: frame.to_csv(path, sep=";", index=False, header=["Bild", "Art"]),
        lambda frame, path: frame.to_csv(path, index=False, header=False),
        lambda frame, path: frame.assign(path=frame.path.str.replace("/", "\\")).to_csv(path, index=False),
        lambda frame, path: frame.assign(path=frame.path.str[-6:]).to_csv(path, index=False),
        lambda frame, path: frame.assign(path=frame.path.str[-6:-4]).to_csv(path, index=False, header=["id", "breed"]),
        lambda frame, path: frame.assign(path=f"{path.parent}/" + frame.path).to_csv(path, index=False),
    ],
)
def test_a_table_of_paths(write, folder):
    frame = pd.DataFrame({"path": [f"images/{name}" for name in NAMES], "label": [name[:3] for name in NAMES]})
    write(frame[::-1], folder.parent / "table.csv")
    data = load_images(folder.parent / "table.csv")
    assert torch.equal(data.train.images, EXPECTED.flip(0))
    assert class_names(data, data.train) == ["dog"] * 6 + ["cat"] * 6


def test_a_table_with_splits_gaps_and_stored_images(folder, tmp_path):
    stored = [{"bytes": (folder / name).read_bytes(), "path": None} for name in NAMES]
    labels, splits = [None, *"ababababab", "a"], ["train", "Training"] * 4 + ["Valid"] * 4
    for images in (stored, [str(folder / name) for name in NAMES]):
        pd.DataFrame({"image": images, "kind": labels, "split": splits}).to_parquet(tmp_path / "set.parquet")
        data = load_images(tmp_path / "set.parquet")
        assert torch.equal(data.test.images, EXPECTED[8:])
        assert class_names(data, data.train) + class_names(data, data.test) == labels


def test_a_tables_missing_file_is_named(folder, tmp_path):
    (tmp_path / "table.csv").write_text(f"path,label\n{folder / NAMES[0]},a\nabsent.png,b")
    with pytest.raises(ValueError, match="absent.png"):
        load_images(tmp_path / "table.csv")


def test_ranks_each_check_a_part_and_all_learn_the_whole(monkeypatch):
    monkeypatch.setattr("mirepr.data.images.scanning.memory_for_images", lambda: 0)
    reads, sent, meeting = ([], []), [None, None], threading.Barrier(2)
    rank = threading.local()

    def all_gather_object(every, own):
        sent[rank.own] = own
        meeting.wait(10)
        every[:] = sent
        meeting.wait(10)

    group = {"is_available": lambda: True, "is_initialized": lambda: True, "get_world_size": lambda: 2}
    group |= {"get_rank": lambda: rank.own, "all_gather_object": all_gather_object}
    monkeypatch.setattr("mirepr.data.images.scanning.distributed", SimpleNamespace(**group))

    def load(own):
        rank.own = own
        with ranks_share_reading():
            return load_images(Made(lambda row: reads[own].append(row) or (PIXELS[row % 12], row % 2), 64), workers=0)

    with ThreadPoolExecutor(2) as pool:
        found = [data.fingerprint() for data in pool.map(load, (0, 1))]
    assert found == [load_images([(PIXELS[row % 12], row % 2) for row in range(64)]).fingerprint()] * 2
    assert max(reads[0]) == 31
    assert not set(reads[1]) & set(range(8, 32))


def test_a_tables_row_numbers_are_not_taken_for_numbered_files(tmp_path):
    for row, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / f"{row}.png")
    frame = pd.DataFrame({"id": range(11, -1, -1), "label": LABELS})
    frame.to_csv(tmp_path / "table.csv")
    assert torch.equal(load_images(tmp_path / "table.csv").train.images, EXPECTED.flip(0))
    frame.to_csv(tmp_path / "table.csv", index_label="row")
    with pytest.raises(ValueError, match="'row', 'id'.*could each"):
        load_images(tmp_path / "table.csv")


def test_workers_do_not_share_a_datasets_place_in_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr("mirepr.data.images.scanning.memory_for_images", lambda: 0)
    np.tile(PIXELS, (5, 1, 1, 1)).tofile(tmp_path / "pixels")
    with (tmp_path / "pixels").open("rb", buffering=0) as file:

        def read(row):
            file.seek(row * PIXELS[0].size)
            time.sleep(0.001)
            return np.frombuffer(file.read(PIXELS[0].size), np.uint8).reshape(8, 8, 3)

        found = torch.cat(list(load_images(Made(read, 60), workers=2).train.batches(8, 60, workers=2)))
    assert torch.equal(found, EXPECTED.repeat(5, 1, 1, 1) / 255)
