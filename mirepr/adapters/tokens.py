"""What the sentence-transformers adapter reads from a column of tokenised texts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Column = Mapping[str, Any]

# Large odd numbers whose bits look random. Products wrap around in 64 bits.
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)


def is_packed(column: Column) -> bool:
    """Whether its texts lie end to end in one row, as for flash attention and static embeddings."""
    return "cu_seq_lens_q" in column or "offsets" in column


def padded_tokens(column: Column) -> Tensor | None:
    """A row of tokens for each text, with −1 for padding. None if the column holds more than text."""
    inputs = [x for name, x in column.items() if isinstance(x, Tensor) and "embedding" not in name]
    if "input_ids" not in column or any(x.is_floating_point() or x.ndim > 2 for x in inputs):
        return None
    tokens = column["input_ids"].long()
    if is_packed(column):
        starts = column["offsets"][1:] if "offsets" in column else column["cu_seq_lens_q"][1:-1]
        return pad_sequence(list(tokens.flatten().tensor_split(starts.tolist())), batch_first=True, padding_value=-1)
    return tokens.masked_fill(column["attention_mask"] == 0, -1) if "attention_mask" in column else tokens


def text_ids(tokens: Tensor) -> Tensor:
    """A 64-bit hash of each row of `padded_tokens`, which is the same for any padding and on any rank."""
    is_token = tokens >= 0
    mixed = tokens * _MIXERS[0] + is_token.cumsum(1) * _MIXERS[1]
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 31)) * _MIXERS[2]
    return (mixed * is_token).sum(1)


def longest_first(column: Column) -> tuple[Column, Tensor | None]:
    """The column in an order that puts texts of like length together, and that order."""
    if isinstance(prompt_length := column.get("prompt_length"), Tensor):  # one number, which is not to be divided
        column = {**column, "prompt_length": int(prompt_length.flatten()[0])}
    mask = column.get("attention_mask")
    if mask is None or mask.ndim != 2 or padded_tokens(column) is None:
        return column, None
    order = mask.sum(1).argsort(descending=True, stable=True)
    return {name: x[order] if _has_rows(x, len(order)) else x for name, x in column.items()}, order


def without_spare_padding(column: Column) -> dict[str, Any]:
    """A copy of the column that ends at its longest text."""
    mask = column.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return dict(column)
    width = max(1, int((mask.any(0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).max()))
    return {name: x[:, :width] if isinstance(x, Tensor) and x.shape == mask.shape else x for name, x in column.items()}


def _has_rows(x: Any, count: int) -> bool:
    return isinstance(x, Tensor) and x.shape[:1] == (count,)
