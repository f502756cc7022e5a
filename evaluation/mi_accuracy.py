"""How close `estimate_mi` comes to a known truth. A task is solved within the larger of 10% and 0.05 nat.

python evaluation/mi_accuracy.py --beyond-normal data/beyond-normal [--methods auto cca torch-mist]
python evaluation/mi_accuracy.py --rows 500 3000 30000
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from reporting import describe_hardware, print_markdown

from mirepr import estimate_mi
from mirepr.estimation.canonical import canonical_directions
from mirepr.estimation.distributions import known_distributions


class Trial(NamedTuple):
    truth: float
    mi: float
    stderr: float
    seconds: float

    @property
    def is_solved(self):
        return abs(self.mi - self.truth) <= max(0.1 * self.truth, 0.05)

    @property
    def is_covered(self):
        return abs(self.mi - self.truth) <= 2 * self.stderr


def plain_cca(x, y):
    ((_, _, correlations),) = canonical_directions(*(torch.tensor(z).double() for z in (x, y)), ridges=[0], most=len(x))
    return float(-(1 - correlations.square()).log().sum() / 2), np.nan


def torch_mist(x, y):
    import torch_mist

    return torch_mist.estimate_mi(data=(x, y), verbose=False)[0], np.nan


def trial(method, x, y, truth):
    started = time.perf_counter()
    if method in ("cca", "torch-mist"):
        mi, stderr = (plain_cca if method == "cca" else torch_mist)(x, y)
    else:
        result = estimate_mi(x, y, method=method)
        mi, stderr = result.mi, result.stderr
    return Trial(truth, mi, stderr, time.perf_counter() - started)


def summarise(trials_by_name):
    def row(name, trials):
        has_errors, seconds = not np.isnan(trials[0].stderr), [each.seconds for each in trials]
        counts = sum(each.is_solved for each in trials), sum(each.is_covered for each in trials) if has_errors else ""
        return [name, len(trials), *counts, f"{statistics.median(seconds):.2g}", f"{max(seconds):.2g}"]

    header = ["", "runs", "solved", "within two standard errors", "median seconds", "most"]
    print_markdown(header, [row(*each) for each in trials_by_name.items()])


def beyond_normal(folder, methods):
    found = {method: [] for method in methods}
    for path in sorted(folder.glob("*.npz")):
        task = np.load(path)
        for method, trials in found.items():
            trials.append(last := trial(method, task["x"], task["y"], float(task["mi"])))
            verdict = "" if last.is_solved else " (missed)"
            print(f"{path.stem}, {method}: {last.mi:.3f} ± {last.stderr:.3f} of {last.truth:.3f}{verdict}", flush=True)
    summarise(found)


def other_distributions(sizes, seeds):
    found, rows = {size: [] for size in sizes}, []
    for name, known in known_distributions().items():
        rows.append([name, f"{known.mi:.2f}"])
        for size in sizes:
            found[size] += (trials := [trial("auto", *known.sample(size, seed), known.mi) for seed in range(seeds)])
            mi, stderr = np.mean([(each.mi, each.stderr) for each in trials], axis=0)
            rows[-1].append(f"{mi:.2f} ± {stderr:.2f}")
    print_markdown(["mean estimate ± mean standard error", "truth", *(f"{size:,} rows" for size in sizes)], rows)
    summarise({f"{size:,} rows": trials for size, trials in found.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--beyond-normal", type=Path, help="the folder that export_beyond_normal.py wrote")
    parser.add_argument("--methods", nargs="+", default=["auto", "cca"], help="torch-mist must be installed first")
    parser.add_argument("--rows", nargs="+", type=int, default=[500, 3000, 30_000])
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print(describe_hardware(torch.device("cpu")))
    if args.beyond_normal:
        beyond_normal(args.beyond_normal, args.methods)
    else:
        other_distributions(args.rows, args.seeds)
