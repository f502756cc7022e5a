"""What the cross-modal recipes share: `align` beside a tuned CCA, on the same splits."""

import argparse
import itertools
import zipfile
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from results import print_markdown

import mirepr
from mirepr.arrays import unit_rows
from mirepr.cli.summaries import mean_and_sd
from mirepr.models.mixture import Mixture
from mirepr.training.tasks.align.contrast import INFONCE_POWER, Trial, best_contrast
from mirepr.training.tasks.align.pairs_file import read_columns
from mirepr.training.tasks.align.settings import TEXT_ENCODER, AlignSettings

Embed = Callable[[np.ndarray], np.ndarray]
# Takes each side's embedding function and the test rows.
Score = Callable[[Embed, Embed, np.ndarray], dict[str, float]]


def parse_arguments(description: str | None, name: str, *, has_data: bool = True) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if has_data:
        parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs") / name)
    parser.add_argument("--losses", nargs="*", choices=mirepr.list_losses(), default=[], help="for towers alone")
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
    return mirepr.load_model(TEXT_ENCODER).embed_texts(texts)


def compare(
    args: argparse.Namespace,
    a: np.ndarray,
    b: np.ndarray,
    score: Score,
    task: Callable[[int], dict[str, Any]],
    name: str = "",
) -> None:
    """Prints each method's mean ± SD over the seeds. `task` gives `align`'s split and options for a seed."""
    towers = {f"towers alone, {loss}": {"loss": loss, "blend": False, "hubness": 0} for loss in args.losses}
    results = defaultdict(list)
    for seed in args.seeds:
        for method, options in ({"align": {}} | towers).items():
            out = args.out / f"{name}{options.get('loss', 'align')}-{seed}"
            run = mirepr.align(a, b, out=out, seed=seed, progress=False, **options, **task(seed))
            model, splits = mirepr.load_aligner(run), read_columns(run)["split"]
            train, validation, test = (np.flatnonzero(splits == split) for split in ("train", "validation", "test"))
            results[method].append(score(model.embed_a, model.embed_b, test))
        for method, sides in tuned_cca(a, b, train, validation).items():
            results[method].append(score(*sides, test))

    columns = list(results["CCA"][0])
    table = [[method, *(mean_and_sd([run[x] for run in runs], 3) for x in columns)] for method, runs in results.items()]
    print_markdown([name.strip("-"), *columns], table)


def tuned_cca(a: np.ndarray, b: np.ndarray, train: np.ndarray, validation: np.ndarray) -> dict[str, list[Embed]]:
    """Ridge CCA with each side's penalty, the dimension and the weighting chosen by validation MRR.

    It is then fitted on the training and validation rows together. It comes with and without `align`'s hubness.
    """
    checked = RidgeCCA(a[train], b[train])
    held_out = [checked.rotated(x[validation], side) for side, x in enumerate((a, b))]

    def validation_scores(setting: tuple[Any, ...]) -> np.ndarray:
        x, y = (unit_rows(rows @ weights) for rows, weights in zip(held_out, checked.weights(*setting), strict=True))
        return x @ y.T

    def validation_mrr(setting: tuple[Any, ...]) -> float:
        scores = validation_scores(setting)
        return (1 / (1 + (scores > scores.diagonal()[:, None] + 1e-6).sum(1))).mean()

    penalties = (1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 30)
    grid = itertools.product(itertools.product(penalties, penalties), (8, 16, 32, 64, 256), (0, 1, 2, 4))
    best, both = max(grid, key=validation_mrr), np.concatenate([train, validation])
    final = RidgeCCA(a[both], b[both])
    plain = [partial(final.embed, side=side, setting=best) for side in (0, 1)]

    trial = Trial(torch.tensor(validation_scores(best)).float()[None], torch.arange(len(validation)))
    (sharpness,) = best_contrast([trial], INFONCE_POWER)[1]
    known = [plain[0](a[both]), plain[1](b[both])]
    corrected = [_with_hubness(plain[side], side, known, sharpness) for side in (0, 1)]
    return {"CCA": plain, "CCA, corrected for hubs": corrected}


def _with_hubness(embed: Embed, side: int, known: list[np.ndarray], sharpness: torch.Tensor) -> Embed:
    own, other = (torch.tensor(unit_rows(known[each])).float() for each in (side, 1 - side))
    mixture = Mixture(side, forms=[], has_tower=True, hubness=AlignSettings.hubness)
    mixture.references, mixture.sharpness = other, sharpness
    mixture.usual_score = mixture.hub_scores(own).median()
    return lambda x: mixture(torch.tensor(embed(x)).float(), torch.nn.Identity()).numpy()


class RidgeCCA:
    """On standardised columns. It shares no code with the CCA inside `align`."""

    def __init__(self, a: np.ndarray, b: np.ndarray) -> None:
        self.means = [x.mean(0) for x in (a, b)]
        self.spreads = [np.where(x.std(0) > 1e-6, x.std(0), np.inf) for x in (a, b)]
        standard = [(x - mean) / spread for x, mean, spread in zip((a, b), self.means, self.spreads, strict=True)]
        parts = [np.linalg.svd(x / len(x) ** 0.5, full_matrices=False) for x in standard]
        self.lengths, self.axes = [part.S for part in parts], [part.Vh.T for part in parts]
        self.cross = (parts[0].U * parts[0].S).T @ (parts[1].U * parts[1].S)
        self.solved = lru_cache(maxsize=1)(self._solve)

    def _solve(self, penalties: tuple[float, float]) -> tuple[list[np.ndarray], np.ndarray]:
        left, right = ((s**2 + penalty) ** -0.5 for s, penalty in zip(self.lengths, penalties, strict=True))
        u, correlations, v = np.linalg.svd(left[:, None] * self.cross * right, full_matrices=False)
        return [left[:, None] * u, right[:, None] * v.T], correlations

    def weights(self, penalties: tuple[float, float], dimensions: int, power: int) -> list[np.ndarray]:
        directions, correlations = self.solved(penalties)
        return [each[:, :dimensions] * correlations[:dimensions] ** power for each in directions]

    def rotated(self, x: np.ndarray, side: int) -> np.ndarray:
        return (x - self.means[side]) / self.spreads[side] @ self.axes[side]

    def embed(self, x: np.ndarray, side: int, setting: tuple[Any, ...]) -> np.ndarray:
        return self.rotated(x, side) @ self.weights(*setting)[side]
