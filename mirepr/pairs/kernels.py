"""The few operations that every tile goes through, each in the fastest exact form for its device."""

import math
import platform
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# exp2 is several times as fast as exp on a CPU, so tiles work in base 2.
LOG2_E = math.log2(math.e)

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_ONEDNN_MIN_MULTIPLIES = 2**22
_SPLIT_SOFTPLUS_MIN_SIZE = 2**13

# glibc gives freed memory back to the system, and faults it in again for every tile, until it has seen one
# large block freed. This block is never touched, so it costs nothing.
torch.empty(2**24, dtype=torch.uint8, device="cpu")


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``, outside autograd."""
    large = left.numel() * right.shape[0] >= _ONEDNN_MIN_MULTIPLIES
    if large and _HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32:
        # torch.mm calls MKL, which runs at half of oneDNN's speed on AMD processors.
        if not (right.is_contiguous() or right.T.is_contiguous()):
            right = right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return torch.mm(left, right.T)


def gram(rows: Tensor) -> Tensor:
    """``rows.T @ rows``."""
    return _Gram.apply(rows)


class _Gram(torch.autograd.Function):
    """Backward takes one product instead of two, and keeps its precision if it runs under autocast."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows.T @ rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        with torch.autocast(upstream.device.type, enabled=False):
            return inner_products(ctx.saved_tensors[0], upstream + upstream.T)


def own_autograd() -> AbstractContextManager[Any]:
    """For a graph that is made and used at once, which a caller's activation checkpointing must not see."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + e^x), to full relative precision."""
    if x.is_cpu and x.numel() >= _SPLIT_SOFTPLUS_MIN_SIZE:
        return _SplitSoftplus.apply(x)
    return F.softplus(x, threshold=40)


class _SplitSoftplus(torch.autograd.Function):
    """Softplus without log1p, which on a CPU costs more than the rest of a tile together."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        small = x.abs().mul_(-LOG2_E).exp2_()
        rounded = small + 1
        result = rounded.log()
        lost_in_rounding = small.sub_(rounded.sub_(1))
        return result.add_(lost_in_rounding).add_(torch.clamp_min(x, 0, out=rounded))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return ctx.saved_tensors[0].sigmoid().mul_(upstream)
