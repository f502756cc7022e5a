"""What a trained encoder's latents hold: with factors, and without them."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.data.factored import FactoredImages
from mirepr.evaluation import dci, factorvae_score, infomec, mig, sap
from mirepr.evaluation.plots import plot_image_grid
from mirepr.models.encoder import Encoder
from mirepr.models.modules import evaluating
from mirepr.regularizers.changes import OneChange
from mirepr.training.objects import name_of
from mirepr.training.tasks.disentangle.modules import as_inputs

_MOST_SCORED = 50_000
_VALUES_PER_BATCH = 2**19
_MOST_COMPARED, _NEIGHBOURS, _LEAST_KEPT = 3000, 5, 0.5
_SHEET_COLUMNS, _MOST_SHEET_ROWS = 12, 16
# A change names a latent if it moves it by this share of the distance between unrelated images.
_NAMING_SHARE = 0.4


def scored_part(data: FactoredImages) -> FactoredImages:
    """The same random images for every run."""
    rows = np.sort(np.random.default_rng(0).permutation(len(data.images))[:_MOST_SCORED])
    return replace(data, images=data.images[rows], factors=None if data.factors is None else data.factors[rows])


def latents_of(encoder: Encoder, images: Tensor) -> np.ndarray:
    with evaluating(encoder):
        batches = images.split(max(1, _VALUES_PER_BATCH // images[0].numel()))
        return torch.cat([encoder(as_inputs(batch).to(encoder.mean.device)).cpu() for batch in batches]).numpy()


def changes_of_latents(encoder: Encoder, images: Tensor, change: OneChange) -> list[str | None]:
    """For each latent, the name of the made change that moves it most, or None if none moves it much."""
    inputs = as_inputs(images[np.random.default_rng(0).permutation(len(images))[:500]])
    latents, changes = latents_of(encoder, inputs), list(dict.fromkeys(change.changes))

    def large_move(others: np.ndarray) -> np.ndarray:
        """A high quantile, since a change such as a region's hue moves any one latent only some of the time."""
        return np.quantile(np.abs(others - latents), 0.9, axis=0)

    torch.manual_seed(0)
    moves = np.array([large_move(latents_of(encoder, each(inputs.clone()))) for each in changes])
    is_named = moves.max(0) > _NAMING_SHARE * large_move(np.roll(latents, 1, 0))
    names = [name_of(each) for each in changes]
    return [names[index] if named else None for index, named in zip(moves.argmax(0), is_named, strict=True)]


def score_latents(latents: np.ndarray, data: FactoredImages, changes: list[str | None] | None = None) -> dict[str, Any]:
    """With `changes`, from `changes_of_latents`, factors that a made change names are also scored apart."""
    gap, trees, shares = mig(latents, data.factors), dci(latents, data.factors), infomec(latents, data.factors)
    best = {
        data.factor_names[factor]: {"latent": int(column.argmax()), "share": float(column.max())}
        for factor, column in zip(gap.factors, gap.matrix.T, strict=True)
    }
    scores: dict[str, Any] = {
        "mig": gap.score,
        "dci": trees.score,
        "sap": sap(latents, data.factors).score,
        "factorvae_score": factorvae_score(latents, data.factors).score,
        "dci_completeness": trees.completeness,
        "dci_informativeness": trees.informativeness,
        **{name: getattr(shares, name) for name in ("modularity", "compactness", "explicitness")},
    }
    if changes is not None:
        best = {name: {**found, "change": changes[int(found["latent"])]} for name, found in best.items()}  # type: ignore[dict-item]
        second, first = np.sort(gap.matrix, axis=0)[-2:]
        is_named = np.array([found["change"] is not None for found in best.values()])
        groups = {"mig_of_named_factors": is_named, "mig_of_other_factors": ~is_named}
        scores |= {name: float((first - second)[group].mean()) for name, group in groups.items() if group.any()}
    return {**scores, "best_latents": best}


def share_kept(latents: np.ndarray, inputs: Tensor) -> float:
    """How well an input's neighbours by latents predict it, as a share of how well its nearest inputs do."""
    rows = np.random.default_rng(0).permutation(len(inputs))[:_MOST_COMPARED]
    values = inputs[rows].flatten(1).float()
    values -= values.mean(0)

    def explained(space: Tensor) -> float:
        nearest = torch.cdist(space, space).fill_diagonal_(torch.inf).topk(count, largest=False).indices
        predicted = sum(values[column] for column in nearest.T) / count
        # Of unrelated inputs, the mean of this many would miss by this much.
        return 1 - float((values - predicted).square().sum() / values.square().sum()) / (1 + 1 / count)

    count = min(_NEIGHBOURS, len(rows) - 1)
    if not values.any() or not np.ptp(latents[rows], axis=0).any():
        return 0.0
    return float(np.clip(explained(torch.tensor(_standardised(latents[rows]))) / max(explained(values), 1e-6), 0, 1))


def warn_if_little_is_kept(share: float) -> None:
    if share < _LEAST_KEPT:
        warnings.warn(
            f"the latents keep only {share:.0%} of what tells the data apart, so they miss its main factors. Try more "
            "latents or epochs, changes that suit the data, or pairs of true neighbours",
            stacklevel=2,
        )


def draw_sheet(latents: np.ndarray, images: Tensor, changes: list[str | None] | None, path: Path) -> None:
    """A row of real images for each active latent, in its order, and as alike as can be in the others."""
    standard = _standardised(latents)
    active = np.flatnonzero(latents.std(0))[:_MOST_SHEET_ROWS]
    anchor = standard[np.abs(standard - np.median(standard, axis=0)).sum(1).argmin()]
    rows, labels = [], []
    for latent in active if len(active) else [0]:
        elsewhere = np.abs(np.delete(standard - anchor, latent, axis=1)).sum(1)
        parts = np.array_split(np.argsort(standard[:, latent]), min(_SHEET_COLUMNS, len(images)))
        rows.append([part[elsewhere[part].argmin()] for part in parts])
        labels.append(f"latent {latent}" + (f"\n({changes[latent]})" if changes and changes[latent] else ""))
    plot_image_grid(as_inputs(images[np.array(rows)]), "Real images, in the order of each latent", path, labels)


def _standardised(latents: np.ndarray) -> np.ndarray:
    return (latents - latents.mean(0)) / np.maximum(latents.std(0), 1e-12)
