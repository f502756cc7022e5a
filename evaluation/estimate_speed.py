"""`estimate_mi` on few and on many rows, beside scikit-learn where that has the estimator.

python evaluation/estimate_speed.py
"""

from functools import partial

import torch
from reporting import describe_hardware, median_seconds, print_markdown
from sklearn.feature_selection import mutual_info_regression
from sklearn.metrics import mutual_info_score

from mirepr import estimate_mi
from mirepr.estimation.distributions import correlated_gaussians


def cases(rows):
    """Each with its name, its samples, and a peer or None."""
    x, y = correlated_gaussians(1, 0.5).sample(rows)
    yield "two columns of classes", (x[:, 0].astype(int), y[:, 0].astype(int)), mutual_info_score
    yield "two columns of numbers", (x, y[:, 0]), partial(mutual_info_regression, n_neighbors=5)
    yield "10 columns a side", correlated_gaussians(10, 2, cubic=True).sample(rows), None


def main():
    table = []
    for rows in (1000, 100_000):
        for name, sample, peer in cases(rows):
            calls = {"ours": partial(estimate_mi, *sample)} | ({"peer": partial(peer, *sample)} if peer else {})
            method = calls["ours"]().method
            times = median_seconds(calls, rounds=3 if peer else 1, warm_up=False)
            peer_cells = [f"{times['peer']:.2g}", f"{times['peer'] / times['ours']:.1f}×"] if peer else ["", ""]
            table.append([name, f"{rows:,}", method, f"{times['ours']:.2g}", *peer_cells])
    print(f"Seconds. {describe_hardware(torch.device('cpu'))}\n")
    print_markdown(["data", "rows", "method", "`estimate_mi`", "scikit-learn", "speed"], table)


if __name__ == "__main__":
    main()
