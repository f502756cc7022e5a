"""Reading images and making their views, each beside a peer in the same run, on the CPU.

python evaluation/pipeline_speed.py --photos path/to/photos --small path/to/cifar10
"""

import argparse
import tempfile
import time
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lightly.transforms import SimCLRTransform
from PIL import Image
from reporting import describe_hardware, print_markdown
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from mirepr.data import BatchAugment, load_images
from mirepr.data.images.views import ViewBatches
from mirepr.data.images.workers import default_workers
from mirepr.messages import silenced


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def exhaust(batches):
    for _ in batches:
        pass


def row(task, count, ours, peer_name, peer):
    return [task, f"{count / ours:,.0f}", peer_name, f"{count / peer:,.0f}", f"{peer / ours:.1f}×"]


def write_photos(source, folder, count):
    """JPEG files of ImageNet's usual size. Grain stands in for the detail that an enlarged photo lacks."""
    random, images = np.random.default_rng(0), load_images(source).train
    (folder / "photos").mkdir()
    for index, picture in enumerate(images.select(random.permutation(len(images))[:count]).pictures()):
        pixels = np.asarray(picture.resize((500, 375))) + random.integers(-10, 11, (375, 500, 1), np.int16)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "photos" / f"{index}.jpg", quality=92)


def photo_views(folder, count):
    """Two views at 224 px, with lightly's default crops, colours and blur on both sides."""
    dataset = ImageFolder(folder, SimCLRTransform(224, normalize=None))
    loader = DataLoader(dataset, 64, shuffle=True, num_workers=default_workers(), persistent_workers=True)
    peer = min(seconds(lambda: exhaust(loader)) for _ in range(2))

    def start():
        augment = BatchAugment(224, min_scale=0.08, color_strength=1.0, blur_probability=0.5)
        batches = ViewBatches(load_images(folder).train, augment, batch_size=64)
        exhaust(batches.epoch(0))
        return batches

    def later_epoch():
        batches = start()
        best = min(seconds(lambda: exhaust(batches.epoch(1))) for _ in range(2))
        batches.close()
        return best

    times = {"a first epoch, with the check of every file": min(seconds(lambda: start().close()) for _ in range(2))}
    times["later epochs"] = later_epoch()
    with patch("mirepr.data.images.crops.memory_for_images", lambda: 0):
        times["later epochs, if none fit in memory"] = later_epoch()
    for name, ours in times.items():
        yield row(f"two 224 px views of JPEG files: {name}", count, ours, "lightly `SimCLRTransform`", peer)


def small_images(zips, folder):
    for path in Path(zips).glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
    loaders = [
        DataLoader(ImageFolder(folder / name, pil_to_tensor), 256, num_workers=default_workers())
        for name in ("train", "test")
    ]
    count, peer = sum(len(x.dataset) for x in loaders), seconds(lambda: [exhaust(x) for x in loaders])
    for name, source in (("zips", zips), ("folders", folder)):
        ours = seconds(lambda source=source: load_images(source).fingerprint())
        yield row(
            f"reading {count:,} small files in {name}", count, ours, "torchvision `ImageFolder`, on folders", peer
        )

    images = load_images(folder / "test").train.select(slice(4096))
    transform = SimCLRTransform(32, cj_strength=0.5, min_scale=0.2, gaussian_blur=0, normalize=None)
    loader = DataLoader(
        list(images.pictures()), 256, num_workers=default_workers(), collate_fn=lambda x: len([*map(transform, x)])
    )
    batches = ViewBatches(images, BatchAugment(32), batch_size=256)
    ours = min(seconds(lambda: exhaust(batches.epoch(0))) for _ in range(3))
    yield row(
        "two 32 px views, from memory", len(images), ours, "lightly `SimCLRTransform`", seconds(lambda: exhaust(loader))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", help="a folder or zip of photos, from which the JPEG files are made")
    parser.add_argument("--small", help="a folder of zips that hold small images as train/<class>/ and test/<class>/")
    parser.add_argument("--count", type=int, default=768, help="how many photos to use, as a multiple of 64")
    args, rows = parser.parse_args(), []
    with silenced(), tempfile.TemporaryDirectory() as photos, tempfile.TemporaryDirectory() as small:
        if args.photos:
            write_photos(args.photos, Path(photos), args.count)
            rows += photo_views(photos, args.count)
        if args.small:
            rows += small_images(args.small, Path(small))
    print(f"Images per second. {describe_hardware(torch.device('cpu'))}\n")
    print_markdown(["task", "mirepr", "peer", "its rate", "speed"], rows)


if __name__ == "__main__":
    main()
