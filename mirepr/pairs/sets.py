"""What an objective sees: the matching pairs, the other pairs, and means over either."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from mirepr.pairs.dense import DenseCells, Pointwise
from mirepr.pairs.grid import Grid
from mirepr.pairs.masks import Mask
from mirepr.pairs.tiled import TiledCells

# Counts are plain numbers unless ids or labels decide them, in which case they stay on the device.
Number = float | Tensor


def log(x: Number) -> Number:
    return x.log() if isinstance(x, Tensor) else math.log(x)


def _identity(scores: Tensor) -> Tensor:
    return scores


class Cells(Protocol):
    """Some of a grid's cells. A whole number beside a sum is how many anchors each of its cells serves."""

    grid: Grid

    def count_by_anchor(self) -> Tensor: ...

    def total(self, function: Pointwise, offset: Tensor | None, *arguments: Tensor) -> tuple[Tensor, int]: ...

    def logsumexp_by_anchor(self) -> Tensor: ...

    def log_sums(self, powers: Sequence[float]) -> tuple[Sequence[Tensor], int]: ...


def cells_of(grid: Grid, mask: Mask) -> DenseCells | TiledCells:
    return DenseCells(grid, mask) if grid.is_dense else TiledCells(grid, mask)


@dataclass
class AlignedPairs:
    """Row i of one view with row i of another. There are few of these, so their scores are held."""

    scores: Tensor  # the last dimension runs over anchors, and repeats if there are more anchors
    anchor_count: int

    @property
    def count(self) -> int:
        return self.anchor_count * (self.scores.shape[0] if self.scores.ndim == 2 else 1)

    def shifted(self, offset: Tensor) -> "AlignedPairs":
        return AlignedPairs(self.scores + offset, self.anchor_count)

    def mean(self, function: Pointwise = _identity, *arguments: Tensor) -> Tensor:
        length = self.scores.shape[-1]
        return function(self.scores, *(x.view(-1, length) if x.ndim else x for x in arguments)).mean()

    def logsumexp_by_anchor(self) -> Tensor:
        if self.scores.ndim == 2:
            return self.scores.logsumexp(0)
        return self.scores.repeat(self.anchor_count // self.scores.shape[0])


@dataclass
class PairSet:
    """Cells of one grid, or of several that have the same anchors."""

    parts: Sequence[Cells]
    count_by_anchor: Number
    anchors_weigh_alike: bool = False  # in a mean; otherwise pairs do
    offset: Tensor | None = None

    @staticmethod
    def counted(parts: Sequence[Cells], *, anchors_weigh_alike: bool = False) -> "PairSet":
        counts = [part.count_by_anchor() for part in parts]
        return PairSet(parts, sum(counts[1:], counts[0]), anchors_weigh_alike)

    @property
    def grid(self) -> Grid:
        return self.parts[0].grid

    @property
    def count(self) -> Number:
        """The number of pairs, and 1 for none, so that it can divide."""
        if isinstance(self.count_by_anchor, Tensor):
            return self.count_by_anchor.sum().clamp_min(1)
        count = max(1, self.count_by_anchor * self.grid.anchor_count)
        # The logarithm of a plain number would tie a compiled graph to one batch size.
        return self.grid.rows.new_full((), count) if torch.compiler.is_compiling() else count

    def shifted(self, offset: Tensor) -> "PairSet":
        offset = offset if self.offset is None else self.offset + offset
        return PairSet(self.parts, self.count_by_anchor, self.anchors_weigh_alike, offset)

    def mean(self, function: Pointwise = _identity, *arguments: Tensor, times: Number = 1) -> Tensor:
        """The mean of ``function(score, *arguments)``, `times` a factor that costs nothing here.

        An argument is a scalar, or has a value per anchor.
        """
        counts = self.count_by_anchor
        if self.anchors_weigh_alike and isinstance(counts, Tensor):
            weights = 1 / (counts * (counts > 0).sum()).clamp_min(1)
            return self._total(lambda f, weight, *rest: weight * function(f, *rest), (weights, *arguments), times)
        return self._total(function, arguments, times / self.count)

    def logsumexp_by_anchor(self) -> Tensor:
        logs = _log_of_sum([part.logsumexp_by_anchor() for part in self.parts])
        return logs if self.offset is None else logs + self.offset

    def log_mean_exp(self, *powers: float) -> tuple[Tensor, ...]:
        """log E e^(power · score) for each positive power, in one sweep."""
        if not all(power > 0 for power in powers):
            raise ValueError(f"log_mean_exp takes positive powers, got {powers}")
        rising = sorted(powers)
        by_part, count = [part.log_sums(rising) for part in self.parts], self.count
        found = []
        for power in powers:
            value = _log_of_sum([logs[rising.index(power)] - log(count / repeats) for logs, repeats in by_part])
            if self.offset is not None:
                value = value + power * self.offset
            if isinstance(self.count_by_anchor, Tensor):
                value = value.where(self.count_by_anchor.any(), 0)
            found.append(value)
        return tuple(found)

    def mean_score(self) -> Tensor:
        """E score, in closed form where that is the cheaper way."""
        return self._mean_of_power(1, _identity)

    def mean_square(self) -> Tensor:
        """E score², in closed form where that is the cheaper way."""
        return self._mean_of_power(2, torch.square)

    def _mean_of_power(self, power: int, function: Pointwise) -> Tensor:
        cells = self.parts[0]
        if len(self.parts) > 1 or not (isinstance(cells, TiledCells) and cells.has_closed_form):
            return self.mean(function)
        total, repeats = cells.total_of_power(power, self.offset)
        return total * (repeats / self.count)

    def _total(self, function: Pointwise, arguments: Sequence[Tensor], factor: Number) -> Tensor:
        totals = [part.total(function, self.offset, *arguments) for part in self.parts]
        first, *rest = [total * (factor * repeats) for total, repeats in totals]
        return sum(rest, first)


def _log_of_sum(logs: list[Tensor]) -> Tensor:
    return logs[0] if len(logs) == 1 else torch.stack(logs).logsumexp(0)


@dataclass(frozen=True)
class Pairs:
    """A batch's pairs. E_P is a mean over `joint`, and E_Q a mean over `marginal`."""

    joint: AlignedPairs | PairSet
    marginal: PairSet
    log_baseline: Tensor | None = None  # a learned value for each anchor, which some bounds divide by

    @property
    def negatives_per_positive(self) -> Number:
        return self.marginal.count / self.joint.count

    @property
    def positive_by_anchor(self) -> Tensor:
        """Each anchor's score with its one positive."""
        if not isinstance(self.joint, AlignedPairs) or self.joint.scores.ndim > 1:
            raise ValueError("this objective takes two views, with one positive for each anchor")
        return self.joint.logsumexp_by_anchor()

    @property
    def has_offset(self) -> bool:
        """Whether the scores already include a bias, supplied or learned."""
        return self.marginal.offset is not None or self.marginal.grid.bias is not None

    @property
    def score_bound(self) -> float:
        bound = self.marginal.grid.bound
        return math.inf if bound is None or self.has_offset else bound

    def shifted(self, offset: Tensor) -> "Pairs":
        """The same pairs with `offset` added to every score."""
        return Pairs(self.joint.shifted(offset), self.marginal.shifted(offset), self.log_baseline)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Pairs":
        """The same pairs, each with `function` of its score less its baseline. For read-outs, not for training."""
        (cells,), grid = self.marginal.parts, self.marginal.grid
        assert isinstance(cells, DenseCells | TiledCells)
        baseline = grid.rows.new_zeros(grid.anchor_count) if self.log_baseline is None else self.log_baseline
        by_row = sum((x for x in (grid.bias, self.marginal.offset) if x is not None), -baseline)[:, None]
        grid = replace(grid, link=lambda scores, rows: function(scores + by_row[rows]), bias=None, bound=None)
        joint = AlignedPairs(function(self.positive_by_anchor - baseline), grid.anchor_count)
        return Pairs(joint, PairSet([cells_of(grid, cells.mask)], self.marginal.count_by_anchor))
