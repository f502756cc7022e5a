"""Saves 10,000 samples of each of the 40 tasks of "Beyond Normal" (Czyż et al. 2023), for mi_accuracy.py.

It needs an environment of its own:

    pip install benchmark-mi jax==0.4.26 jaxlib==0.4.26 "scipy<1.13" "numpy<2"
    python evaluation/export_beyond_normal.py data/beyond-normal
"""

import argparse
from pathlib import Path

import bmi
import numpy as np

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--seed", type=int, default=0, help="estimate_mi's defaults were chosen on seed 1")
args = parser.parse_args()
args.folder.mkdir(parents=True, exist_ok=True)
for name, task in bmi.benchmark.BENCHMARK_TASKS.items():
    x, y = task.sample(10_000, args.seed)
    np.savez(args.folder / f"{name}.npz", x=x, y=y, mi=task.mutual_information)
