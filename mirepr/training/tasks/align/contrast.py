"""How well scores pick out the matches among held-out rows. The closed forms and the blend are chosen by this."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

# At a power of 0 the contrast is InfoNCE's, which the few worst pairs decide. This one is nearer to a hit rate,
# and pairs that do not belong together have little say in it.
_POWER = 0.5
INFONCE_POWER = 0.02  # near enough to 0
# Scores are standardised before they are weighted. This keeps the weights finite where no match is missed.
_PENALTY = 0.01


class Trial(NamedTuple):
    """Held-out rows, each scored against all of them.

    Attributes:
        scores: (models, rows, rows), with side a down and side b across.
        keys: (rows,). Rows with equal keys match.
    """

    scores: Tensor
    keys: Tensor


def cosines(x: Tensor, y: Tensor) -> Tensor:
    return F.normalize(x) @ F.normalize(y).T


def best_contrast(trials: Sequence[Trial], power: float = _POWER, penalty: float = _PENALTY) -> tuple[float, Tensor]:
    """The contrast of the best weighted sum of the models' scores, and its weights, none of them negative.

    The contrast is the logarithm of a power mean of the chances that a softmax gives to the matches, in both
    directions. With one model, the weight is the inverse of the best temperature.
    """
    spreads = torch.stack([trial.scores.flatten(1).std(1) for trial in trials]).mean(0).clamp_min(1e-6)
    scores, matched, is_real = _stacked(trials)
    scores, matched = scores.flatten(1) / spreads[:, None], matched.flatten(1) / spreads[:, None]
    padding, anchors = is_real.log()[:, None], float(is_real.sum())

    def cost_and_gradient(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(logarithms, dtype=torch.float32).exp()
        blended = (weights @ scores).view(*is_real.shape, -1).add_(padding).flatten(0, 1)
        largest = blended.amax(1)
        odds = blended.sub_(largest[:, None]).clamp_min_(-60).exp_()
        sums = odds.sum(1)
        log_chances = weights @ matched - largest - sums.log()
        powered = power * log_chances + padding.flatten()
        influences = powered.softmax(0)
        slopes = matched @ influences - scores @ odds.mul_((influences / sums)[:, None]).flatten()
        penalties = penalty * weights.square() / anchors
        cost = penalties.sum() - (powered.logsumexp(0) - math.log(anchors)) / power
        return float(cost), (2 * penalties - slopes * weights).double().numpy()

    start, bounds = np.full(len(spreads), math.log(6 / len(spreads))), [(-7, 7)] * len(spreads)
    best = minimize(cost_and_gradient, start, jac=True, bounds=bounds, options={"gtol": 3e-3, "maxfun": 30})
    return -float(best.fun), torch.tensor(best.x, dtype=torch.float32).exp() / spreads


def _stacked(trials: Sequence[Trial]) -> tuple[Tensor, Tensor, Tensor]:
    """Both directions of each trial, padded to one size: the scores, each row's mean over its matches, and a mask."""
    size, parts = max(len(trial.keys) for trial in trials), []
    for scores, keys in trials:
        shares, spare = F.normalize((keys[:, None] == keys).float(), p=1), (0, size - len(keys))
        for each in (scores, scores.mT):
            parts.append(
                (F.pad(each, spare * 2), F.pad((each * shares).sum(2), spare), F.pad(torch.ones(len(keys)), spare))
            )
    padded, matched, is_real = zip(*parts, strict=True)
    return torch.stack(padded, 1), torch.stack(matched, 1), torch.stack(is_real)
