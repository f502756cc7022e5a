"""`train` at its defaults on several kinds of images, beside what needs no training. Every figure is on a test split.

Each option names a local copy of one data set: CIFAR-10, TensorFlow's flower photos, the Free Spoken Digit Dataset,
and UCI Multiple Features. With --pretrained, a ResNet-18 is adapted in place of a net from scratch.

    python recipes/image_sets.py --flowers path/to/flowers --fsdd path/to/fsdd --mfeat path/to/mfeat
    python recipes/image_sets.py --flowers path/to/flowers --fsdd path/to/fsdd --pretrained
"""

import argparse
import io
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from comparison import read_files
from results import print_markdown

import mirepr
from mirepr.cli.summaries import mean_and_sd

SIDE, WINDOW, HOP, DECADES = 64, 256, 128, 6
TEST_TAKES = 5  # the official split


def spectrogram(wav: bytes) -> np.ndarray:
    """A recording's first second as a square image of log-mel power."""
    with wave.open(io.BytesIO(wav)) as file:
        rate = file.getframerate()
        samples = torch.tensor(np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15).float()
    samples = F.pad(samples, (0, (SIDE - 1) * HOP - len(samples)))
    power = samples.stft(2 * WINDOW, HOP, WINDOW, torch.hann_window(WINDOW), return_complex=True).abs() ** 2
    mels = torch.log1p(torch.linspace(0, rate / 2, len(power)) / 700)
    centres = torch.linspace(0, mels[-1], SIDE + 2)
    bands = (1 - (mels - centres[1:-1, None]).abs() / centres[1]).clamp_min(0) @ power
    level = (1 + (bands / bands.max()).log10() / DECADES).clamp_min(0)
    return (255 * level).round().byte().flip(0).numpy()


def spectrograms(folder: Path) -> dict[str, np.ndarray]:
    files = read_files(folder, "*_*_*.wav")
    digits, _, takes = np.array([name.removesuffix(".wav").split("_") for name in files]).T
    images, is_test = np.stack([spectrogram(wav) for wav in files.values()]), takes.astype(int) < TEST_TAKES
    labels = digits.astype(int)
    return {
        "x_train": images[~is_test],
        "y_train": labels[~is_test],
        "x_test": images[is_test],
        "y_test": labels[is_test],
    }


def mfeat_pixels(folder: Path) -> dict[str, np.ndarray]:
    (text,) = read_files(folder, "mfeat-pix.csv").values()
    table = np.loadtxt(io.BytesIO(text), delimiter=",", skiprows=1)
    return {"images": table[:, :-1].reshape(-1, 16, 15) / 6, "labels": table[:, -1].astype(int)}


READERS = {"cifar10": str, "flowers": str, "fsdd": spectrograms, "mfeat": mfeat_pixels}


def row(title: str, runs: list[dict[str, Any]], prefix: str = "") -> list[str]:
    names = ("backbone_knn_top1", "knn_top1", "linear_top1")
    return [title, *(mean_and_sd([run[prefix + name] for run in runs], scale=100) for name in names)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in READERS:
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--image-size", type=int, help="in place of the default")
    parser.add_argument("--steps", type=int, help="in place of the default length")
    parser.add_argument("--seeds", type=int, default=1, help="how many runs each data set gets")
    parser.add_argument("--out", type=Path, default=Path("runs/image-sets"))
    args = parser.parse_args()

    options = {"pretrained": args.pretrained, "image_size": args.image_size, "steps": args.steps, "baseline": True}
    for name, read in READERS.items():
        if (path := getattr(args, name)) is None:
            continue
        data, folder = read(path), args.out / (f"{name}-pretrained" if args.pretrained else name)
        runs = [mirepr.train(data, out=folder / str(seed), seed=seed, **options) for seed in range(args.seeds)]
        scores, side = [run.metrics for run in runs], runs[0].settings["image_size"]
        if args.pretrained:
            plain = mirepr.probe("resnet18", data, image_size=side, whiten=False)
            reference = row("start, not whitened", [plain | {"backbone_knn_top1": plain["knn_top1"]}])
        else:
            reference = row("pixels", [mirepr.probe(torch.nn.Flatten(), data, image_size=min(side, 32), whiten=True)])
        rows = [reference, row("start", scores, "untrained_"), row("trained", scores)]
        print_markdown([name, "kNN before whitening (%)", "kNN (%)", "linear (%)"], rows)


if __name__ == "__main__":
    main()
