"""What every objective provides."""

import math
from dataclasses import dataclass
from typing import Protocol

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


class Objective(Protocol):
    def loss(self, pairs: Pairs) -> Tensor:
        """The scalar to minimise."""

    def estimate(self, pairs: Pairs) -> Estimate:
        """The read-out to mutual information."""
