"""Each command from start to exit, on a small input and on ten times as much, beside the time to import its libraries.

python evaluation/command_speed.py
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from reporting import describe_hardware, median_seconds, print_markdown

from mirepr.data.builtin.sprites import draw_sprites

SIZES = (1000, 10_000)
TRAINING = "--data images.npz --encoder convnet --epochs 1"
COMMANDS = {
    f"train {TRAINING} --out run": "lightly.loss, timm, sklearn.linear_model, faiss",
    f"compare {TRAINING} --losses pcc,js --seeds 1": "lightly.loss, timm, sklearn.linear_model, faiss",
    "export run --format timm --out exported": "timm",
    "embed run --data images.npz --out features.npz": "timm",
    "probe features.npz": "torch, sklearn.linear_model, faiss",
    "disentangle --data images.npz --epochs 1 --out latents": "pytorch_lightning, timm, sklearn.svm",
    "align a.npy b.npy --out pairs": "pytorch_lightning",
    "audit a.npy b.npy": "pytorch_lightning",
    "retrieve a.npy b.npy": "torch",
    "estimate a.npy b.npy": "torch, scipy.stats",
}
START_UP = {
    "mirepr train --help": ("-m", "mirepr", "train", "--help"),
    "import torch": ("-c", "import torch"),
    "import a loss": ("-c", "from mirepr import PCCLoss"),
}


def write_inputs(folder, rows):
    sprites, random = draw_sprites(rows), np.random.default_rng(0)
    images, factors = sprites["images"], sprites["factors"]
    np.savez(folder / "images.npz", images=images, labels=factors[:, 0], factors=factors)
    a = random.normal(size=(rows, 32))
    np.save(folder / "a.npy", a)
    np.save(folder / "b.npy", a + 2 * random.normal(size=a.shape))


def seconds(folder, *arguments, digits=1):
    call = partial(subprocess.run, [sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
    return f"{median_seconds({'once': call}, rounds=1, seconds_each=0, warm_up=False)['once']:.{digits}f}"


def main():
    rows = {x: [f"`{x.split()[0]}`", seconds(None, "-c", f"import {needs}")] for x, needs in COMMANDS.items()}
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(Path(folder), size)
            for command, row in rows.items():
                row.append(seconds(folder, "-m", "mirepr", *command.split()))
    for name, arguments in START_UP.items():
        print(f"{name}: {seconds(None, *arguments, digits=2)} s")
    print(f"Seconds. {describe_hardware(torch.device('cpu'))}\n")
    print_markdown(["command", "its libraries' imports", *(f"{size:,} rows" for size in SIZES)], rows.values())


if __name__ == "__main__":
    main()
