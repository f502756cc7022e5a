"""Logarithms of sums of e^score, for each anchor or over the whole grid, tiled in forward and backward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mirepr.pairs.dense import DenseCells
from mirepr.pairs.grid import Grid, Tile
from mirepr.pairs.kernels import LOG_ZERO, exponentials, exponentials_below
from mirepr.pairs.masks import Mask, TileMask
from mirepr.pairs.precision import without_autocast
from mirepr.pairs.sweeps import JointBackward, SavedGrid, Sweep

_NO_SUM = 1e-37  # what a plain sum starts from, so that its logarithm is finite
# A sum within e^±35 has not overflowed, and is not changed by terms that were raised to 1e-30.
_LARGEST_SAFE_LOG, _SMALLEST_TERM = 35.0, 1e-30


def logsumexp_by_anchor(grid: Grid, mask: Mask) -> Tensor:
    """log Σ e^score over each anchor's candidates."""
    if grid.has_safe_exponents():
        return _apply(_Direct(), grid, mask)
    if grid.rows.is_cpu and grid.half_level is not None:
        # With the level taken off, most batches are safe after all, and a CPU can look at the sums to find out.
        logs = _apply(_Direct(at_least=_SMALLEST_TERM), grid, mask)
        sizes = logs.detach().abs()
        if ((sizes < _LARGEST_SAFE_LOG) | (logs < math.log(2 * _NO_SUM))).all():
            return logs
    return _apply(_Shifted(), grid, mask)


def log_sums(grid: Grid, mask: Mask, powers: Sequence[float]) -> Tensor:
    """log Σ e^(power · score) over every anchor's candidates, for each of some positive, rising powers."""
    method = _PooledDirect(powers) if grid.has_safe_exponents(powers[-1]) else _PooledShifted(powers)
    return _apply(method, grid, mask)


def _apply(method: "_Method", grid: Grid, mask: Mask) -> Tensor:
    joint = JointBackward.of(grid)
    return _LogSumExp.apply(method, grid, mask, joint, joint and joint.token, *grid.inputs)


class _Method(ABC):
    """How a tile's exponentials, its `terms`, are found, added to the running sums, and turned into slopes."""

    keeps_logarithms = False  # or plain sums
    keeps_scores = False  # for the objective's next sum

    @abstractmethod
    def start(self, grid: Grid) -> Tensor: ...

    @abstractmethod
    def terms(self, scores: Tensor, mask: TileMask, tile: Tile) -> Any: ...

    @abstractmethod
    def add_(self, running: Tensor, terms: Any, tile: Tile) -> None: ...

    @abstractmethod
    def slopes(self, weights: Tensor, running: Tensor, terms: Any, tile: Tile) -> Tensor: ...

    def terms_again(self, scores: Tensor, mask: TileMask, tile: Tile, running: Tensor) -> Any:
        """For backward, where the finished sums may offer a shorter way."""
        return self.terms(scores, mask, tile)

    def logarithms(self, running: Tensor) -> Tensor:
        return running.clone() if self.keeps_logarithms else running.log()

    def weights(self, upstream: Tensor, running: Tensor) -> Tensor:
        """The gradient of the running sums. A sum with no terms gets none."""
        return upstream if self.keeps_logarithms else upstream / F.threshold(running, 2 * _NO_SUM, math.inf)

    def dense(self, cells: DenseCells) -> Tensor:
        return cells.logsumexp_by_anchor()


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, method: _Method, grid: Grid, mask: Mask, joint: JointBackward | None, _: Any, *inputs: Tensor
    ) -> Tensor:
        sweep = Sweep(grid, keep_scores=method.keeps_scores or mask.depends_on_data)
        running, kept = method.start(grid), {}
        with without_autocast(running):
            for tile in grid.tiles:
                terms = method.terms(sweep.scores(tile), mask.within(tile), tile)
                method.add_(running, terms, tile)
                if joint and grid.keeps_tiles:
                    kept[tile.number] = terms
        if joint:
            ctx.method, ctx.grid, ctx.mask, ctx.kept, ctx.slopes = method, SavedGrid(grid), mask, kept, joint.slopes
            ctx.save_for_backward(running, *inputs)
        return method.logarithms(running)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        running, *inputs = ctx.saved_tensors
        method, mask, kept = ctx.method, ctx.mask, ctx.kept
        if torch.is_grad_enabled():
            return (None,) * 5 + tuple(ctx.grid.differentiable_gradients(mask, method.dense, inputs, (), upstream))
        weights = method.weights(upstream, running)

        def slopes(sweep: Sweep, tile: Tile) -> Tensor:
            terms = kept.pop(tile.number, None)
            if terms is None:
                terms = method.terms_again(sweep.scores(tile), mask.within(tile), tile, running)
            return method.slopes(weights, running, terms, tile)

        ctx.slopes[id(method)] = slopes
        return (None,) * (5 + len(inputs))


class _Direct(_Method):
    """By anchor, for scores of a safe size: one exponential serves a tile's rows and its columns."""

    def __init__(self, at_least: float | None = None) -> None:
        self._at_least = at_least

    def start(self, grid: Grid) -> Tensor:
        return grid.rows.new_full((grid.anchor_count,), _NO_SUM)

    def terms(self, scores: Tensor, mask: TileMask, tile: Tile) -> Tensor:
        return mask.fill_(exponentials(scores, at_least=self._at_least), 0)

    def add_(self, running: Tensor, terms: Tensor, tile: Tile) -> None:
        for anchors, across in tile.distinct_sides:
            running[anchors].add_(terms.sum(across))

    def slopes(self, weights: Tensor, running: Tensor, terms: Tensor, tile: Tile) -> Tensor:
        of_rows = weights[tile.rows, None]
        return terms.mul_(of_rows if len(tile.sides) == 1 else of_rows + weights[tile.sides[1][0]])


# For each side of a tile, its terms and their shifts. None stands for shifts that are the finished sums.
_SideTerms = list[tuple[Tensor, Any]]


class _Shifted(_Method):
    """By anchor, for scores of any size: each side's terms are e^(score − shift), with a shift for each anchor."""

    keeps_logarithms = True

    def start(self, grid: Grid) -> Tensor:
        return grid.rows.new_full((grid.anchor_count,), LOG_ZERO)

    def terms(self, scores: Tensor, mask: TileMask, tile: Tile) -> _SideTerms:
        scores = mask.filled(scores, LOG_ZERO)
        found: _SideTerms = []
        for _, across in tile.sides:
            shifts = scores.amax(across)
            if scores.is_cpu:
                values = exponentials_below(scores, shifts.unsqueeze(across))
            else:  # softmax is one kernel, so it moves half as many bytes. Its largest value tells what it divided by.
                values = scores.softmax(across)
                shifts = shifts - values.amax(across).log_()
            found.append((mask.fill_(values, 0), shifts))
        return found

    def terms_again(self, scores: Tensor, mask: TileMask, tile: Tile, running: Tensor) -> _SideTerms:
        shifts = [running[anchors].unsqueeze(across) for anchors, across in tile.sides]
        return [(mask.fill_(exponentials_below(scores, each), 0), None) for each in shifts]

    def add_(self, running: Tensor, terms: _SideTerms, tile: Tile) -> None:
        for (anchors, across), (values, shifts) in zip(tile.distinct_sides, terms, strict=False):
            part = running[anchors]
            torch.logaddexp(part, values.sum(across).log_().add_(shifts) if values.is_cpu else shifts, out=part)

    def slopes(self, weights: Tensor, running: Tensor, terms: _SideTerms, tile: Tile) -> Tensor:
        factors = []
        for (anchors, across), (_, shifts) in zip(tile.sides, terms, strict=True):
            factor = weights[anchors] if shifts is None else (shifts - running[anchors]).exp_().mul_(weights[anchors])
            factors.append(factor.unsqueeze(across))
        slopes = terms[0][0].mul_(factors[0])
        return slopes if len(terms) == 1 else slopes.addcmul_(terms[1][0], factors[1])


class _PooledDirect(_Method):
    """Over all anchors at once, for scores of a safe size. The terms are those of the lowest power."""

    keeps_scores = True

    def __init__(self, powers: Sequence[float]) -> None:
        self._powers, self._lowest = powers, powers[0]
        self._exponents = [power / self._lowest for power in powers]  # that raise the terms to each power

    def start(self, grid: Grid) -> Tensor:
        return grid.rows.new_full((len(self._powers),), _NO_SUM)

    def terms(self, scores: Tensor, mask: TileMask, tile: Tile) -> Any:
        return mask.fill_(exponentials(scores, self._lowest), 0)

    def add_(self, running: Tensor, terms: Any, tile: Tile) -> None:
        running.add_(self._sums(terms), alpha=len(tile.distinct_sides))

    def slopes(self, weights: Tensor, running: Tensor, terms: Any, tile: Tile) -> Tensor:
        shares = [weight * (power * len(tile.sides)) for weight, power in zip(weights, self._powers, strict=True)]
        factor = shares[0]
        for exponent, share in zip(self._exponents[1:], shares[1:], strict=True):
            factor = torch.addcmul(factor, terms if exponent == 2 else terms.pow(exponent - 1), share)
        return terms.mul_(factor)

    def dense(self, cells: DenseCells) -> Tensor:
        logs, repeats = cells.log_sums(self._powers)
        return torch.stack(list(logs)) + math.log(repeats)

    def _sums(self, terms: Tensor) -> Tensor:
        # A norm reads the tile once, where a power and a sum would also write it.
        return torch.stack(
            [terms.sum() if n == 1 else torch.linalg.vector_norm(terms, n, 1).pow(n).sum() for n in self._exponents]
        )


class _PooledShifted(_PooledDirect):
    """The same for scores of any size, with each tile's terms taken below its peak."""

    keeps_logarithms = True

    def start(self, grid: Grid) -> Tensor:
        # In float64 where there is one, since a logarithm that is rounded at every tile would drift.
        dtype = grid.rows.dtype if grid.rows.is_mps else torch.float64
        return grid.rows.new_full((len(self._powers),), LOG_ZERO, dtype=dtype)

    def terms(self, scores: Tensor, mask: TileMask, tile: Tile) -> tuple[Tensor, Tensor]:
        scores = mask.filled(scores, LOG_ZERO)
        peak = scores.amax()
        shifts = torch.stack([peak * power for power in self._powers])
        return mask.fill_(exponentials_below(scores, peak, self._lowest), 0), shifts

    def add_(self, running: Tensor, terms: tuple[Tensor, Tensor], tile: Tile) -> None:
        values, shifts = terms
        logs = (self._sums(values).to(running.dtype) * len(tile.distinct_sides)).log() + shifts
        torch.logaddexp(running, logs, out=running)

    def slopes(self, weights: Tensor, running: Tensor, terms: tuple[Tensor, Tensor], tile: Tile) -> Tensor:
        values, shifts = terms
        return super().slopes((weights * (shifts - running).clamp_max(0).exp()).to(values.dtype), running, values, tile)
