"""What an objective sees: the matching pairs, the other pairs, and means over either."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from mirepr.pairs import sums
from mirepr.pairs.distributed import logsumexp_over_ranks, sum_over_ranks
from mirepr.pairs.grid import Grid
from mirepr.pairs.kernels import gram
from mirepr.pairs.logsumexp import logsumexp_by_anchor
from mirepr.pairs.masks import Mask
from mirepr.pairs.sums import Pointwise

# Counts are plain numbers unless ids or labels decide them, in which case they stay on the device.
Number = float | Tensor


def log(x: Number) -> Number:
    return x.log() if isinstance(x, Tensor) else math.log(x)


def _identity(scores: Tensor) -> Tensor:
    return scores


@dataclass(frozen=True)
class AlignedPairs:
    """Row i of one view with row i of another. There are few of these, so their scores are held."""

    scores: Tensor  # the last dimension runs over anchors, and repeats if there are more anchors
    count: float

    def shifted(self, offset: Tensor) -> Self:
        return replace(self, scores=self.scores + offset)

    def mean(self, function: Pointwise = _identity, *arguments: Tensor) -> Tensor:
        length = self.scores.shape[-1]
        return function(self.scores, *(x.view(-1, length) if x.ndim else x for x in arguments)).mean()


@dataclass(frozen=True)
class TiledPairs:
    """The cells of a grid that a mask keeps."""

    grid: Grid
    mask: Mask
    count_by_anchor: Number
    anchors_weigh_alike: bool = False  # in a mean; otherwise pairs do
    offset: Tensor | None = None

    @classmethod
    def of(cls, grid: Grid, mask: Mask, *, candidates: int = 0, anchors_weigh_alike: bool = False) -> Self:
        """`candidates` is each anchor's count where the mask has no keys."""
        if not mask.has_keys:
            return cls(grid, mask, candidates)
        counts = sums.count_by_anchor(grid, mask)
        return cls(grid, mask, sum_over_ranks(counts) if grid.own_rows else counts, anchors_weigh_alike)

    @property
    def count(self) -> Number:
        """The number of pairs, and 1 for none, so that it can divide."""
        if isinstance(self.count_by_anchor, Tensor):
            return self.count_by_anchor.sum().clamp_min(1)
        return max(1, self.count_by_anchor * self.grid.anchor_count)

    def shifted(self, offset: Tensor) -> Self:
        return replace(self, offset=offset if self.offset is None else self.offset + offset)

    def mean(self, function: Pointwise = _identity, *arguments: Tensor) -> Tensor:
        """The mean of ``function(score, *arguments)``. An argument is a scalar, or has a value per anchor."""
        counts = self.count_by_anchor
        if self.anchors_weigh_alike and isinstance(counts, Tensor):
            weights = 1 / (counts * (counts > 0).sum()).clamp_min(1)
            return self._total(lambda f, weight, *rest: weight * function(f, *rest), weights, *arguments)
        return self._total(function, *arguments) / self.count

    def logsumexp_by_anchor(self) -> Tensor:
        return self._logsumexp((1,))[0]

    def log_mean_exp(self, *powers: int) -> tuple[Tensor, ...]:
        """log E e^(power · score) for each power, in one sweep."""
        logs = self._logsumexp(powers).logsumexp(1) - log(self.count)
        if isinstance(self.count_by_anchor, Tensor):
            logs = logs.where(self.count_by_anchor.any(), 0)
        return logs.unbind()

    def mean_score(self) -> Tensor:
        """E score, from the sums of the rows and of the columns where that is the cheaper way."""
        if not self._has_closed_form:
            return self.mean()
        rows, columns = self._sides_with_offset()
        total = (rows.sum(0) * columns.sum(0)).sum() - sum(x.sum() for x in self._skipped(rows, columns))
        return total / (len(rows) * self.count_by_anchor)

    def mean_square(self) -> Tensor:
        """E score², from two D × D Gram matrices where that is the cheaper way."""
        if not self._has_closed_form:
            return self.mean(torch.square)
        rows, columns = self._sides_with_offset()
        row_gram = gram(rows)
        total = (row_gram * (row_gram if columns is rows else gram(columns))).sum()
        total = total - sum(x.square().sum() for x in self._skipped(rows, columns))
        return total / (len(rows) * self.count_by_anchor)

    @property
    def _has_closed_form(self) -> bool:
        grid = self.grid
        is_tall = min(len(grid.rows), len(grid.columns)) > grid.rows.shape[1]
        return is_tall and not (grid.scorer or grid.link or self.mask.has_keys)

    def _sides_with_offset(self) -> tuple[Tensor, Tensor]:
        rows, columns = self.grid.rows, self.grid.columns
        if self.offset is None:
            return rows, columns
        return (
            torch.cat([rows, self.offset.expand(len(rows), 1)], dim=1),
            torch.cat([columns, columns.new_ones(len(columns), 1)], dim=1),
        )

    def _skipped(self, rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
        """The scores on each diagonal that the mask leaves out."""
        for offset in self.mask.skipped_diagonals:
            row, column = max(0, -offset), max(0, offset)
            length = min(len(rows) - row, len(columns) - column)
            yield self.grid.score_aligned(rows[row : row + length], columns[column : column + length])

    def _total(self, function: Pointwise, *arguments: Tensor) -> Tensor:
        total = sums.total(self.grid, self.mask, function, self.offset, *arguments)
        return sum_over_ranks(total) if self.grid.own_rows else total

    def _logsumexp(self, powers: tuple[int, ...]) -> Tensor:
        logs = logsumexp_by_anchor(self.grid, self.mask, powers)
        if self.grid.own_rows:
            logs = logsumexp_over_ranks(logs)
        if self.offset is None:
            return logs
        return logs + torch.stack([power * self.offset for power in powers])[:, None]


@dataclass(frozen=True)
class Pairs:
    """A batch's pairs. E_P is a mean over `joint`, and E_Q a mean over `marginal`."""

    joint: AlignedPairs | TiledPairs
    marginal: TiledPairs
    log_baseline: Tensor | None = None  # a learned value for each anchor, which some bounds divide by

    @property
    def negatives_per_positive(self) -> Number:
        return self.marginal.count / self.joint.count

    @property
    def positive_by_anchor(self) -> Tensor:
        """Each anchor's score with its one positive."""
        if not isinstance(self.joint, AlignedPairs) or self.joint.scores.ndim > 1:
            raise ValueError("this objective takes two views, with one positive for each anchor")
        return self.joint.scores.repeat(self.marginal.grid.anchor_count // len(self.joint.scores))

    @property
    def has_offset(self) -> bool:
        """Whether the scores already include a bias, supplied or learned."""
        return self.marginal.offset is not None

    @property
    def score_bound(self) -> float:
        bound = self.marginal.grid.bound
        return math.inf if bound is None or self.has_offset else bound

    def shifted(self, offset: Tensor) -> Self:
        """The same pairs with `offset` added to every score."""
        return replace(self, joint=self.joint.shifted(offset), marginal=self.marginal.shifted(offset))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Pairs":
        """The same pairs, each with `function` of its score less its baseline. For read-outs, not for training."""
        grid, offset = self.marginal.grid, self.marginal.offset
        baseline = grid.rows.new_zeros(grid.anchor_count) if self.log_baseline is None else self.log_baseline
        by_row = (-baseline if offset is None else offset - baseline)[:, None]
        grid = replace(grid, link=lambda scores, tile: function(scores + by_row[tile.rows]), bound=None)
        joint = AlignedPairs(function(self.positive_by_anchor - baseline), grid.anchor_count)
        return Pairs(joint, replace(self.marginal, grid=grid, offset=None))
