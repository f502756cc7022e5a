"""`disentangle` at its defaults, with images alone and with true neighbours, on three kinds of data.

python evaluation/disentangle_defaults.py --grid path/to/a/full/grid/of/dsprites.npz [--seeds 0 1 2 3 4]
"""

import argparse
import itertools
import statistics
from pathlib import Path

from factor_data import DATA_SETS, draw_data
from reporting import print_markdown

import mirepr

SCORES = {"mig": "MIG", "dci": "DCI", "modularity": "modularity", "active_latents": "latents"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--grid", default="dsprites", help="the default downloads the official file")
    parser.add_argument("--data", nargs="+", choices=DATA_SETS, default=list(DATA_SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--out", type=Path, default=Path("runs/disentangle"))
    args = parser.parse_args()

    rows = []
    for name, neighbours in itertools.product(args.data, ("made", "given")):
        data = draw_data(name, args.grid, with_neighbours=neighbours == "given")
        runs = [mirepr.disentangle(data, out=args.out / f"{name}-{neighbours}-{x}", seed=x).metrics for x in args.seeds]
        medians = [f"{statistics.median(run[score] for run in runs):.2f}".removesuffix(".00") for score in SCORES]
        shares = {
            x: statistics.median(run["best_latents"][x]["share"] for run in runs) for x in runs[0]["best_latents"]
        }
        rows.append([name, neighbours, *medians, ", ".join(f"{x} {share:.2f}" for x, share in shares.items())])
    print_markdown(["data", "neighbours", *SCORES.values(), "each factor's best MI over its entropy"], rows)


if __name__ == "__main__":
    main()
