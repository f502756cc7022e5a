"""What the estimation recipes share: training a critic on a stream of batches."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from mirepr import NeuralEstimator

Batch = tuple[Tensor, Tensor]


def training(estimator: NeuralEstimator, batches: Iterable[Batch], lr: float = 1e-3) -> Iterator[Batch]:
    """Yields each batch just before the critic trains on it, so that it can be read as held-out data."""
    optimizer = torch.optim.Adam(estimator.parameters(), lr, fused=True)
    for batch in batches:
        yield batch
        optimizer.zero_grad()
        estimator(*batch).backward()
        optimizer.step()


def train(estimator: NeuralEstimator, batches: Iterable[Batch]) -> None:
    for _ in training(estimator, batches):
        pass
