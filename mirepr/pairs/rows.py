"""Embeddings together with the ids and labels that decide how they pair."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mirepr.pairs.distributed import Shard

# The id or label of a row that was given none. It equals no real one.
NO_KEY = torch.iinfo(torch.long).min


class Rows(NamedTuple):
    features: Tensor
    ids: Tensor | None = None
    labels: Tensor | None = None
    shard: Shard | None = None  # set once the rows are gathered from all ranks

    @property
    def size(self) -> int:
        return self.features.shape[0]

    def gathered(self, shard: Shard) -> "Rows":
        ids, labels = (None if keys is None else shard.gather(keys) for keys in (self.ids, self.labels))
        return Rows(shard.gather(self.features), ids, labels, shard)

    def keys(self, name: str) -> Tensor:
        """The "ids" or "labels", with NO_KEY if there are none."""
        keys = getattr(self, name)
        return self.features.new_full((self.size,), NO_KEY, dtype=torch.long) if keys is None else keys


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    ids, labels = (
        torch.cat([part.keys(name) for part in parts])
        if any(getattr(part, name) is not None for part in parts)
        else None
        for name in ("ids", "labels")
    )
    return Rows(torch.cat([part.features for part in parts]), ids, labels)
