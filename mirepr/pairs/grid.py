"""The rows × columns matrix of scores, which exists only a tile at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mirepr.pairs.critics import PairScorer
from mirepr.pairs.kernels import inner_products

# A CPU's tiles must stay in cache. A GPU's must be large enough to hide the cost of a launch.
CPU_TILE_SIZE = 512
GPU_TILE_SIZE = 4096
# A batch with at most this many tiles' worth of scores keeps them instead of computing them again.
KEPT_TILES = 4


class Anchors(Enum):
    """Which of a grid's rows and columns are anchors, in the order of per-anchor vectors."""

    ROWS = auto()
    ROWS_THEN_COLUMNS = auto()
    SYMMETRIC = auto()  # the columns are the rows, so the upper tiles say everything


class Tile(NamedTuple):
    rows: slice
    columns: slice
    # The anchors that the tile serves, each with the dimension that runs over their candidates.
    sides: tuple[tuple[slice, int], ...]
    # A tile on a symmetric grid's diagonal holds each of its pairs twice.
    on_diagonal: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def weight(self) -> float:
        return 0.5 if self.on_diagonal else 1.0


@dataclass
class Grid:
    rows: Tensor
    columns: Tensor
    anchors: Anchors
    scorer: PairScorer | None = None  # None is the inner product
    bound: float | None = None  # on the size of a score, where the critic knows one
    own_rows: Sequence[range] | None = None  # this rank's share; None in a single process
    tile_size: int | None = None
    link: Callable[[Tensor, Tile], Tensor] | None = None  # maps scores for a read-out, with no gradient
    kept: dict[int, Tensor] = field(default_factory=dict)  # a small batch's scores, by tile

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Everything that the scores depend on."""
        return (self.rows, self.columns, *(self.scorer.parameters() if self.scorer else ()))

    @property
    def anchor_count(self) -> int:
        columns = self.columns.shape[0] if self.anchors is Anchors.ROWS_THEN_COLUMNS else 0
        return self.rows.shape[0] + columns

    def score_limit(self) -> float:
        """A bound on the size of any score, found without waiting on a device."""
        if self.bound is not None:
            return self.bound
        if self.scorer is None and self.link is None and self.rows.is_cpu:
            longest = [float(side.detach().norm(dim=1).max()) for side in (self.rows, self.columns)]
            return math.prod(longest)
        return math.inf

    def score_aligned(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Row i against column i, under autograd."""
        return self.scorer(rows, columns) if self.scorer else (rows * columns).sum(-1)

    @cached_property
    def tiles(self) -> list[Tile]:
        height, width = self.rows.shape[0], self.columns.shape[0]
        symmetric = self.anchors is Anchors.SYMMETRIC and self.own_rows is None
        spans = self.own_rows or [range(height)]
        edge = self._edge
        # Few rows against a long bank still make tiles of the full area.
        breadth = edge if symmetric else edge * max(1, edge // max(1, len(spans[0])))
        tiles = []
        for rows in (part for span in spans for part in _split(span, edge)):
            for columns in _split(range(rows.start if symmetric else 0, width), breadth):
                sides = [(rows, 1)]
                if symmetric:
                    sides.append((columns, 0))
                elif self.anchors is Anchors.ROWS_THEN_COLUMNS:
                    sides.append((slice(height + columns.start, height + columns.stop), 0))
                tiles.append(Tile(rows, columns, tuple(sides), symmetric and rows == columns))
        return tiles

    @property
    def _edge(self) -> int:
        if self.tile_size is not None:
            return self.tile_size
        edge = CPU_TILE_SIZE if self.rows.is_cpu else GPU_TILE_SIZE
        return max(1, edge // math.isqrt(self.scorer.floats_per_pair)) if self.scorer else edge

    def sweep(self, gradients: Sequence[Tensor | None] = ()) -> Iterator[tuple[Tile, Tensor, Callable[[Tensor], None]]]:
        """Yield each tile, its scores (read-only) and a function that takes their gradient.

        That function adds to `gradients`, which has a buffer or None for each of `inputs`.
        """
        keep = self.rows.shape[0] * self.columns.shape[0] <= KEPT_TILES * self._edge**2
        all_rows, all_columns = self.rows.detach(), self.columns.detach()
        for index, tile in enumerate(self.tiles):
            rows, columns = all_rows[tile.rows], all_columns[tile.columns]
            buffers = list(gradients)
            for side, span in enumerate((tile.rows, tile.columns) if buffers else ()):
                buffer = buffers[side]
                buffers[side] = None if buffer is None else buffer[span]
            if self.scorer:
                scores, pull_back = _scored_by_module(self.scorer, rows, columns, buffers)
            else:
                scores = self.kept[index] if index in self.kept else inner_products(rows, columns)
                pull_back = _inner_product_pullback(tile, rows, columns, buffers)
                if keep:
                    self.kept[index] = scores
            yield tile, self.link(scores, tile) if self.link else scores, pull_back


def gradient_buffers(inputs: Sequence[Any], needed: Sequence[bool]) -> list[Tensor | None]:
    return [torch.zeros_like(x) if need else None for x, need in zip(inputs, needed, strict=True)]


def _split(span: range, size: int) -> list[slice]:
    return [slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size)]


def _inner_product_pullback(
    tile: Tile, rows: Tensor, columns: Tensor, buffers: list[Tensor | None]
) -> Callable[[Tensor], None]:
    def pull_back(d_scores: Tensor) -> None:
        d_rows, d_columns = buffers
        if d_rows is not None:
            # On the diagonal d_scores is symmetric, and the rows are the columns.
            d_rows.add_(inner_products(d_scores, columns.T), alpha=2 if tile.on_diagonal else 1)
        if d_columns is not None and not tile.on_diagonal:
            d_columns.add_(inner_products(rows.T, d_scores.T).T)

    return pull_back


def _scored_by_module(
    scorer: PairScorer, rows: Tensor, columns: Tensor, buffers: list[Tensor | None]
) -> tuple[Tensor, Callable[[Tensor], None]]:
    inputs = (rows, columns, *scorer.parameters())
    wanted = [(x, buffer) for x, buffer in zip(inputs, buffers, strict=False) if buffer is not None]
    with torch.set_grad_enabled(bool(wanted)):
        for tensor, _ in wanted:
            tensor.requires_grad_()
        scores = scorer(rows[:, None], columns[None])

    def pull_back(d_scores: Tensor) -> None:
        if wanted:
            found = torch.autograd.grad(scores, [tensor for tensor, _ in wanted], d_scores)
            for (_, buffer), gradient in zip(wanted, found, strict=True):
                buffer.add_(gradient)

    return scores.detach(), pull_back
