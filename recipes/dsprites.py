"""Disentangling dSprites by the paper's method, over five seeds. evaluation/dsprites_baselines.py adds the baselines.

python recipes/dsprites.py [--data path/to/a/subset.npz]
"""

import argparse
import statistics
from pathlib import Path

from results import print_markdown

import mirepr

SCORES = ("mig", "dci", "sap", "factorvae_score")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="dsprites", help="the default downloads the official file")
    parser.add_argument("--out", type=Path, default=Path("runs/dsprites"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    args = parser.parse_args()

    runs = {
        seed: mirepr.disentangle(args.data, out=args.out / f"default-{seed}", method="paper", seed=seed).metrics
        for seed in args.seeds
    }
    rows = []
    for seed, run in runs.items():
        latents = ", ".join(str(run["best_latents"][factor]["latent"]) for factor in ("x", "y", "scale"))
        rows.append([seed, *(f"{run[name]:.3f}" for name in SCORES), latents, f"{run['train_seconds']:.0f}"])
    rows.append(
        ["median", *(f"{statistics.median(run[name] for run in runs.values()):.3f}" for name in SCORES), "", ""]
    )
    print_markdown(["seed", "MIG", "DCI", "SAP", "FactorVAE", "latents of x, y, scale", "training seconds"], rows)


if __name__ == "__main__":
    main()
