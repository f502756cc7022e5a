"""Self-supervised training on CIFAR-10, scored by kNN and linear probes.

A preset is only a budget, since `train`'s defaults are the recipe. `full` is for a GPU.

    python recipes/cifar10.py --preset quick --seeds 3
    python recipes/cifar10.py --preset cpu
    python recipes/cifar10.py --preset full --losses pcc --data path/to/cifar10
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from results import print_markdown

import mirepr
from mirepr.cli.summaries import COMPARISON_TITLES, comparison_rows
from mirepr.data import ImageData, load_images

PRESETS = {
    "quick": {"minutes": 1},
    "cpu": {"minutes": 15},
    "full": {
        "minutes": 10,
        "encoder": "quicknet",
        "encoder_options": {"channels": [128, 128, 256, 256, 512, 512], "strides": [2, 1, 2, 1, 1, 1]},
        "view_size": 24,
        "batch_size": 512,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--data", default="cifar10", help="a local copy; the default downloads the official files")
    parser.add_argument("--out", type=Path, default=Path("runs/cifar10"))
    parser.add_argument("--losses", nargs="+", choices=mirepr.list_losses(), default=["infonce"])
    parser.add_argument("--seeds", type=int, default=1, help="how many runs each loss gets")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=int, help="a length in place of the preset's minutes")
    length.add_argument("--steps", type=int, help="a length that repeats a run from another machine")
    parser.add_argument("--every", type=int, default=1, help="use only every n-th training image")
    parser.add_argument("--validation", type=float, help="score on this share of the training set, for tuning")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    settings = PRESETS[args.preset] | {"validation": args.validation, "device": args.device}
    if args.epochs or args.steps:
        settings |= {"minutes": None, "epochs": args.epochs, "steps": args.steps}
    data: str | ImageData = args.data
    if args.every > 1:
        whole = load_images(args.data)
        data = replace(whole, train=whole.train.select(np.arange(0, len(whole.train), args.every)))
    found = mirepr.compare(data, out=args.out / args.preset, losses=args.losses, seeds=args.seeds, **settings)
    print_markdown(["loss", *COMPARISON_TITLES], comparison_rows(found))


if __name__ == "__main__":
    main()
