"""Checks on what a loss is called with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.pairs.distributed import Shard, is_distributed
from mirepr.pairs.rows import Rows

# Integers, one per row: a tensor, an array or a list.
Keys = Any


def read_rows(embeddings: Sequence[Tensor], ids: Keys = None, labels: Keys = None, *, gather: bool) -> list[Rows]:
    """Row-aligned embeddings in float32 or better, with every rank's rows if `gather`."""
    check_embeddings(embeddings)
    first = embeddings[0]
    dtype = torch.float64 if any(z.dtype == torch.float64 for z in embeddings) else torch.float32
    rows = Rows(first.to(dtype), _read_keys(ids, "ids", first), _read_keys(labels, "labels", first))
    others = [z.to(dtype) for z in embeddings[1:]]
    if gather and is_distributed():
        shard = Shard.exchange(first)
        rows, others = rows.gathered(shard), [shard.gather(z) for z in others]
    if rows.size == 0:
        raise ValueError(f"the batch is empty: got shape {tuple(first.shape)}")
    return [rows, *(rows._replace(features=z) for z in others)]


def check_embeddings(embeddings: Sequence[Tensor]) -> None:
    if len(embeddings) == 0:
        raise TypeError("a loss needs at least one tensor of embeddings")
    for z in embeddings:
        if not isinstance(z, Tensor):
            raise TypeError(f"embeddings must be tensors, one argument per view, got {type(z).__name__}")
        if not z.is_floating_point():
            raise TypeError(f"embeddings must be floating point, got {z.dtype}")
        if z.ndim != 2 or z.shape[1] == 0:
            raise ValueError(
                f"embeddings must have shape (rows, features), got {tuple(z.shape)}; ids and labels go by keyword"
            )
        if z.shape[0] != embeddings[0].shape[0]:
            raise ValueError(f"views must have equal numbers of rows, got shapes {describe_shapes(embeddings)}")
        if z.device != embeddings[0].device:
            raise ValueError(f"views must be on one device, got {embeddings[0].device} and {z.device}")


def check_widths(parts: Sequence[Rows]) -> None:
    if any(rows.features.shape[1] != parts[0].features.shape[1] for rows in parts):
        raise ValueError(f"cannot pair embeddings of shapes {describe_shapes([rows.features for rows in parts])}")


def describe_shapes(embeddings: Sequence[Tensor]) -> str:
    return " and ".join(str(tuple(z.shape)) for z in embeddings)


def keys_as_tensor(keys: Keys, name: str) -> Tensor:
    if isinstance(keys, Tensor):
        return keys
    if torch.compiler.is_compiling():
        return torch.as_tensor(keys)
    try:
        # A copy serves for what torch cannot view: reversed, read-only and big-endian arrays, and pandas' columns.
        array = np.array(keys)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be integers, one per row, got {keys!r:.60}") from error


def _read_keys(keys: Keys, name: str, embeddings: Tensor) -> Tensor | None:
    if keys is None:
        return None
    keys = keys_as_tensor(keys, name)
    if keys.is_floating_point() and keys.numel():
        raise TypeError(f"{name} must be integers, got {keys.dtype}")
    if keys.shape != embeddings.shape[:1]:
        raise ValueError(f"{name} must have shape ({len(embeddings)},), one per row, got {tuple(keys.shape)}")
    # A copy towards a GPU need not wait. One towards the CPU must.
    return keys.to(embeddings.device, torch.long, non_blocking=not embeddings.is_cpu)
