"""The earlier way to evaluation batches, until its callers use `Split.batches`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mirepr.data.images.preprocessing import as_floats, central_squares
from mirepr.data.images.workers import default_workers as default_workers


def square_batches(images: Tensor, size: int, batch_size: int, device: Any, workers: Any = None) -> Iterator[Tensor]:
    return (central_squares(as_floats(batch.to(device)), size) for batch in images.split(batch_size))
