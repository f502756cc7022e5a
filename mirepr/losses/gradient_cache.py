"""Batches larger than the encoder's memory allows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from mirepr.losses.replay import replayed

Batch = Tensor | Mapping[str, Any]
Run = Callable[[nn.Module, Batch], Tensor]


class GradientCache(nn.Module):
    """A loss on a whole batch, with the encoder's activations held for one chunk at a time (Gao et al. 2021).

    Backward finds the loss's gradient for every embedding, then runs each chunk again, with the same
    random numbers, to carry it into the encoder. The gradients equal those of one backward pass over
    the same chunks. BatchNorm normalises each chunk by its own statistics, and counts each chunk once
    in its running ones. Those statistics would tell which rows of two inputs are pairs, so with BatchNorm
    each input is divided into chunks differently.

    Args:
        encoder: One module for all inputs, or one per input. It may be wrapped in DDP.
        loss: Any module or function of the embeddings.
        chunk_size: Rows through the encoder at a time.

    >>> from mirepr import PCCLoss
    >>> encoder = nn.Linear(8, 4)
    >>> cached = GradientCache(encoder, PCCLoss(), chunk_size=16)
    >>> cached(torch.randn(64, 8), torch.randn(64, 8)).backward()
    >>> encoder.weight.grad.shape
    torch.Size([4, 8])
    """

    def __init__(self, encoder: nn.Module | Sequence[nn.Module], loss: Any, chunk_size: int) -> None:
        super().__init__()
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
        self.encoders = nn.ModuleList(encoder if isinstance(encoder, Sequence | nn.ModuleList) else [encoder])
        self.loss = loss
        self.chunk_size = chunk_size

    def forward(self, *inputs: Batch, **loss_arguments: Any) -> Any:
        """The loss on the inputs' embeddings. An input is a tensor, or a dict of them."""
        return self.loss(*encode_in_chunks(list(self.encoders), inputs, self.chunk_size), **loss_arguments)


def encode_in_chunks(
    encoders: Sequence[nn.Module],
    inputs: Sequence[Batch],
    chunk_size: int,
    *,
    run: Run | None = None,
    lean: bool = False,
) -> list[Tensor]:
    """Each input's embeddings, in its own order of rows.

    Args:
        run: Takes the place of ``encoder(chunk)``.
        lean: Keeps no graph for a chunk. Then nothing but the encoder's parameters gets a gradient, and no DDP or
            FSDP wrapper may be watching them.
    """
    if not inputs or len(encoders) not in (1, len(inputs)):
        raise ValueError(f"{len(encoders)} encoders need as many inputs, got {len(inputs)}")
    run = run or (lambda encoder, chunk: encoder(chunk))
    encoders = list(encoders) * (len(inputs) // len(encoders))
    embeddings = []
    for index, (encoder, batch) in enumerate(zip(encoders, inputs, strict=True)):
        rows = _count_rows(batch)
        count = max(1, -(-rows // chunk_size))
        order = _dealt(rows, count, seed=index) if index and count > 1 and _mixes_rows(encoder) else None
        *chunks, last = _split(batch, count, order)
        inner = _without_ddp(encoder)
        trained = [x for x in inner.parameters() if x.requires_grad]
        if lean and chunks and trained and torch.is_grad_enabled():
            parts = [replayed(partial(_embedded, run, inner), chunks, trained, _BuffersAsTheyWere(inner))]
        else:
            parts = [_recomputed(run, inner, chunk) for chunk in chunks]
        # Backward starts at an encoder's last chunk, so that one can keep its activations. It is also the
        # only one that DDP sees, so ranks may have different numbers of chunks.
        parts.append(_recomputed(run, inner, last) if encoder in encoders[index + 1 :] else run(encoder, last))
        embeddings.append(torch.cat(parts) if order is None else torch.cat(parts)[order.argsort()])
    return embeddings


def _without_ddp(encoder: nn.Module) -> nn.Module:
    uncompiled = getattr(encoder, "_orig_mod", encoder)
    return uncompiled.module if isinstance(uncompiled, DistributedDataParallel) else encoder


def _mixes_rows(encoder: nn.Module) -> bool:
    return any(isinstance(m, _BatchNorm) and (m.training or m.running_mean is None) for m in encoder.modules())


def _dealt(rows: int, count: int, seed: int) -> Tensor:
    """An order of rows whose `count` chunks each take an even share of every chunk of the plain order."""
    generator = torch.Generator().manual_seed(seed)
    plain = torch.arange(rows, device="cpu").tensor_split(count)
    deck = torch.cat([chunk[torch.randperm(len(chunk), generator=generator, device="cpu")] for chunk in plain])
    return torch.cat([deck[hand::count] for hand in range(count)])


def _has_rows(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0


def _count_rows(batch: Batch) -> int:
    if not isinstance(batch, Tensor | Mapping):
        raise TypeError(f"an input must be a tensor or a dict of tensors, got {type(batch).__name__}")
    lengths = {len(x) for x in ([batch] if isinstance(batch, Tensor) else batch.values()) if _has_rows(x)}
    if len(lengths) != 1:
        raise ValueError(f"the tensors of one input must have equal numbers of rows, got {sorted(lengths)}")
    return lengths.pop()


def _split(batch: Batch, count: int, order: Tensor | None) -> list[Batch]:
    """Chunks of even size leave BatchNorm no single row at the end."""
    if isinstance(batch, Tensor):
        return list((batch if order is None else batch[order]).tensor_split(count))
    columns = {key: _split(x, count, order) if _has_rows(x) else [x] * count for key, x in batch.items()}
    return [{key: column[index] for key, column in columns.items()} for index in range(count)]


def _embedded(run: Run, encoder: nn.Module, chunk: Batch, _: Tensor | None = None) -> Tensor:
    # An encoder may write its activations into a dict, or return a view of them. Neither must keep them alive.
    return run(encoder, chunk if isinstance(chunk, Tensor) else dict(chunk)).clone()


def _recomputed(run: Run, encoder: nn.Module, chunk: Batch) -> Tensor:
    if not torch.is_grad_enabled():
        return _embedded(run, encoder, chunk)
    # checkpoint restores the random state of the devices that its arguments are on.
    on_device = next(encoder.parameters(), None)
    contexts = nullcontext(), _BuffersAsTheyWere(encoder)
    return checkpoint(_embedded, run, encoder, chunk, on_device, use_reentrant=False, context_fn=lambda: contexts)


class _BuffersAsTheyWere:
    """A later run of a chunk sees the buffers that the first one did, and its updates are dropped."""

    def __init__(self, encoder: nn.Module) -> None:
        self._before = [(m, name, x.clone()) for m in encoder.modules() for name, x in m.named_buffers(recurse=False)]

    def __enter__(self) -> None:
        self._current = [(module, name, getattr(module, name)) for module, name, _ in self._before]
        for module, name, buffer in self._before:
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for module, name, buffer in self._current:
            setattr(module, name, buffer)
