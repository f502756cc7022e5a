"""`estimate_mi` and `mi_scores` beside scikit-learn, which is given every core too.

python evaluation/estimate_speed.py [--columns 100] [--rows 100000]
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
import torch
from joblib import parallel_config
from reporting import describe_hardware, median_seconds, print_markdown
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.metrics import mutual_info_score

from mirepr import estimate_mi, mi_scores


def cases(rows, columns):
    """Each with its name, its samples, our function and the peer."""
    random = np.random.default_rng(0)
    for count in (rows // 100, rows):
        classes = random.integers(10, size=count)
        pair = classes, (classes + random.integers(3, size=count)) % 7
        yield f"two arrays of classes, {count:,} rows", pair, estimate_mi, mutual_info_score
        yield f"two Series of classes, {count:,} rows", list(map(pd.Series, pair)), estimate_mi, mutual_info_score
    for count in (rows // 100, rows):
        x = random.normal(size=(count, columns))
        y = x[:, :5].sum(1) + random.normal(size=count)
        size = f"{columns} columns of {count:,} rows"
        yield (
            f"{size}, against classes",
            (x, np.digitize(y, [-1, 1])),
            mi_scores,
            partial(mutual_info_classif, n_jobs=-1),
        )
        yield f"{size}, against a number", (x, y), mi_scores, partial(mutual_info_regression, n_jobs=-1)


def main(rows, columns):
    table = []
    for name, sample, ours, peer in cases(rows, columns):
        calls = {"ours": partial(ours, *sample), "peer": partial(peer, *sample)}
        is_long = sample[0].size > 1e6
        with parallel_config(backend="threading"):  # its searches release the GIL, and no process has to start
            times = median_seconds(calls, rounds=1 if is_long else 3, warm_up=False)
        table.append([name, f"{times['ours']:.2g}", f"{times['peer']:.2g}", f"{times['peer'] / times['ours']:.1f}×"])
    print(f"Seconds. {describe_hardware(torch.device('cpu'))}\n")
    print_markdown(["data", "mirepr", "scikit-learn", "speed"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--rows", type=int, default=100_000, help="of the large inputs; the small ones have a hundredth"
    )
    parser.add_argument("--columns", type=int, default=100, help="how many to rank")
    args = parser.parse_args()
    main(args.rows, args.columns)
