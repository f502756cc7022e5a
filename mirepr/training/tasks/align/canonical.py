"""Fitting ridge CCA, linear and with a Gaussian kernel, with every choice made on held-out rows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import isotonic_regression
from torch import Tensor

from mirepr.models.aligner import MAX_SPREAD, standardisation
from mirepr.models.closed_form import ClosedForm
from mirepr.training.tasks.align.contrast import Trial, best_contrast, cosines
from mirepr.training.tasks.align.covariances import Covariances, Ridges, Weighting, leading_axes, moments_of

# An eigendecomposition takes cubic time, so a side is solved within the span of this many of its rows at most.
_MOST_LANDMARKS = 2048
_MOST_KERNEL_AXES = 512
_MOST_STANDARDISED = 20_000
_ROWS_AT_ONCE = 4096
# Every pair of this many rows of a fold is scored.
_MOST_RANKED = 512

_FIRST_RIDGES, _RIDGE_POWERS = (-1, -1), range(-9, 5)
_WEIGHTINGS = [Weighting(True, 0.5), Weighting(True, 0.75), *(Weighting(False, power) for power in (0.5, 1, 2, 4))]
# A constant column of this many times the rows' length. With none, rows compare by angle; with more, by distance.
_LIFTS = (0.0, 1.0, 2.5)
# A ridge moves only for this gain in contrast.
_LEAST_GAIN = 0.002
# The last directions are dropped if together they hold less than this share of the variance.
_NEGLIGIBLE_SHARE = 0.005


class Sample(NamedTuple):
    """The rows that closed forms are fitted and judged on.

    Attributes:
        sides: The features of every pair. `keys` has a value for each, and rows with equal keys match.
        rows: The training and validation rows, in random order.
        folds: Parts of `rows`, each in random order, that are held out in turn. The first is of validation rows.
    """

    sides: Sequence[np.ndarray]
    keys: np.ndarray
    rows: np.ndarray
    folds: Sequence[np.ndarray]

    def ranked_keys(self, fold: np.ndarray) -> Tensor:
        return torch.from_numpy(self.keys[fold[:_MOST_RANKED]])

    def trial(self, models: Sequence[Callable[[Tensor], Tensor]], fold: np.ndarray) -> Trial:
        """A fold's rows as a model for each side scores them."""
        rows = [torch.from_numpy(side[fold[:_MOST_RANKED]]) for side in self.sides]
        return Trial(cosines(models[0](rows[0]), models[1](rows[1]))[None], self.ranked_keys(fold))


class Solution(NamedTuple):
    """A closed form for each side.

    Attributes:
        checked: Fitted without the validation rows.
        final: Fitted with them.
        trials: For each fold, its rows as the forms that were fitted without it score them.
    """

    checked: list[ClosedForm]
    final: list[ClosedForm]
    trials: list[Trial]


def solve_closed_forms(sample: Sample) -> dict[str, Solution]:
    """Simplest first: the features as they are, if they may be in one space already, then linear and kernel CCA."""
    # Columns may have spreads that say something, or units that say nothing.
    linear = {spread: _Problem(sample, spread, has_kernel=False) for spread in (MAX_SPREAD, 1.0)}
    ridges = linear[MAX_SPREAD].best_ridges(_FIRST_RIDGES)
    spread = max(linear, key=lambda spread: linear[spread].best_at(ridges))
    kernel = _Problem(sample, spread, has_kernel=True)
    return {
        **_unchanged_inputs(sample),
        "linear_cca": linear[spread].solution(ridges),
        "kernel_cca": kernel.solution(_FIRST_RIDGES),
    }


def solve_heads(sample: Sample) -> list[Solution]:
    """Linear maps for features that will be trained on. No column is magnified, since training may wake a quiet one."""
    return [_Problem(sample, None, has_kernel=False).solution(_FIRST_RIDGES), *_unchanged_inputs(sample).values()]


def _unchanged_inputs(sample: Sample) -> dict[str, Solution]:
    if sample.sides[0].shape[1] != sample.sides[1].shape[1]:
        return {}
    forms = [ClosedForm(side.shape[1]) for side in sample.sides]
    return {"inputs": Solution(forms, forms, [sample.trial(forms, fold) for fold in sample.folds])}


class _Expansion(NamedTuple):
    """The coordinates in which a side is solved: what `form` gives, along `basis` if there is one."""

    form: ClosedForm
    basis: Tensor | None

    def __call__(self, rows: np.ndarray) -> Tensor:
        expanded = self.form(torch.from_numpy(rows))
        return expanded if self.basis is None else expanded @ self.basis

    def followed_by(self, weight: Tensor, bias: Tensor) -> ClosedForm:
        return self.form.with_map(weight if self.basis is None else self.basis @ weight, bias)


def _expansion(rows: np.ndarray, spread: float | None, has_kernel: bool) -> _Expansion:
    landmarks = torch.from_numpy(rows[:_MOST_LANDMARKS])
    form = ClosedForm(rows.shape[1], len(landmarks) if has_kernel else 0)
    form.mean, form.gain = standardisation(rows, spread)
    scaled = (landmarks - form.mean) * form.gain
    if has_kernel:
        # The kernel is 1/e at the usual distance between two rows. A median keeps outliers from setting that.
        shrinking = (2 * scaled.square().sum(1).median()).clamp_min(1e-3).rsqrt()
        form.gain, form.landmarks = form.gain * shrinking, scaled * shrinking
        # Along these axes, the rows' inner products are the kernel's values (Nyström's method).
        values, axes = leading_axes(form(landmarks), _MOST_KERNEL_AXES)
        return _Expansion(form, axes * values.rsqrt())
    is_wide = scaled.shape[1] > len(scaled)
    return _Expansion(form, torch.linalg.qr(scaled.T).Q if is_wide else None)


class _Problem:
    """CCA between two expansions, with each fold held out in turn."""

    def __init__(self, sample: Sample, spread: float | None, *, has_kernel: bool) -> None:
        sides, rows, folds = sample.sides, sample.rows, sample.folds
        self.expansions = [_expansion(side[rows[:_MOST_STANDARDISED]], spread, has_kernel) for side in sides]
        self.keys = [sample.ranked_keys(fold) for fold in folds]

        def expanded(rows: np.ndarray) -> list[Tensor]:
            return [expansion(side[rows]) for expansion, side in zip(self.expansions, sides, strict=True)]

        parts = (moments_of(*expanded(part)) for part in np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE)))
        self.moments = functools.reduce(lambda sums, more: list(map(torch.add, sums, more)), parts)
        self.folds: list[tuple[Covariances, list[Tensor]]] = []
        for fold in folds:
            held = expanded(fold)
            rest = Covariances(list(map(torch.sub, self.moments, moments_of(*held))))
            self.folds.append((rest, [(x - m) @ axes for x, m, axes in zip(held, rest.means, rest.axes, strict=True)]))
        self.contrast, self._measured = functools.cache(self._contrast), functools.cache(self._measure)

    def best_at(self, ridges: Ridges) -> float:
        return max(self.contrast(ridges, weighting, 1.0) for weighting in _WEIGHTINGS)

    def best_ridges(self, start: Ridges) -> Ridges:
        """Climbs from `start`, moving both sides' ridges together, then each alone."""
        best = start
        for step_a, step_b in ((1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1)):
            while True:
                moved = best[0] + step_a, best[1] + step_b
                if not set(moved) <= set(_RIDGE_POWERS) or self.best_at(moved) < self.best_at(best) + _LEAST_GAIN:
                    break
                best = moved
        return best

    def solution(self, start: Ridges) -> Solution:
        ridges = self.best_ridges(start)
        weighting, lift = max(itertools.product(_WEIGHTINGS, _LIFTS), key=lambda pair: self.contrast(ridges, *pair))
        energies = _mean_squares(self._held_out(ridges, weighting))
        count = int((energies.cumsum(0) < (1 - _NEGLIGIBLE_SHARE) * energies.sum()).sum()) + 1
        height = lift * float(energies.sum().sqrt())

        def forms(covariances: Covariances) -> list[ClosedForm]:
            found = []
            for side, directions in enumerate(covariances.directions(ridges, weighting, self._measured(ridges))):
                weight = covariances.axes[side] @ directions[:, :count]
                bias = F.pad(-covariances.means[side] @ weight, (0, 1), value=height)
                found.append(self.expansions[side].followed_by(F.pad(weight, (0, 1)), bias))
            return found

        checked, final = forms(self.folds[0][0]), forms(Covariances(self.moments))
        return Solution(checked, final, self._trials(ridges, weighting, lift))

    def _contrast(self, ridges: Ridges, weighting: Weighting, lift: float) -> float:
        return best_contrast(self._trials(ridges, weighting, lift))[0]

    def _trials(self, ridges: Ridges, weighting: Weighting, lift: float) -> list[Trial]:
        pairs = self._held_out(ridges, weighting)
        height = lift * float(_mean_squares(pairs).sum().sqrt())
        lifted = ([F.pad(rows, (0, 1), value=height) for rows in pair] for pair in pairs)
        return [Trial(cosines(*pair)[None], keys) for pair, keys in zip(lifted, self.keys, strict=True)]

    def _held_out(self, ridges: Ridges, weighting: Weighting) -> list[list[Tensor]]:
        """For each fold, the rows of each side that are ranked, along the weighted directions."""
        directions = [rest.directions(ridges, weighting, self._measured(ridges)) for rest, _ in self.folds]
        return _along([[x[:_MOST_RANKED] for x in held] for _, held in self.folds], directions)

    def _measure(self, ridges: Ridges) -> Tensor:
        """Each direction's correlation on held-out rows, smoothed into a falling curve."""
        directions = [rest.directions(ridges, _WEIGHTINGS[0]) for rest, _ in self.folds]
        x, y = map(torch.cat, zip(*_along([held for _, held in self.folds], directions), strict=True))
        falling = isotonic_regression(F.cosine_similarity(x, y, dim=0).numpy(), increasing=False).x
        return torch.from_numpy(falling.astype(np.float32)).clamp(1e-6, 0.9999)


def _along(pairs: Sequence[Sequence[Tensor]], directions: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Each fold's rows along its own directions, of which all folds keep equally many."""
    count = min(own[0].shape[1] for own in directions)
    return [
        [x @ w[:, :count] for x, w in zip(pair, own, strict=True)] for pair, own in zip(pairs, directions, strict=True)
    ]


def _mean_squares(pairs: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.cat([rows for pair in pairs for rows in pair]).square().mean(0)
