"""Is RJE more stable than MINE, NWJ and SMILE? The experiment of Wunder et al. (2021), on 50-dimensional Gaussians.

Each critic has two hidden layers of 100 and trains on batches of 256, and is then read on 1,000 new batches. It is
separable, where the paper's takes the concatenated pair: --critic concat.

    python recipes/rje_variance.py
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from estimator_training import Batch, train
from matplotlib.figure import Figure
from results import cached_result, print_markdown

from mirepr import ConcatCritic, NeuralEstimator, SeparableCritic
from mirepr.estimation.distributions import correlated_gaussians
from mirepr.evaluation.plots import save_figure

DIMS, LEVELS = 50, (2, 5, 10, 15)
METHODS = ("rje", "rje-b", "mine", "nwj", "smile")
CRITICS = {
    "separable": lambda: SeparableCritic(DIMS, hidden=100, out=64),
    "concat": lambda: ConcatCritic(DIMS, hidden=100),
}


def readings(method: str, mi: float, critic: str, steps: int, seed: int) -> list[float]:
    torch.manual_seed(seed)
    random, estimator = np.random.default_rng(seed), NeuralEstimator(method, DIMS, DIMS, critic=CRITICS[critic]())

    def batches(count: int) -> Iterator[Batch]:
        return (tuple(map(torch.from_numpy, correlated_gaussians(DIMS, mi).sample(256, random))) for _ in range(count))

    train(estimator, batches(steps))
    return [estimator.estimate(*batch).mi for batch in batches(1000)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/rje-variance"))
    parser.add_argument("--critic", choices=CRITICS, default="separable")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()

    figure, rows = Figure(figsize=(8, 3.2), layout="constrained"), []
    means, variances = figure.subplots(1, 2)
    settings = {"critic": args.critic, "steps": args.steps}
    for method in METHODS:
        found = np.array(
            [
                [cached_result(args.out, readings, method=method, mi=mi, seed=seed, **settings) for mi in LEVELS]
                for seed in args.seeds
            ]
        )
        mean, variance = np.median(found.mean(2), axis=0), found.var(2)
        cells = zip(mean, variance.min(0), variance.max(0), strict=True)
        rows.append([method, *(f"{middle:.1f} ({low:.2g} to {high:.2g})" for middle, low, high in cells)])
        means.plot(LEVELS, mean, marker="o", label=method)
        variances.semilogy(LEVELS, np.median(variance, axis=0), marker="o")
    means.plot(LEVELS, LEVELS, "k--", label="truth")
    means.set(xlabel="true MI (nats)", ylabel="mean estimate", ylim=(0, 1.1 * LEVELS[-1]))
    variances.set(xlabel="true MI (nats)", ylabel="variance over batches")
    means.legend()
    save_figure(figure, args.out / "variance.png")
    print_markdown(["median seed's mean (range of variances)", *(f"{mi} nats" for mi in LEVELS)], rows)


if __name__ == "__main__":
    main()
