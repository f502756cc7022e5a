"""How close `estimate_mi` comes to a known truth, and how often its interval covers it.

A task is solved within the larger of 10% and 0.05 nat. Results are kept, so a stopped run goes on where it was.

python evaluation/mi_accuracy.py --beyond-normal data/beyond-normal [--methods auto cca torch-mist]
python evaluation/mi_accuracy.py --rows 50 500 3000 30000 [--unseen]
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from mi_distributions import unseen_distributions
from reporting import cached_result, describe_hardware, print_markdown

from mirepr import estimate_mi
from mirepr.estimation.canonical import canonical_directions
from mirepr.estimation.distributions import known_distributions


class Trial(NamedTuple):
    truth: float
    mi: float
    low: float | None  # None for a method that gives no interval
    high: float | None  # None too for an interval with no upper end
    core_seconds: float

    @property
    def is_solved(self):
        return abs(self.mi - self.truth) <= max(0.1 * self.truth, 0.05)

    @property
    def width(self):
        return math.inf if self.high is None else self.high - self.low

    @property
    def is_covered(self):
        return self.low <= self.truth <= self.low + self.width


def plain_cca(x, y):
    ((_, _, correlations),) = canonical_directions(*(torch.tensor(z).double() for z in (x, y)), ridges=[0], most=len(x))
    return float(-(1 - correlations.square()).log().sum() / 2)


def torch_mist(x, y):
    import torch_mist

    return torch_mist.estimate_mi(data=(x, y), verbose=False)[0]


PEERS = {"cca": plain_cca, "torch-mist": torch_mist}


def trial(method, x, y, truth):
    started = time.process_time()
    if method in PEERS:
        mi, interval = PEERS[method](x, y), (None, None)
    else:
        result = estimate_mi(x, y, method=method)
        mi, interval = result.mi, result.interval
    return Trial(float(truth), mi, *interval, time.process_time() - started)


def summarise(trials_by_name):
    def row(name, trials):
        interval = ["", ""]
        if trials[0].low is not None:
            interval = [sum(x.is_covered for x in trials), f"{statistics.median(x.width for x in trials):.2f}"]
        seconds = [each.core_seconds for each in trials]
        times = f"{statistics.median(seconds):.2g}", f"{max(seconds):.2g}"
        return [name, len(trials), sum(each.is_solved for each in trials), *interval, *times]

    header = ["", "runs", "solved", "covered", "median width", "median core-seconds", "most"]
    print_markdown(header, [row(*each) for each in trials_by_name.items()])


def beyond_normal(folder, methods, out):
    def compute(method, path):
        task = np.load(path)
        return trial(method, task["x"], task["y"], task["mi"])

    found = {method: [] for method in methods}
    for path in sorted(folder.glob("*.npz")):
        for method, trials in found.items():
            trials.append(last := Trial(*cached_result(out, compute, method=method, path=path)))
            verdict = "" if last.is_solved else " (missed)"
            print(f"{path.stem}, {method}: {last.mi:.3f} of {last.truth:.3f}{verdict}", flush=True)
    summarise(found)


def other_distributions(distributions, sizes, seeds, out):
    def compute(name, size, seed):
        return trial("auto", *distributions[name].sample(size, seed), distributions[name].mi)

    found, rows = {size: [] for size in sizes}, {name: [name, f"{x.mi:.2f}"] for name, x in distributions.items()}
    for size in sizes:
        for name in distributions:
            trials = [Trial(*cached_result(out, compute, name=name, size=size, seed=seed)) for seed in range(seeds)]
            found[size] += trials
            mi, low, high = np.mean([(each.mi, each.low, each.low + each.width) for each in trials], axis=0)
            rows[name].append(f"{mi:.2f} ({low:.2f} to {high:.2f})")
    print_markdown(["mean estimate (mean interval)", "truth", *(f"{size:,} rows" for size in sizes)], rows.values())
    summarise({f"{size:,} rows": trials for size, trials in found.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--beyond-normal", type=Path, help="the folder that export_beyond_normal.py wrote")
    parser.add_argument("--methods", nargs="+", default=["auto", "cca"], help="torch-mist must be installed first")
    parser.add_argument("--unseen", action="store_true", help="use the distributions that no setting was chosen on")
    parser.add_argument("--rows", nargs="+", type=int, default=[50, 500, 3000, 30_000], help="the sizes of the samples")
    parser.add_argument("--seeds", type=int, default=3, help="how many samples of each size to draw")
    parser.add_argument("--out", type=Path, default=Path("runs/mi-accuracy"), help="where results are kept")
    args = parser.parse_args()
    print(describe_hardware(torch.device("cpu")))
    if args.beyond_normal:
        beyond_normal(args.beyond_normal, args.methods, args.out)
    else:
        chosen = unseen_distributions() if args.unseen else known_distributions()
        other_distributions(chosen, args.rows, args.seeds, args.out)
