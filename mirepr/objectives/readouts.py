"""Ways to read mutual information from scores that stand for the pointwise mutual information."""

import math

import torch
from torch import Tensor

from mirepr.objectives.base import Estimate
from mirepr.pairs import Pairs


def mean(pairs: Pairs) -> Estimate:
    """E_P f."""
    return Estimate(float(pairs.joint.mean()))


def dv(pairs: Pairs) -> Estimate:
    """E_P f − log E_Q e^f. The logarithm of a sample's mean lets it read above the truth."""
    return Estimate(float(pairs.joint.mean() - pairs.marginal.log_mean_exp(1)[0]))


def nwj(pairs: Pairs) -> Estimate:
    """1 + E_P f − E_Q e^f, which is the NWJ bound at f + 1."""
    return tangent_bound(pairs.joint.mean(), *pairs.marginal.log_mean_exp(1))


def tangent_bound(under_p: Tensor, log_under_q: Tensor) -> Estimate:
    """1 + under_p − e^log_under_q, in float64. Past e^700 it stays there, far below any mutual information."""
    return Estimate(1 + float(under_p) - math.exp(min(float(log_under_q), 700)), is_lower_bound=True)


def smile(pairs: Pairs, tau: float = 5.0) -> Estimate:
    """E_P f − log E_Q e^clip(f, ±τ)."""
    return Estimate(float(pairs.joint.mean() - pairs.marginal.mean(lambda f: f.clamp(-tau, tau).exp()).log()))


def calibrated(pairs: Pairs) -> Estimate:
    """E_P f − c, for the c that makes f − c − log K the best log odds that a pair matches.

    Well below log K this is `dv`. Above, no single negative can sway it (Bennett 1976). Once no negative
    scores near any positive c is unknown, which sets the ceiling at the logarithm of the number of pairs.
    """
    from scipy.optimize import brentq

    ceiling, log_k = math.log(pairs.marginal.count), math.log(pairs.negatives_per_positive)
    centre = pairs.joint.mean()

    def excess_of_false_matches(mi: float) -> float:
        odds = pairs.shifted(mi - log_k - centre)
        false_matches, missed = odds.marginal.mean(torch.sigmoid), odds.joint.mean(lambda f: (-f).sigmoid())
        return log_k + math.log(max(float(false_matches), 1e-300)) - math.log(max(float(missed), 1e-300))

    if not centre.isfinite():
        return Estimate(math.nan, ceiling)
    if excess_of_false_matches(ceiling) <= 0:
        return Estimate(ceiling, ceiling)

    floor = min(dv(pairs).mi, ceiling) - 1
    while excess_of_false_matches(floor) > 0:
        floor -= 1 + abs(floor)
    return Estimate(brentq(excess_of_false_matches, floor, ceiling, xtol=1e-4), ceiling)
