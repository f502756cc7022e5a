"""Watching the features that training computes anyway, to show whether it is working."""

import math
import warnings
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mirepr.data.keys import UNLABELLED
from mirepr.evaluation.probes.rank import effective_rank

# The watched rows are this share of an epoch's, which keeps the cost to a few percent of it.
_WATCHED_SHARE = 1 / 8
_MOST_ROWS = 2048
_MOST_RANKED_ROWS = 512
_NEIGHBOURS = 10
_COLLAPSED_SHARE = 0.4
_LEAST_RANK = 2


class FeatureWatch:
    """Holds the encoder's features of one view of each image in the latest steps."""

    def __init__(self, labels: np.ndarray, batch_size: int) -> None:
        self.labels = labels
        self.has_classes = len(np.setdiff1d(labels, [UNLABELLED])) > 1
        self.steps = math.ceil(min(_MOST_ROWS, _WATCHED_SHARE * len(labels)) / batch_size)
        # The rank that training starts from is taken as soon as there are as many rows as any later one has.
        self.first_steps = min(self.steps, math.ceil(_MOST_RANKED_ROWS / batch_size))
        self.latest: deque[tuple[Tensor, np.ndarray]] = deque(maxlen=self.steps)

    def keep(self, features: Tensor, rows: np.ndarray) -> None:
        self.latest.append((features[:_MOST_ROWS].detach().clone(), rows[:_MOST_ROWS]))

    def rank(self) -> float:
        return effective_rank(self._features()[-_MOST_RANKED_ROWS:])

    def scores(self) -> dict[str, float]:
        return {"effective_rank": self.rank(), **({"view_knn": self._knn_accuracy()} if self.has_classes else {})}

    def _features(self) -> Tensor:
        return torch.cat([features for features, _ in self.latest]).float().cpu()

    def _knn_accuracy(self) -> float:
        """How often a view has the class of most of its nearest views of other images."""
        rows = torch.from_numpy(np.concatenate([rows for _, rows in self.latest]))
        labels = torch.tensor(self.labels[rows.numpy()])
        known = labels != UNLABELLED
        features, rows, labels = self._features()[known], rows[known], labels[known]
        if len(labels.unique()) < 2:
            return math.nan
        directions = F.normalize(features - features.mean(0))
        cosines = (directions @ directions.T).masked_fill_(rows[:, None] == rows, -math.inf)
        voters = max(1, min(_NEIGHBOURS, len(labels) // len(labels.unique()) // 2))
        return float((labels[cosines.topk(voters).indices].mode().values == labels).float().mean())


def has_collapsed(rank: float, highest: float, classes: int | None) -> bool:
    """With `classes`, training uses labels, and the features may rightly shrink to one direction for each class."""
    if classes is not None:
        return rank < _COLLAPSED_SHARE * min(highest, classes - 1)
    return rank < max(_LEAST_RANK, _COLLAPSED_SHARE * highest)


def warn_of_collapse(rank: float, highest: float, epoch: int, lr: float, *, is_contrastive: bool) -> None:
    loss = "a lower temperature" if is_contrastive else "a loss that pushes different images apart"
    warnings.warn(
        f"the features are collapsing: their effective rank is {rank:.1f} in epoch {epoch}, and was {highest:.1f} at "
        f"its highest. Try a lower lr than {lr:g}, less weight_decay, milder views, or {loss}",
        stacklevel=2,
    )
