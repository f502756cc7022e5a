"""Objectives that classify a pair as matching or not: JS and PCC (Tsai et al. 2020), and SMILE."""

from dataclasses import dataclass

from torch import Tensor

from mirepr.objectives import readouts
from mirepr.objectives.base import Estimate, Objective
from mirepr.pairs import Number, Pairs, log, log_sigmoid, softplus


def _cross_entropy(pairs: Pairs, negative_weight: Number) -> Tensor:
    return pairs.marginal.mean(softplus, times=negative_weight) - pairs.joint.mean(log_sigmoid)


@dataclass(frozen=True)
class JS(Objective):
    """The two classes weigh alike, so the best f is the pointwise mutual information."""

    def loss(self, pairs: Pairs) -> Tensor:
        return _cross_entropy(pairs, 1)

    def estimate(self, pairs: Pairs) -> Estimate:
        return readouts.nwj(pairs)  # E_P f alone would read 1/T for a collapsed encoder


@dataclass(frozen=True)
class SMILE(JS):
    """Trained as JS is, and read out with the scores clipped to ±τ under Q (Song and Ermon 2020)."""

    tau: float = 5.0

    def __post_init__(self) -> None:
        if not self.tau > 0:
            raise ValueError(f"tau must be positive, got {self.tau}")

    def estimate(self, pairs: Pairs) -> Estimate:
        return readouts.smile(pairs, self.tau)


@dataclass(frozen=True)
class PCC(Objective):
    """Every pair weighs alike, so the best f is the pointwise mutual information less log K."""

    def loss(self, pairs: Pairs) -> Tensor:
        return _cross_entropy(self._calibrated(pairs), pairs.negatives_per_positive)

    def estimate(self, pairs: Pairs) -> Estimate:
        return Estimate(float(self._calibrated(pairs).joint.mean() + log(pairs.negatives_per_positive)))

    def _calibrated(self, pairs: Pairs) -> Pairs:
        """A critic with no bias takes the offset that makes K · E_Q e^f = 1, as it is for the best f."""
        if pairs.has_offset:
            return pairs
        (log_mean,) = pairs.marginal.log_mean_exp(1)
        return pairs.shifted(-log_mean - log(pairs.negatives_per_positive))
