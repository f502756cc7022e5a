"""Self-supervised training on CIFAR-10, scored by kNN and linear probes.

python recipes/cifar10.py --preset cpu
python recipes/cifar10.py --preset full --losses infonce --data path/to/cifar10
"""

import argparse
from pathlib import Path

import mirepr
from mirepr.data import load_images

PRESETS = {
    "cpu": {"encoder": "convnet", "epochs": 8, "batch_size": 256},
    "full": {
        "encoder": "resnet18",
        "epochs": 200,
        "batch_size": 512,
        "optimizer": "sgd",
        "lr": 0.5,
        "compile": True,
    },
}
# InfoNCELoss keeps lightly's default of 0.5 so that it can stand in for it. The other losses use their own.
TEMPERATURES = {"infonce": 0.2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--data", default="cifar10", help="a local copy; the default downloads the official files")
    parser.add_argument("--out", type=Path, default=Path("runs/cifar10"))
    parser.add_argument("--losses", nargs="+", choices=mirepr.list_losses(), default=mirepr.list_losses())
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--epochs", type=int, help="in place of the preset's")
    parser.add_argument("--validation", type=float, help="score on this share of the training set, for tuning")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    data, rows = load_images(args.data), []
    settings = PRESETS[args.preset] | ({"epochs": args.epochs} if args.epochs else {})
    for seed in args.seeds:
        for loss in args.losses:
            metrics = mirepr.train(
                data,
                out=args.out / f"{args.preset}-{loss}-{seed}",
                loss=loss,
                temperature=TEMPERATURES.get(loss),
                seed=seed,
                validation=args.validation,
                device=args.device,
                **settings,
            ).metrics
            scores = f"{metrics['knn_top1']:.1%} | {metrics['linear_top1']:.1%}"
            rows.append(f"| {loss} | {seed} | {scores} | {metrics['train_seconds']:.0f} |")
    print("| loss | seed | kNN | linear | training seconds |", "| --- " * 5 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
