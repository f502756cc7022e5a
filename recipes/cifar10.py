"""Self-supervised training on CIFAR-10, scored by kNN and linear probes.

python recipes/cifar10.py --preset cpu
python recipes/cifar10.py --preset quick --losses infonce pcc drfc rje js --seeds 3
python recipes/cifar10.py --preset full --losses pcc --data path/to/cifar10
"""

import argparse
from pathlib import Path

from results import print_markdown

import mirepr
from mirepr.cli.summaries import comparison_rows

PRESETS = {
    "quick": {"encoder": "convnet", "view_size": 16, "temperature": 0.2, "epochs": 2, "optimizer": "muon"},
    "cpu": {
        "encoder": "convnet",
        "encoder_options": {"strides": (1, 2, 1, 2, 1)},
        "keep_head": True,
        "views": 4,
        "view_size": 16,
        "min_scale": 0.1,
        "temperature": 0.13,
        "epochs": 10,
        "batch_size": 128,
        "optimizer": "muon",
        "lr": 0.025,
    },
    "full": {
        "encoder": "resnet18",
        "temperature": 0.2,
        "epochs": 200,
        "batch_size": 512,
        "optimizer": "sgd",
        "lr": 0.5,
        "compile": True,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--data", default="cifar10", help="a local copy; the default downloads the official files")
    parser.add_argument("--out", type=Path, default=Path("runs/cifar10"))
    parser.add_argument("--losses", nargs="+", choices=mirepr.list_losses(), default=["infonce"])
    parser.add_argument("--seeds", type=int, default=1, help="how many")
    parser.add_argument("--epochs", type=int, help="in place of the preset's")
    parser.add_argument("--validation", type=float, help="score on this share of the training set, for tuning")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    settings = PRESETS[args.preset] | ({"epochs": args.epochs} if args.epochs else {})
    settings |= {"validation": args.validation, "device": args.device}
    found = mirepr.compare(args.data, out=args.out / args.preset, losses=args.losses, seeds=args.seeds, **settings)
    print_markdown(["loss", "kNN (%)", "linear (%)", "training seconds"], comparison_rows(found))


if __name__ == "__main__":
    main()
