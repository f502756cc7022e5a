"""Batches larger than the encoder's memory allows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

Batch = Tensor | Mapping[str, Any]


class GradientCache(nn.Module):
    """A loss on a whole batch, with the encoder's activations held for one chunk at a time.

    Backward finds the loss's gradient for every embedding, then runs each chunk again, with the same
    random numbers, to carry it into the encoder. The gradients equal those of one backward pass over
    the same chunks. BatchNorm normalises each chunk by its own statistics, and counts each chunk once
    in its running ones.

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


def encode_in_chunks(encoders: Sequence[nn.Module], inputs: Sequence[Batch], chunk_size: int) -> list[Tensor]:
    if len(encoders) not in (1, len(inputs)):
        raise ValueError(f"{len(encoders)} encoders need as many inputs, got {len(inputs)}")
    encoders = list(encoders) * (len(inputs) // len(encoders))
    embeddings = []
    for index, (encoder, batch) in enumerate(zip(encoders, inputs, strict=True)):
        *chunks, last = _split(batch, chunk_size)
        inner = encoder.module if isinstance(encoder, DistributedDataParallel) else encoder
        parts = [_recomputed(inner, chunk) for chunk in chunks]
        # Backward starts at an encoder's last chunk, so that one can keep its activations. It is also the
        # only one that DDP sees, so ranks may have different numbers of chunks.
        parts.append(_recomputed(inner, last) if encoder in encoders[index + 1 :] else encoder(last))
        embeddings.append(torch.cat(parts))
    return embeddings


def _split(batch: Batch, chunk_size: int) -> list[Batch]:
    tensors = [batch] if isinstance(batch, Tensor) else [x for x in batch.values() if isinstance(x, Tensor)]
    lengths = {len(x) for x in tensors}
    if len(lengths) != 1:
        raise ValueError(f"the tensors of one input must have equal numbers of rows, got {sorted(lengths)}")
    (length,) = lengths
    # Chunks of even size leave BatchNorm no single row at the end.
    count = max(1, -(-length // chunk_size))
    if isinstance(batch, Tensor):
        return list(batch.tensor_split(count))
    columns = {key: x.tensor_split(count) if isinstance(x, Tensor) else [x] * count for key, x in batch.items()}
    return [{key: column[index] for key, column in columns.items()} for index in range(count)]


def _recomputed(encoder: nn.Module, chunk: Batch) -> Tensor:
    if not torch.is_grad_enabled():
        return encoder(chunk)
    before = [(m, name, x.clone()) for m in encoder.modules() for name, x in m.named_buffers(recurse=False)]
    # checkpoint restores the random state of the devices that its arguments are on.
    on_device = next(encoder.parameters(), None)
    return checkpoint(
        lambda batch, _: encoder(batch),
        chunk,
        on_device,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _buffers_swapped(before)),
    )


@contextmanager
def _buffers_swapped(copies: list[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """The second run of a chunk sees the buffers that the first one did, and its updates are dropped."""
    originals = [(module, name, getattr(module, name)) for module, name, _ in copies]
    for module, name, buffer in copies:
        setattr(module, name, buffer)
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)
