"""Finishing an aligner: validation mixes its towers with the closed forms, and its scores are calibrated."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mirepr.data.tables.paired import PairedData
from mirepr.models.aligner import Aligner
from mirepr.models.closed_form import ClosedForm
from mirepr.models.mixture import HUBNESS_COLUMNS, Mixture
from mirepr.training.tasks.align.canonical import Sample, Solution, solve_closed_forms
from mirepr.training.tasks.align.contrast import INFONCE_POWER, Trial, best_contrast
from mirepr.training.tasks.align.settings import TowerSettings
from mirepr.training.tasks.align.splits import Splits, first_pairs, match_keys

_TOWERS = "towers"
# Closed forms are quick to fit again, so parts of the training rows are held out too, until this many rows are.
_ENOUGH_HELD_OUT, _MOST_FOLDS = 400, 5
# Validation chose the towers' epoch, and so flatters them. They must gain this much, summed over its rows.
_LEAST_GAIN_FOR_TOWERS = 3
# Where no match is missed, a stronger penalty on weights would favour the model with the wider margins.
_SLIGHT_PENALTY = 1e-4
_MOST_REFERENCES = 2048
# A narrower shared space has no columns to spare for hubness.
_LEAST_DIM_FOR_HUBNESS = 32
# The inverse temperature that suits towers alone, for which the calibration's priors were set.
_USUAL_SHARPNESS = 10


def sample_of(data: PairedData, splits: Splits, settings: TowerSettings, *, refolds: bool = True) -> Sample:
    """Without `refolds`, only validation rows are held out, as features that were tuned on the others need."""
    random, folds = np.random.default_rng(settings.seed), [splits.checked]
    for part in data.divide(splits.train, [1 / _MOST_FOLDS] * (_MOST_FOLDS - 1), settings.seed) if refolds else ():
        if sum(map(len, folds)) < _ENOUGH_HELD_OUT and 1 < len(part) < len(splits.train):
            folds.append(random.permutation(part))
    rows = random.permutation(np.concatenate([splits.train, splits.validation]))
    return Sample([data.a, data.b], match_keys(data, settings), rows, folds)


def finish_aligner(aligner: Aligner, data: PairedData, sample: Sample, settings: TowerSettings) -> dict[str, float]:
    """Gives trained towers their mixtures and their calibration, and returns each model's share of the scores."""
    checked, steepness = sample.folds[0], 1.0
    validation = [torch.from_numpy(side[checked]) for side in sample.sides]
    with torch.no_grad():
        solutions = solve_closed_forms(sample) if settings.blend else {}
        weights, shares = _choose_weights(solutions, sample.trial(list(aligner.eval().towers), checked))
        is_mixed = bool(solutions or settings.hubness)
        if is_mixed:
            # Calibration needs rows that the model never saw. The final forms then take the checked ones' place.
            train = sample.rows[~np.isin(sample.rows, checked)]
            forms = {name: each.checked for name, each in solutions.items()}
            _set_mixtures(aligner, forms, weights, _references(data, train), settings)
            steepness = max(1, _fit_hub_scores(aligner, sample) / _USUAL_SHARPNESS)
        x, y = (aligner.side(side)(rows) for side, rows in enumerate(validation))
        if is_mixed:
            forms, fitted = {name: each.final for name, each in solutions.items()}, aligner.mixtures
            _set_mixtures(aligner, forms, weights, _references(data, sample.rows), settings)
            for final, earlier in zip(aligner.mixtures, fitted, strict=True):
                final.take_hub_settings(earlier)
    aligner.pmi_of_cosine.fit(x, y, steepness)
    return shares


def describe_shares(shares: dict[str, float], settings: TowerSettings) -> dict[str, float]:
    """The shares as metrics, if there was a blend."""
    return {f"{name}_share": share for name, share in shares.items()} if settings.blend else {}


def _choose_weights(solutions: dict[str, Solution], towers: Trial) -> tuple[dict[str, float], dict[str, float]]:
    """The weight of each model's cosine, and its share in the spread of the scores.

    The closed forms are weighed against each other on every fold. Towers have seen all folds but the first.
    """
    if not solutions:
        return {_TOWERS: 1.0}, {_TOWERS: 1.0}
    scores = {_TOWERS: towers.scores} | {name: each.trials[0].scores for name, each in solutions.items()}
    weights = _useful_weights({name: each.trials for name, each in solutions.items()})
    solved = torch.stack([weight * scores[name] for name, weight in weights.items()]).sum(0)
    alone, _ = best_contrast([Trial(solved, towers.keys)], penalty=_SLIGHT_PENALTY)
    together, both = best_contrast([Trial(torch.cat([towers.scores, solved]), towers.keys)], penalty=_SLIGHT_PENALTY)
    if (together - alone) * len(towers.keys) > _LEAST_GAIN_FOR_TOWERS:
        weights = {_TOWERS: float(both[0] / both[1])} | weights
    spreads = {name: weight * (float(scores[name].std()) or 1) for name, weight in weights.items()}
    return weights, {name: spread / sum(spreads.values()) for name, spread in spreads.items()}


def _useful_weights(trials: dict[str, list[Trial]]) -> dict[str, float]:
    """From the last, a model is left out if it gains no more than a weight fitted to noise would. One stays."""

    def fitted(names: Sequence[str]) -> tuple[float, dict[str, float]]:
        folds = zip(*(trials[name] for name in names), strict=True)
        stacked = [Trial(torch.cat([each.scores for each in fold]), fold[0].keys) for fold in folds]
        contrast, weights = best_contrast(stacked, penalty=_SLIGHT_PENALTY)
        return contrast, dict(zip(names, weights.tolist(), strict=True))

    contrast, weights = fitted(list(trials))
    least_gain = 1 / sum(len(trial.keys) for trial in next(iter(trials.values())))
    for dropped in reversed(trials):
        if len(weights) > 1:
            fewer_contrast, fewer = fitted([name for name in weights if name != dropped])
            weights = fewer if fewer_contrast >= contrast - least_gain else weights
    return weights


def _references(data: PairedData, rows: np.ndarray) -> list[Tensor]:
    """Of each side, some distinct rows."""
    sides = (data.a, data.rows_a), (data.b, data.rows_b)
    return [torch.from_numpy(x[first_pairs(origins, rows)[:_MOST_REFERENCES]]) for x, origins in sides]


def _set_mixtures(
    aligner: Aligner,
    forms: dict[str, list[ClosedForm]],
    weights: dict[str, float],
    references: list[Tensor],
    settings: TowerSettings,
) -> None:
    hubness = settings.hubness if (settings.dim or _LEAST_DIM_FOR_HUBNESS) >= _LEAST_DIM_FOR_HUBNESS else 0
    mixtures = [Mixture(side, forms=[], has_tower=_TOWERS in weights, hubness=hubness) for side in (0, 1)]
    for side, mixture in enumerate(mixtures):
        mixture.forms.extend(forms[name][side] for name in weights if name != _TOWERS)
        mixture.shares = torch.tensor(list(weights.values())) / sum(weights.values())

    def mixed() -> list[Tensor]:
        return [mixtures[side].mixed(references[side], aligner.towers[side]) for side in (0, 1)]

    if settings.dim:
        projection = _leading_columns(torch.cat(mixed()), settings.dim - (HUBNESS_COLUMNS if hubness else 0))
        mixtures[0].projection = mixtures[1].projection = projection
    if hubness:
        mixtures[1].references, mixtures[0].references = mixed()
    aligner.mixtures = nn.ModuleList(mixtures)


def _leading_columns(rows: Tensor, count: int) -> Tensor:
    """The map to `count` columns that best keeps the rows' inner products."""
    axes = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)[:, :count]
    return nn.functional.pad(axes, (0, count - axes.shape[1]))


def _fit_hub_scores(aligner: Aligner, sample: Sample) -> float:
    """Sets the correction's sharpness, which it returns, its strength, and a centre at which a new row has no bias."""
    sides = [
        partial(mixture.mixed, tower=tower) for mixture, tower in zip(aligner.mixtures, aligner.towers, strict=True)
    ]
    (sharpness,) = best_contrast([sample.trial(sides, sample.folds[0])], power=INFONCE_POWER)[1].clamp(1, 1e4)
    x, y = (mixed(torch.from_numpy(side[sample.folds[0]])) for mixed, side in zip(sides, sample.sides, strict=True))
    for mixture, rows in zip(aligner.mixtures, (x, y), strict=True):
        mixture.sharpness = sharpness
        if len(mixture.references):
            mixture.usual_score = mixture.hub_scores(rows).median()
            # Where a partner outscores every reference, those are too sparse to tell a hub, and would only add noise.
            beyond_reach = ((x * y).sum(1) > (rows @ mixture.references.T).amax(1)).float().mean()
            mixture.hubness *= 1 - float(beyond_reach) ** 2
    return float(sharpness)
