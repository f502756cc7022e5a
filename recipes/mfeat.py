"""From a digit's pixels to its outline's Fourier coefficients, on UCI Multiple Features; and finding bad pairs.

--data holds mfeat-pix.csv and mfeat-fou.csv as mvlearn ships them, loose or zipped.

    python recipes/mfeat.py --data path/to/mfeat
"""

import io

import numpy as np
from comparison import Embed, compare, parse_arguments, read_files
from sklearn.metrics import roc_auc_score

import mirepr
from mirepr.evaluation import retrieval


def main() -> None:
    args = parse_arguments(__doc__, "mfeat")
    files = read_files(args.data, "mfeat-*.csv")
    pixels, fourier = (  # the last column is the digit, which nothing here uses
        np.loadtxt(io.BytesIO(files[f"mfeat-{view}.csv"]), delimiter=",", skiprows=1)[:, :-1] for view in ("pix", "fou")
    )

    def score(embed_a: Embed, embed_b: Embed, rows: np.ndarray) -> dict[str, float]:
        result = retrieval(embed_a(pixels[rows]), embed_b(fourier[rows]))
        return {"hit rate at 1": result.hit_rate[1], "at 10": result.hit_rate[10], "MRR": result.mrr}

    compare(args, pixels, fourier, score, lambda _: {"test": slice(None, None, 4)})

    for seed in args.seeds:
        wrong = np.random.default_rng(seed).choice(len(pixels), len(pixels) // 10, replace=False)
        shuffled = fourier.copy()
        shuffled[wrong] = fourier[np.roll(wrong, 1)]
        result = mirepr.audit(pixels, shuffled, out=args.out / f"audit-{seed}", seed=seed, progress=False)
        auroc = roc_auc_score(np.isin(np.arange(len(pixels)), wrong), -result.pmi)
        found = np.isin(result.suspects[: len(wrong)], wrong).sum()
        print(f"audit, seed {seed}: AUROC {auroc:.3f}; {found} of its first {len(wrong)} suspects were shuffled")


if __name__ == "__main__":
    main()
