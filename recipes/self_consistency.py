"""The three tests of Song and Ermon (2020), which need no known MI. X is an image, and Y its top rows.

Independence: against another image, the estimate should be 0. Data processing: adding a function of each side
should leave it as it is. Additivity: two independent pairs together should double it. Images are grey, at 16 px.

    python recipes/self_consistency.py --data cifar10
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from estimator_training import Batch, train
from matplotlib.figure import Figure
from results import cached_result, print_markdown
from torch import Tensor

from mirepr import NeuralEstimator, SeparableCritic, estimate_mi
from mirepr.data import load_images
from mirepr.evaluation.plots import save_figure

SIDE, BATCH_SIZE, KEPT_ROWS = 16, 64, (2, 4, 8, 16)
METHODS = ("infonce", "mine", "smile", "pcc", "auto")
IDEAL_RATIOS = {"data processing": 1, "additivity": 2}


@functools.cache
def read_images(source: str) -> list[Tensor]:
    data = load_images(source).for_scoring()
    grey = [F.adaptive_avg_pool2d(split.images.float().mean(1), SIDE).flatten(1) for split in (data.train, data.test)]
    return [(images - grey[0].mean()) / grey[0].std() for images in grey]


def make_pairs(images: Tensor, count: int, test: str, rows: int) -> Batch:
    x, other = images[torch.randperm(len(images))[: 2 * count]].chunk(2)
    y = x[:, : rows * SIDE]
    if test == "data processing":
        return torch.cat([x, x], 1), torch.cat([y, y[:, :-SIDE]], 1)
    if test == "additivity":
        return torch.cat([x, other], 1), torch.cat([y, other[:, : rows * SIDE]], 1)
    return x, other if test == "independence" else y


def measure(method: str, test: str, rows: int, source: str, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    images, held_out = read_images(source)
    x, y = make_pairs(images, min(2000, len(images) // 2), test, rows)
    if method == "auto":
        return estimate_mi(x, y, seed=seed).mi
    widths = x.shape[1], y.shape[1]
    estimator = NeuralEstimator(method, *widths, critic=SeparableCritic(*widths, hidden=128))
    train(estimator, (make_pairs(images, BATCH_SIZE, test, rows) for _ in range(steps)))
    return float(np.mean([estimator.estimate(*make_pairs(held_out, BATCH_SIZE, test, rows)).mi for _ in range(100)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10", help="small images, such as mnist or a local copy")
    parser.add_argument("--out", type=Path, default=Path("runs/self-consistency"))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    measured = functools.partial(cached_result, args.out, measure, source=args.data, steps=args.steps, seed=args.seed)

    figure, table = Figure(figsize=(10, 3.2), layout="constrained"), []
    first, *others = figure.subplots(1, 3)
    for method in METHODS:
        independent = measured(method=method, test="independence", rows=SIDE)
        plain, *changed = (
            np.array([measured(method=method, test=test, rows=rows) for rows in KEPT_ROWS])
            for test in ("plain", *IDEAL_RATIOS)
        )
        first.plot((0, *KEPT_ROWS), (independent, *plain), marker="o", label=method)
        for axes, values in zip(others, changed, strict=True):
            axes.plot(KEPT_ROWS, values / plain, marker="o")
        ranges = [f"{x.min():.2f} to {x.max():.2f}" for x in (plain, *(values / plain for values in changed))]
        table.append([method, f"{independent:.2f}", *ranges])
    first.set(title="independence", xlabel="rows in Y (0: another image)", ylabel="MI (nats)")
    figure.legend(loc="outside right upper")
    for axes, (test, ideal) in zip(others, IDEAL_RATIOS.items(), strict=True):
        axes.axhline(ideal, color="black", linestyle="--")
        axes.set(title=test, xlabel="rows in Y", ylabel="ratio to the plain estimate", ylim=(0, 2.3))
    save_figure(figure, args.out / "self-consistency.png")
    print_markdown(["", "independent (0)", "plain", *(f"{test} ({x})" for test, x in IDEAL_RATIOS.items())], table)


if __name__ == "__main__":
    main()
