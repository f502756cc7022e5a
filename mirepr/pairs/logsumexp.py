"""Each anchor's log-sum-exp over its candidates, tiled in forward and backward."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mirepr.pairs.grid import Grid, gradient_buffers
from mirepr.pairs.kernels import LOG2_E
from mirepr.pairs.masks import Mask

# Exponents within ±40 leave float32 room for sums and reciprocals, with no running maximum.
_SAFE_EXPONENT = 40.0
# Stands for log 0. It is finite so that an anchor with no candidates makes no NaN.
_LOG_ZERO = -1e30


def logsumexp_by_anchor(grid: Grid, mask: Mask, powers: Sequence[int]) -> Tensor:
    """log Σ e^(power · score) over each anchor's candidates, with a row for each (positive) power."""
    return _LogSumExp.apply(grid, mask, powers, *grid.inputs)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: Grid, mask: Mask, powers: Sequence[int], *inputs: Tensor) -> Tensor:
        method = _Direct if max(powers) * grid.score_limit() <= _SAFE_EXPONENT else _Shifted
        running = grid.rows.new_full((len(powers), grid.anchor_count), method.empty)
        for tile, scores, _ in grid.sweep():
            found = method.tile_sums(scores, mask.within(tile), powers, [across for _, across in tile.sides])
            for (anchors, _), part in zip(tile.sides, found, strict=True):
                method.merge_(running[:, anchors], part, tile.weight)
        # Autograd frees only saved tensors after backward, and a caller may keep each step's loss.
        ctx.grid = replace(grid, rows=torch.empty(0), columns=torch.empty(0))
        ctx.mask, ctx.powers, ctx.method = mask, powers, method
        ctx.save_for_backward(running, *inputs)
        return running.log() if method is _Direct else running.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        running, *inputs = ctx.saved_tensors
        grid = replace(ctx.grid, rows=inputs[0], columns=inputs[1])
        gradients = gradient_buffers(inputs, ctx.needs_input_grad[3:])
        with torch.autocast(upstream.device.type, enabled=False):
            for tile, scores, pull_back in grid.sweep(gradients):
                weights = upstream * tile.weight if tile.on_diagonal else upstream
                by_side = [[x[:, at].unsqueeze(1 + across) for x in (weights, running)] for at, across in tile.sides]
                pull_back(ctx.method.tile_gradient(scores, ctx.mask.within(tile), ctx.powers, by_side))
        grid.kept.clear()
        return (None, None, None, *gradients)


class _Direct:
    """For scores of a safe size: one exponential serves a tile's rows and its columns. It keeps plain sums."""

    empty = 1e-37

    @staticmethod
    def tile_sums(scores: Tensor, mask: Mask, powers: Sequence[int], dimensions: list[int]) -> list[Tensor]:
        terms = [mask.fill_((scores * (power * LOG2_E)).exp2_(), 0) for power in powers]
        return [_stack([each.sum(across) for each in terms]) for across in dimensions]

    @staticmethod
    def merge_(running: Tensor, part: Tensor, weight: float) -> None:
        running.add_(part, alpha=weight)

    @staticmethod
    def tile_gradient(scores: Tensor, mask: Mask, powers: Sequence[int], by_side: list[list[Tensor]]) -> Tensor:
        shares = [upstream / sums for upstream, sums in by_side]
        parts = []
        for index, power in enumerate(powers):
            first, *rest = [share[index] * power for share in shares]
            parts.append((scores * (power * LOG2_E)).exp2_().mul_(sum(rest, first)))
        return mask.fill_(_add_up_(parts), 0)


class _Shifted:
    """For scores of any size: each anchor's terms are taken relative to its largest. It keeps logarithms."""

    empty = _LOG_ZERO

    @staticmethod
    def tile_sums(scores: Tensor, mask: Mask, powers: Sequence[int], dimensions: list[int]) -> list[Tensor]:
        if not mask.keeps_all:
            scores = mask.fill_(scores.clone(), _LOG_ZERO)
        found = []
        for across in dimensions:
            peak = scores.amax(across, keepdim=True)
            sums = [_exp_(scores - peak, power).sum(across) for power in powers]
            logs = [each.log_().add_(peak.squeeze(across), alpha=p) for each, p in zip(sums, powers, strict=True)]
            found.append(_stack(logs))
        return found

    @staticmethod
    def merge_(running: Tensor, part: Tensor, weight: float) -> None:
        torch.logaddexp(running, part if weight == 1 else part + math.log(weight), out=running)

    @staticmethod
    def tile_gradient(scores: Tensor, mask: Mask, powers: Sequence[int], by_side: list[list[Tensor]]) -> Tensor:
        parts = [
            _exp_(scores - logs[index] / power, power).mul_(upstream[index] * power)
            for upstream, logs in by_side
            for index, power in enumerate(powers)
        ]
        return mask.fill_(_add_up_(parts), 0)


def _exp_(differences: Tensor, power: int) -> Tensor:
    # Terms this far below the largest change no bit of a sum, and raising them avoids slow denormals.
    floor = 2.5 * math.log2(torch.finfo(differences.dtype).eps)
    return differences.mul_(power * LOG2_E).clamp_min_(floor).exp2_()


def _stack(rows: list[Tensor]) -> Tensor:
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)


def _add_up_(parts: list[Tensor]) -> Tensor:
    for part in parts[1:]:
        parts[0].add_(part)
    return parts[0]
