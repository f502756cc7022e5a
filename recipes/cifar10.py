"""Self-supervised training on CIFAR-10, scored by kNN and linear probes.

python recipes/cifar10.py --preset cpu
python recipes/cifar10.py --preset full --loss pcc --data path/to/cifar10
"""

import argparse
from pathlib import Path

import mirepr
from mirepr.experiments import print_markdown

PRESETS = {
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
    parser.add_argument("--loss", choices=mirepr.list_losses(), default="infonce")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--epochs", type=int, help="in place of the preset's")
    parser.add_argument("--validation", type=float, help="score on this share of the training set, for tuning")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    settings = PRESETS[args.preset] | ({"epochs": args.epochs} if args.epochs else {})
    settings |= {"loss": args.loss, "validation": args.validation, "device": args.device}
    rows = []
    for seed in args.seeds:
        run = mirepr.train(args.data, out=args.out / f"{args.preset}-{args.loss}-{seed}", seed=seed, **settings)
        scores = (f"{run.metrics[name]:.1%}" for name in ("knn_top1", "linear_top1"))
        rows.append([seed, *scores, f"{run.metrics['train_seconds']:.0f}"])
    print_markdown(["seed", "kNN", "linear", "training seconds"], rows)


if __name__ == "__main__":
    main()
