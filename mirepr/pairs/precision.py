"""What the engine takes from autocast: the precision of its products' inputs, and nothing else."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# Without these instructions a CPU multiplies bfloat16 more slowly than float32. An older torch cannot tell.
_CPU_CAPABILITIES: Any = getattr(torch.cpu, "get_capabilities", dict)()
CPU_HAS_BFLOAT16 = any(_CPU_CAPABILITIES.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
_SAMPLED_PAIRS = 32


def is_under_autocast(like: Tensor) -> bool:
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def autocast_half(like: Tensor) -> torch.dtype | None:
    """The half precision that autocast asks for on this tensor's device, if the device is quick in it."""
    if not is_under_autocast(like):
        return None
    half = torch.get_autocast_dtype(like.device.type)
    is_quick = not like.is_cpu or (half == torch.bfloat16 and CPU_HAS_BFLOAT16)
    return half if is_quick else None


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(like.device.type, enabled=False) if is_under_autocast(like) else nullcontext()


def score_level(rows: Tensor, columns: Tensor, bias: Tensor | None, half: torch.dtype) -> Tensor:
    """Where the highest scores lie, which matter most, from a few rows each with its next column."""
    count = min(_SAMPLED_PAIRS, rows.shape[0], columns.shape[0] - 1)
    if count < 1:
        return rows.new_zeros((), dtype=half)
    level = (rows.detach()[:count] * columns.detach()[1 : count + 1]).sum(1).amax()
    # A bias marks where a sigmoid turns, and errors above that no longer change a slope.
    return (level if bias is None else level.minimum(bias.detach().abs())).to(half)


def lowered_scores(rows: Tensor, columns: Tensor, level: Tensor) -> Tensor:
    """``rows @ columns.T - level`` in float32, from inputs in the precision of `level`.

    A product adds up in float32 and then rounds to half precision, which in bfloat16 moves a score of 40 by up to
    0.125. With the level taken off before that rounding, the scores that matter are small, and move far less.
    """
    return torch.addmm(-level, rows.to(level.dtype), columns.to(level.dtype).T).float()
