"""The few operations that every tile goes through, each in the fastest exact form for its device."""

import math
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mirepr.pairs.precision import without_autocast

# Stands for log 0. It is finite so that an anchor with no candidates makes no NaN.
LOG_ZERO = -1e30
_LOG2_E = math.log2(math.e)

# A private op, so torch.mm takes its place wherever it is missing or switched off.
_IS_X86 = platform.machine() in ("x86_64", "AMD64")
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _IS_X86 else None
_ONEDNN_MIN_MULTIPLIES = 2**22
_SPLIT_SOFTPLUS_MIN_SIZE = 2**13
_SOFTPLUS_FOLDS = 6  # each squares the largest term, which starts at 2

# glibc gives freed memory back to the system, and faults it in again for every tile, until it has seen one
# large block freed. This block is never touched, so it costs nothing.
torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right.T``, outside autograd."""
    is_large = left.numel() * right.shape[0] >= _ONEDNN_MIN_MULTIPLIES
    if is_large and left.is_cpu and left.dtype == torch.float32 and _ONEDNN_LINEAR and torch.backends.mkldnn.enabled:
        # In float32 torch.mm calls MKL, which has half of oneDNN's speed on an AMD processor with AVX-512.
        if left.T.is_contiguous() and not left.is_contiguous() and right.shape[0] < left.shape[0]:
            return inner_products(right.contiguous(), left).T  # oneDNN would copy the larger side
        if not (right.is_contiguous() or right.T.is_contiguous()):
            right = right.contiguous()
        return _ONEDNN_LINEAR.default(left, right, None, "none", [], "")
    return torch.mm(left, right.T)


def gram(rows: Tensor) -> Tensor:
    """``rows.T @ rows``."""
    return _Gram.apply(rows)


class _Gram(torch.autograd.Function):
    """Backward takes one product instead of two, and keeps its precision if it runs under autocast."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        with without_autocast(rows):
            return rows.T @ rows

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (rows,), symmetric = ctx.saved_tensors, upstream + upstream.T
        with without_autocast(rows):
            return rows @ symmetric if torch.is_grad_enabled() else inner_products(rows, symmetric)


def exponentials(x: Tensor, power: float = 1, *, at_least: float | None = None) -> Tensor:
    """e^(power · x), outside autograd. On a CPU, `at_least` keeps away denormals, which are slow."""
    if not x.is_cpu:
        return x.exp() if power == 1 else (x * power).exp_()
    exponents = x * (power * _LOG2_E)  # exp2 is several times as fast as exp
    return (exponents if at_least is None else exponents.clamp_min_(math.log2(at_least))).exp2_()


def exponentials_below(x: Tensor, peak: Tensor, power: float = 1) -> Tensor:
    """e^(power · (x − peak)), outside autograd, where no x that counts is above its peak."""
    if not x.is_cpu:
        return (x - peak).exp_() if power == 1 else (x - peak).mul_(power).exp_()
    # Terms this far below the largest change no bit of a sum, and raising them avoids slow denormals.
    floor = 2.5 * math.log2(torch.finfo(x.dtype).eps)
    return (x - peak).mul_(power * _LOG2_E).clamp_min_(floor).exp2_()


def softplus(x: Tensor) -> Tensor:
    """log(1 + e^x), to full relative precision."""
    return _SplitSoftplus.apply(x) if _is_slow_in_log1p(x) else F.softplus(x, threshold=40)


def sum_of_softplus(x: Tensor) -> Tensor:
    """``softplus(x).sum()``, outside autograd."""
    if not _is_slow_in_log1p(x):
        return softplus(x).sum()
    # softplus(x) = max(x, 0) + log1p(e^−|x|), and log1p(a) + log1p(b) = log1p(a + b + ab), which loses no precision.
    work = x.flatten().clamp_min(0)
    above_zero = work.sum()
    small = torch.abs(x.flatten(), out=work).mul_(-_LOG2_E).exp2_()
    whole = len(small) >> _SOFTPLUS_FOLDS << _SOFTPLUS_FOLDS
    folded = small[:whole]
    for _ in range(_SOFTPLUS_FOLDS):
        a, b = folded.chunk(2)
        folded = a.addcmul_(a, b).add_(b)
    return above_zero + torch.cat([folded, small[whole:]]).log1p().sum()


def log_sigmoid(x: Tensor) -> Tensor:
    """−log(1 + e^−x), to full relative precision."""
    return -softplus(-x) if _is_slow_in_log1p(x) else F.logsigmoid(x)


def _is_slow_in_log1p(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and x.numel() >= _SPLIT_SOFTPLUS_MIN_SIZE


class _SplitSoftplus(torch.autograd.Function):
    """Softplus without log1p, which on a CPU costs more than the rest of a tile together."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        small = x.abs().mul_(-_LOG2_E).exp2_()
        rounded = small + 1
        result = rounded.log()
        lost_in_rounding = small.sub_(rounded.sub_(1))
        return result.add_(lost_in_rounding).add_(torch.clamp_min(x, 0, out=rounded))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return ctx.saved_tensors[0].sigmoid() * upstream
