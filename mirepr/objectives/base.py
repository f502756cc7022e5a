"""What every objective provides."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from mirepr.pairs import Pairs


@dataclass(frozen=True)
class Estimate:
    """Mutual information as read from one batch.

    Attributes:
        mi: The estimate, in nats.
        ceiling: The most that this read-out could have given on this batch; infinite if it has no cap.
        is_lower_bound: Whether it is a lower bound in expectation, given independent, held-out rows.
    """

    mi: float
    ceiling: float = math.inf
    is_lower_bound: bool = False


class Objective(ABC):
    uses_baseline = False  # whether it needs `Pairs.log_baseline`

    @abstractmethod
    def loss(self, pairs: Pairs) -> Tensor:
        """The scalar to minimise."""

    @abstractmethod
    def estimate(self, pairs: Pairs) -> Estimate:
        """The read-out to mutual information."""

    def pmi(self, scores: Tensor) -> Tensor:
        """The pointwise mutual information that the best critic's scores stand for.

        InfoNCE, DV and RJE leave a constant free, and PCC's scores are log K lower.
        """
        return scores
