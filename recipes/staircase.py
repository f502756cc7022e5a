"""The Gaussian and cubic staircases: 20 dimensions, and an MI that rises from 2 to 10 nats as the critic trains.

The critic is separable. The papers' scores each concatenated pair: --critic concat, which needs a GPU's speed.

    python recipes/staircase.py
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from estimator_training import training
from matplotlib.figure import Figure
from results import cached_result, print_markdown

from mirepr import ConcatCritic, NeuralEstimator, SeparableCritic, estimate_mi
from mirepr.estimation.distributions import correlated_gaussians
from mirepr.evaluation.plots import save_figure
from mirepr.objectives.registry import ESTIMATOR_NAMES

DIMS, BATCH_SIZE, LEVELS, READINGS_PER_LEVEL = 20, 128, (2, 4, 6, 8, 10), 400
CRITICS = {"separable": lambda: SeparableCritic(DIMS, hidden=128), "concat": lambda: ConcatCritic(DIMS, hidden=512)}
# One critic serves several read-outs. SMILE is JS's critic, read in another way.
MORE_READOUTS = {"js": ["smile", "mean"], "infonce": ["calibrated"], "pcc": ["calibrated"]}
# These see one sample, and no stream: its rows, and how many such samples are drawn at each level.
ONE_SAMPLE = {"ksg": (BATCH_SIZE, 50), "gaussian": (BATCH_SIZE, 50), "auto": (10_000, 3)}


def climb(method: str, task: str, critic: str, steps: int, seed: int, device: str) -> dict[str, list[list[float]]]:
    """For each read-out, the estimates at each level."""
    torch.manual_seed(seed)
    random, levels = np.random.default_rng(seed), [correlated_gaussians(DIMS, x, cubic=task == "cubic") for x in LEVELS]
    if method in ONE_SAMPLE:
        rows, count = ONE_SAMPLE[method]
        found = [[estimate_mi(*x.sample(rows, random), method=method).mi for _ in range(count)] for x in levels]
        return {f"{method}, {rows:,} rows": found}

    estimator = NeuralEstimator(method, DIMS, DIMS, critic=CRITICS[critic]()).to(device)
    samples = (level.sample(BATCH_SIZE, random) for level in levels for _ in range(steps))
    batches = ((torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)) for x, y in samples)
    names = {None: method} | {x: x if x == "smile" else f"{method}, {x}" for x in MORE_READOUTS.get(method, ())}
    readings: dict[str, list[list[float]]] = {name: [[] for _ in levels] for name in names.values()}
    for step, batch in enumerate(training(estimator, batches)):
        for readout, name in names.items() if step % steps % max(1, steps // READINGS_PER_LEVEL) == 0 else ():
            readings[name][step // steps].append(estimator.estimate(*batch, readout=readout).mi)
    return readings


def errors(name: str, readings: np.ndarray, truth: float) -> str:
    """Over a level's second half, when the critic has caught up with it."""
    error = (readings if name.endswith("rows") else readings[len(readings) // 2 :]) - truth
    if not np.abs(error).max() < 1e6:
        return "diverges"
    bias, sd, rmse = (
        f"{x:.2f}" if abs(x) < 100 else f"{x:.0f}" for x in (error.mean(), error.std(), np.sqrt(np.mean(error**2)))
    )
    return f"{bias} / {sd} / {rmse}"


def plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    names = list(next(iter(results.values())))
    rows = -(-len(names) // 6)
    figure = Figure(figsize=(12, 0.5 + 1.9 * rows), layout="constrained")
    panels = figure.subplots(rows, 6, sharex=True, sharey=True, squeeze=False).flatten()
    for axes, name in itertools.zip_longest(panels, names):
        if name is None:
            axes.set_axis_off()
            continue
        for task, found in results.items():
            values = np.ravel(found[name])
            axes.plot(np.linspace(0, len(LEVELS), len(values)), values, linewidth=0.5, alpha=0.7, label=task)
        axes.stairs(LEVELS, baseline=None, color="black", label="truth", zorder=3)
        axes.set(title=name, ylim=(0, 13), xticks=[])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supylabel("MI (nats)")
    figure.supxlabel("training steps")
    save_figure(figure, path)


def main() -> None:
    methods = [*(name for name in ESTIMATOR_NAMES if name != "smile"), *ONE_SAMPLE]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/staircase"))
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--tasks", nargs="+", choices=["gaussian", "cubic"], default=["gaussian", "cubic"])
    parser.add_argument("--critic", choices=CRITICS, default="separable")
    parser.add_argument("--steps", type=int, default=4000, help="at each level")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    settings = {"critic": args.critic, "steps": args.steps, "seed": args.seed, "device": args.device}
    results: dict[str, dict[str, Any]] = {task: {} for task in args.tasks}
    for task, found in results.items():
        for method in args.methods:
            found |= cached_result(args.out, climb, method=method, task=task, **settings)
        rows = [[name, *map(errors, [name] * len(LEVELS), np.array(x), LEVELS)] for name, x in found.items()]
        print_markdown([f"{task}: bias / SD / RMSE", *(f"{level} nats" for level in LEVELS)], rows)
    plot(results, args.out / "staircase.png")


if __name__ == "__main__":
    main()
