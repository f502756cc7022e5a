"""The rows × columns matrix of scores, and how it divides into tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mirepr.pairs.precision import lowered_scores, without_autocast


class Tiling(NamedTuple):
    edge: int  # of a tile, at most
    wide_edge: int  # the same for wide rows, whose gradients cost more to add up tile by tile
    kept_tiles: int  # a grid with at most this many tiles' worth of cells keeps them for backward
    dense_edge: int  # a grid of at most this squared is an ordinary graph, whose few calls cost least
    launch_bound_edge: int = 0  # up to this squared, casts to half precision cost more launches than they save


# A CPU's tiles must stay in cache. A GPU's must be large enough to hide the cost of a launch.
CPU_TILING = Tiling(edge=768, wide_edge=1024, kept_tiles=6, dense_edge=128)
GPU_TILING = Tiling(edge=4096, wide_edge=4096, kept_tiles=4, dense_edge=2048, launch_bound_edge=1024)
_WIDE = 256
_CPU_DENSE_MULTIPLIES = 2**23  # past this, the tiles' quicker products outweigh their calls

# Exponents within ±40 leave float32 room for sums and reciprocals, with no running maximum.
_SAFE_EXPONENT = 40.0


def tiling_for(like: Tensor) -> Tiling:
    return CPU_TILING if like.is_cpu else GPU_TILING


def tile_edge(like: Tensor, scorer: Any, tile_size: int | None) -> int:
    if tile_size is not None:
        return tile_size
    tiling = tiling_for(like)
    if scorer is not None:
        return max(1, tiling.edge // int(scorer.floats_per_pair**0.5))
    if like.dtype == torch.float64:
        return max(1, tiling.edge * 2 // 3)
    return tiling.wide_edge if like.shape[-1] >= _WIDE else tiling.edge


class Anchors(Enum):
    """Which of a grid's rows and columns are anchors, in the order of per-anchor vectors."""

    ROWS = auto()
    ROWS_THEN_COLUMNS = auto()
    SYMMETRIC = auto()  # the columns are the rows, so the upper tiles say everything


class Tile(NamedTuple):
    number: int
    rows: slice
    columns: slice
    # The anchors that the tile serves, each with the dimension that runs over their candidates.
    sides: tuple[tuple[slice, int], ...]
    # A tile on a symmetric grid's diagonal is its own mirror image, so its second side repeats its first.
    on_diagonal: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def distinct_sides(self) -> tuple[tuple[slice, int], ...]:
        return self.sides[:1] if self.on_diagonal else self.sides


@dataclass
class Grid:
    rows: Tensor
    columns: Tensor
    anchors: Anchors
    scorer: Any = None  # a PairScorer, or None for the inner product
    bias: Tensor | None = None  # a scalar, added to every score
    bound: float | None = None  # on the size of a score before the bias, where the critic knows one
    own_rows: Sequence[range] | None = None  # this rank's share; None in a single process
    tile_size: int | None = None
    half_level: Tensor | None = None  # given if products take half-precision inputs: see `lowered_scores`
    may_be_dense: bool = True
    link: Callable[[Tensor, slice], Tensor] | None = None  # maps some rows' scores for a read-out, with no gradient

    # What the grid's sums share. `dataclasses.replace` leaves these behind.
    held_matrix: Tensor | None = field(default=None, init=False)
    kept_scores: dict[int, Tensor] = field(default_factory=dict, init=False)
    joint_backward: Any = field(default=None, init=False)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """Everything that the scores depend on, before the bias."""
        return (self.rows, self.columns, *(self.scorer.parameters() if self.scorer else ()))

    @property
    def product_dtype(self) -> torch.dtype:
        return (self.rows if self.half_level is None else self.half_level).dtype

    @property
    def anchor_count(self) -> int:
        columns = self.columns.shape[0] if self.anchors is Anchors.ROWS_THEN_COLUMNS else 0
        return self.rows.shape[0] + columns

    @property
    def is_dense(self) -> bool:
        """Whether to hold the whole matrix."""
        cells, edge = self.rows.shape[0] * self.columns.shape[0], tile_edge(self.rows, self.scorer, self.tile_size)
        if torch.compiler.is_compiling():  # A loss shows it about one tile. Other callers may show it any grid.
            return cells <= (3 * edge) ** 2
        if not self.may_be_dense or self.own_rows is not None:
            return False
        limit = tiling_for(self.rows).dense_edge ** 2
        if self.rows.is_cpu and self.half_level is not None and self.anchors is not Anchors.SYMMETRIC:
            limit *= 4  # here tiles have neither oneDNN nor symmetry to gain by
        elif self.rows.is_cpu:
            limit = min(limit, _CPU_DENSE_MULTIPLIES // max(1, self.rows.shape[1]))
        return cells <= min(limit, edge**2)

    def matrix(self) -> Tensor:
        """Every score, with the bias, under autograd."""
        if self.held_matrix is None:
            with without_autocast(self.rows):
                scores = self._all_scores()
            self.held_matrix = scores if self.link is None else self.link(scores, slice(len(scores)))
        return self.held_matrix

    def _all_scores(self) -> Tensor:
        rows, columns = self.rows, self.columns
        if self.scorer is not None:
            return self._with_bias(self.scorer(rows[:, None], columns[None]))
        if self.half_level is not None:
            return lowered_scores(rows, columns, self.half_level) + self._with_bias(self.half_level.float())
        return rows @ columns.T if self.bias is None else torch.addmm(self.bias, rows, columns.T)

    def diagonal(self, offset: int = 0) -> Tensor:
        """Row i's score with column i + offset, with the bias, under autograd, and never in half precision."""
        if self.held_matrix is not None and self.half_level is None:
            return (self.held_matrix if offset == 0 else self.held_matrix[:, offset:]).diagonal()
        length = min(self.rows.shape[0], self.columns.shape[0] - offset)
        if self.rows is self.columns and length == offset:
            return self.score_aligned(*self.rows.chunk(2))  # one copy in backward, where two slices make three
        return self.score_aligned(_part(self.rows, 0, length), _part(self.columns, offset, length))

    def score_aligned(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Row i against column i, with the bias, under autograd."""
        with without_autocast(rows):
            return self._with_bias((rows * columns).sum(-1) if self.scorer is None else self.scorer(rows, columns))

    def _with_bias(self, scores: Tensor) -> Tensor:
        return scores if self.bias is None else scores + self.bias

    def has_safe_exponents(self, power: float = 1) -> bool:
        """Whether e^(power · a tile's score) needs no shift, as far as can be known without waiting on a device."""
        if self.half_level is not None:  # which is taken off the scores, and is within the same bound
            return self.bound is not None and 2 * power * self.bound <= _SAFE_EXPONENT
        if self.bound is not None:
            return power * self.bound <= _SAFE_EXPONENT
        is_worth_asking = self.rows.is_cpu and self.columns.shape[0] > self.rows.shape[1]
        if self.scorer or self.link or not is_worth_asking:
            return False
        longest = [float(side.detach().norm(dim=1).max()) for side in (self.rows, self.columns)]
        return power * math.prod(longest) <= _SAFE_EXPONENT

    @cached_property
    def keeps_tiles(self) -> bool:
        cells = sum(math.prod(tile.shape) for tile in self.tiles)
        edge = tile_edge(self.rows, self.scorer, self.tile_size)
        return cells <= tiling_for(self.rows).kept_tiles * edge**2

    @cached_property
    def tiles(self) -> list[Tile]:
        height, width = self.rows.shape[0], self.columns.shape[0]
        symmetric = self.anchors is Anchors.SYMMETRIC and self.own_rows is None
        spans = self.own_rows or [range(height)]
        edge = tile_edge(self.rows, self.scorer, self.tile_size)
        # Few rows against a long bank still make tiles of the full area.
        breadth = edge if symmetric else edge * max(1, edge // max(1, len(spans[0])))
        all_columns = _split(range(width), breadth)
        tiles: list[Tile] = []
        for place, rows in enumerate(part for span in spans for part in _split(span, edge)):
            for columns in all_columns[place if symmetric else 0 :]:
                sides = [(rows, 1)]
                if symmetric:
                    sides.append((columns, 0))
                elif self.anchors is Anchors.ROWS_THEN_COLUMNS:
                    sides.append((slice(height + columns.start, height + columns.stop), 0))
                tiles.append(Tile(len(tiles), rows, columns, tuple(sides), symmetric and rows == columns))
        return tiles


def _split(span: range, size: int) -> list[slice]:
    """Parts of at most `size`, and as even as they can be."""
    count = -(-len(span) // size)
    bounds = [span.start + len(span) * part // count for part in range(count + 1)] if count else []
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def _part(rows: Tensor, start: int, length: int) -> Tensor:
    return rows if length == rows.shape[0] else rows[start : start + length]
