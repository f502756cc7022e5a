"""A memory bank: the newest rows of earlier batches, kept as negatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mirepr.pairs.rows import Rows, concatenate

_SAVED = ("features", "ids", "labels")


class MemoryBank(nn.Module):
    """Holds up to `size` rows, oldest first. `size` is a count, or (count, width).

    It grows as it fills, so there is no unfilled slot to score. Its tensors are in the state_dict but
    are not buffers, which DDP would overwrite with rank 0's.
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__()
        shape = tuple(size) if isinstance(size, Sequence) else (size,)
        if len(shape) not in (1, 2) or not all(isinstance(n, int) and n > 0 for n in shape):
            raise ValueError(f"memory_bank_size must be 0, a positive count or (count, width), got {size}")
        self.capacity = shape[0]
        self.rows = Rows(torch.empty(0, shape[1] if len(shape) == 2 else 0))

    def extra_repr(self) -> str:
        return f"{self.rows.size} of {self.capacity} rows"

    def read(self, like: Tensor) -> Rows:
        """The contents, on the device and in the precision of `like`."""
        features, ids, labels, _ = self.rows
        if features.shape[1] not in (0, like.shape[1]):
            raise ValueError(f"the memory bank holds rows of width {features.shape[1]}, got {tuple(like.shape)}")
        ids, labels = (None if keys is None else keys.to(like.device) for keys in (ids, labels))
        return Rows(features.to(like).reshape(len(features), like.shape[1]), ids, labels)

    def behind(self, batch: Rows) -> Rows:
        """A batch, without its gradient, and then the rows that pushing it would leave in the bank."""
        earlier = self.read(batch.features)
        dropped = max(0, earlier.size + batch.size - self.capacity)
        return concatenate([batch._replace(features=batch.features.detach()), _select(earlier, slice(dropped, None))])

    def push(self, batch: Rows) -> None:
        """Replaces the tensors instead of writing to them, so backward sees the bank as it was."""
        features = batch.features.detach()
        # A step that overflowed must not spoil later ones. Dropping its rows would wait on a GPU, so
        # there they become zeros.
        finite = features.isfinite().all(1)
        new = Rows(features.where(finite[:, None], 0), batch.ids, batch.labels)
        if features.is_cpu:
            new = _select(new, finite)
        self.rows = _select(concatenate([self.read(features), new]), slice(-self.capacity, None))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        saved = (self.rows.features, self.rows.keys("ids"), self.rows.keys("labels"))
        destination.update({prefix + name: x.clone() for name, x in zip(_SAVED, saved, strict=True)})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any, **__: Any) -> None:
        # lightly's checkpoints have no bank, and load as an empty one.
        if prefix + "features" not in state_dict:
            self.rows = _select(self.rows, slice(0))
            return
        features, ids, labels = (state_dict[prefix + name].clone() for name in _SAVED)
        self.rows = _select(Rows(features, ids, labels), slice(-self.capacity, None))


def _select(rows: Rows, index: Tensor | slice) -> Rows:
    ids, labels = (None if keys is None else keys[index] for keys in (rows.ids, rows.labels))
    return Rows(rows.features[index], ids, labels)
