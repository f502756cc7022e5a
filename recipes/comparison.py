"""What the cross-modal recipes share: the five losses beside a tuned CCA, on the same splits."""

import argparse
import itertools
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from results import print_markdown

import mirepr
from mirepr.cli.summaries import mean_and_sd
from mirepr.evaluation import retrieval
from mirepr.training.settings import COMPARED_LOSSES

Embed = Callable[[np.ndarray], np.ndarray]
# Takes each side's embedding function and the test rows.
Score = Callable[[Embed, Embed, np.ndarray], dict[str, float]]

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def parse_arguments(description: str | None, name: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs") / name)
    parser.add_argument("--losses", nargs="+", choices=mirepr.list_losses(), default=COMPARED_LOSSES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    return parser.parse_args()


def read_files(source: Path, pattern: str) -> dict[str, bytes]:
    """The files with matching names in a folder, or in the zip archives there."""
    found = {path.name: path.read_bytes() for path in source.rglob(pattern)}
    for path in [source] if source.is_file() else source.glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            found |= {Path(name).name: archive.read(name) for name in archive.namelist() if Path(name).match(pattern)}
    if not found:
        raise SystemExit(f"{source} has no file like {pattern}")
    return dict(sorted(found.items()))


def embed_texts(texts: list[str]) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(TEXT_ENCODER).encode(texts)


def compare(
    args: argparse.Namespace,
    a: np.ndarray,
    b: np.ndarray,
    score: Score,
    task: Callable[[int], dict[str, Any]],
    name: str = "",
) -> None:
    """Prints each method's mean ± SD over the seeds. `task` gives `align`'s split and options for a seed."""
    results = defaultdict(list)
    for seed in args.seeds:
        for loss in args.losses:
            run = mirepr.align(
                a, b, out=args.out / f"{name}{loss}-{seed}", loss=loss, seed=seed, progress=False, **task(seed)
            )
            model, splits = mirepr.load_aligner(run.folder), run.read_pairs()["split"]
            rows = {split: np.flatnonzero(splits == split) for split in ("train", "validation", "test")}
            results[loss].append(score(model.embed_a, model.embed_b, rows["test"]))
        towers = tuned_cca(a, b, rows["train"], rows["validation"])
        results["CCA"].append(score(*towers, rows["test"]))

    columns = list(results["CCA"][0])
    table = [[method, *(mean_and_sd([run[x] for run in runs], 3) for x in columns)] for method, runs in results.items()]
    print_markdown([name.strip("-"), *columns], table)


def tuned_cca(a: np.ndarray, b: np.ndarray, train: np.ndarray, validation: np.ndarray) -> tuple[Embed, Embed]:
    """Ridge CCA with each side's penalty, the dimension and the weighting chosen by validation MRR.

    It is then fitted on the training and validation rows together, which the towers are not.
    """

    def validation_mrr(towers: tuple[Embed, Embed]) -> float:
        return retrieval(towers[0](a[validation]), towers[1](b[validation]), both_directions=False).mrr

    penalties, fit = (1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 30), _cca(a[train], b[train])
    grid = itertools.product(itertools.product(penalties, penalties), (8, 16, 32, 64, 256), (0, 1, 2, 4))
    best = max(grid, key=lambda setting: validation_mrr(fit(*setting)))
    both = np.concatenate([train, validation])
    return _cca(a[both], b[both])(*best)


def _cca(a: np.ndarray, b: np.ndarray) -> Callable[[tuple[float, float], int, int], tuple[Embed, Embed]]:
    means, spreads = [x.mean(0) for x in (a, b)], [np.where(x.std(0) > 1e-6, x.std(0), np.inf) for x in (a, b)]
    standard = [(x - mean) / spread for x, mean, spread in zip((a, b), means, spreads, strict=True)]
    (left_u, left_s, left_v), (right_u, right_s, right_v) = (
        np.linalg.svd(x / len(x) ** 0.5, full_matrices=False) for x in standard
    )
    cross = (left_u * left_s).T @ (right_u * right_s)

    @lru_cache(maxsize=1)
    def solved(penalties: tuple[float, float]) -> tuple[list[np.ndarray], np.ndarray]:
        left, right = ((s**2 + penalty) ** -0.5 for s, penalty in zip((left_s, right_s), penalties, strict=True))
        u, correlations, v = np.linalg.svd(left[:, None] * cross * right, full_matrices=False)
        return [left_v.T @ (left[:, None] * u), right_v.T @ (right[:, None] * v.T)], correlations

    def fit(penalties: tuple[float, float], dimensions: int, power: int) -> tuple[Embed, Embed]:
        directions, correlations = solved(penalties)

        def tower(side: int) -> Embed:
            weights = directions[side][:, :dimensions] * correlations[:dimensions] ** power
            return lambda x: (x - means[side]) / spreads[side] @ weights

        return tower(0), tower(1)

    return fit
