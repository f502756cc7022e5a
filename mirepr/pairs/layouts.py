"""The ways to pair a batch: who the anchors are, and which candidates are positive or negative."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mirepr.pairs.critics import Critic
from mirepr.pairs.dense import DenseCells
from mirepr.pairs.grid import Anchors, Grid, tiling_for
from mirepr.pairs.listed import ListedCells
from mirepr.pairs.masks import Guide, Key, Mask
from mirepr.pairs.precision import score_level, without_autocast
from mirepr.pairs.rows import Rows, concatenate
from mirepr.pairs.sets import AlignedPairs, Pairs, PairSet, cells_of
from mirepr.pairs.tiled import TiledCells


@dataclass
class Pairing:
    """Makes `Pairs` under one critic. Products take their inputs in `half` if it is given, whatever autocast says."""

    critic: Critic
    tile_size: int | None = None
    anchors_weigh_alike: bool = True  # however many positives each has
    half: torch.dtype | None = None
    may_be_dense: bool = True

    def within(self, views: Sequence[Rows], *, same_view: bool) -> Pairs:
        """Every row is an anchor, against the other views and, if `same_view`, against its own."""
        if not self.critic.symmetric:
            raise ValueError(
                f'{type(self.critic).__name__} treats x and y differently, so it needs two views and negatives="cross"'
            )
        size, count = views[0].size, len(views)
        rows = concatenate(views)
        features = self.embed(rows, 0)
        grid = self.grid(views[0], features, features, Anchors.SYMMETRIC)
        apart: list[Key] = []
        if not same_view:
            view_numbers = torch.arange(count * size, device=features.device) // size
            apart = [(view_numbers, view_numbers)]
        same_sample = [shift * size for shift in range(1 - count, count)]
        marginal = _negatives(grid, Mask(same_sample, apart + _keys(rows, rows)), count * (size - 1))

        if rows.labels is not None:
            return Pairs(self._labelled(grid, Mask([0], apart, [(rows.labels, rows.labels)])), marginal)
        if count == 2:
            return Pairs(AlignedPairs(grid.diagonal(size), grid.anchor_count), marginal)
        scores = [grid.score_aligned(features, features.roll(shift * size, 0)) for shift in range(1, count)]
        return Pairs(AlignedPairs(torch.stack(scores), grid.anchor_count), marginal)

    def between(self, x: Rows, y: Rows) -> Pairs:
        """Two towers: each row of x is an anchor against y, and each row of y against x."""
        grid = self.grid(x, self.embed(x, 0), self.embed(y, 1), Anchors.ROWS_THEN_COLUMNS)
        marginal = _negatives(grid, Mask([0], _keys(x, y)), y.size - 1)
        return Pairs(self._matches(grid, x, y), marginal)

    def one_way(self, x: Rows, y: Rows, extra: Sequence[Rows] = (), *, y_are_negatives: bool = True) -> Pairs:
        """Only x's rows are anchors. Their positives are in y, and `extra` rows are negatives for all."""
        negatives = concatenate([y, *extra] if y_are_negatives else extra)
        anchors, candidates = self.embed(x, 0), self.embed(negatives, 1)
        grid = self.grid(x, anchors, candidates)
        own_targets = [0] if y_are_negatives and x.labels is None else []
        marginal = _negatives(grid, Mask(own_targets, _keys(x, negatives)), negatives.size - len(own_targets))
        if not y_are_negatives:
            grid = self.grid(x, anchors, self.embed(y, 1))
        elif extra and x.labels is not None:
            grid = self.grid(x, anchors, candidates[: y.size])
        return Pairs(self._matches(grid, x, y), marginal)

    def against_memory(self, x: Rows, memory: Rows) -> Pairs:
        """Labels alone pair x's rows with those of a memory, whose first rows are x's own."""
        grid = self.grid(x, self.embed(x, 0), self.embed(memory, 1))
        marginal = _negatives(grid, Mask([0], _keys(x, memory)), memory.size - 1)
        return Pairs(self._labelled(grid, Mask([0], agree=[(x.keys("labels"), memory.keys("labels"))])), marginal)

    def ranking(
        self,
        columns: Sequence[Rows],
        guides: Tensor | None,
        limits: Tensor | None,
        *,
        contrast_anchors: bool,
        contrast_positives: bool,
    ) -> Pairs:
        """`one_way` for columns of anchors, positives and hard negatives, less the negatives that are likely false.

        A column's ids name its texts. A candidate is left out if its text is the anchor's or the positive's, if it is
        the positive of an equal anchor, or if in `guides`, of shape (rows, columns, width), it is more similar to the
        anchor than that anchor's limit. The options add the other anchors as negatives, and the other positives as
        scored against the anchor's own.
        """
        x, y = columns[:2]

        def cells(side: int, places: list[int]) -> DenseCells | TiledCells:
            candidates = concatenate([columns[place] for place in places])
            grid = self.grid(x, self.embed(columns[side], 0), self.embed(candidates, 1))
            mask = Mask([index * x.size for index, place in enumerate(places) if place < 2])
            if x.ids is not None:
                owners = torch.cat([(x if place < 2 else Rows(x.features)).keys("ids") for place in places])
                mask.differ = [
                    (x.ids, candidates.keys("ids")),
                    (y.keys("ids"), candidates.keys("ids")),
                    (x.ids, owners),
                ]
            if guides is not None and limits is not None:
                mask.guide = Guide(guides[:, side], torch.cat([guides[:, place] for place in places]), limits)
            return cells_of(grid, mask)

        places = list(range(1, len(columns)))
        parts = [cells(0, [*places, 0] if contrast_anchors else places)]
        if contrast_positives:
            parts.append(cells(1, [1]))
        return Pairs(AlignedPairs(parts[0].grid.diagonal(), x.size), PairSet.counted(parts))

    def listed(self, x: Rows, y: Rows, positives: Key, negatives: Key) -> Pairs:
        """The pairs that two lists give, each as row numbers in x and in y."""
        grid = self.grid(x, self.embed(x, 0), self.embed(y, 1))
        joint = PairSet.counted([ListedCells(grid, *positives)], anchors_weigh_alike=self.anchors_weigh_alike)
        return Pairs(joint, PairSet.counted([ListedCells(grid, *negatives)]))

    def embed(self, rows: Rows, side: int) -> Tensor:
        with without_autocast(rows.features):
            return self.critic.embed(rows.features, side)

    def grid(self, batch: Rows, rows: Tensor, columns: Tensor, anchors: Anchors = Anchors.ROWS) -> Grid:
        """The scores of embedded rows, which are one or more views of `batch`, against embedded columns."""
        if rows.shape[1] != columns.shape[1]:
            raise ValueError(f"cannot pair embeddings of shapes {tuple(rows.shape)} and {tuple(columns.shape)}")
        own_rows = None
        if (shard := batch.shard) is not None:
            starts = range(0, rows.shape[0], batch.size)
            own_rows = [range(start + shard.own.start, start + shard.own.stop) for start in starts]
        critic = self.critic
        bias = critic.bias
        if bias is not None:
            bias = bias.reshape(()).to(rows) if isinstance(bias, Tensor) else rows.new_full((), bias)
        bound = None if torch.compiler.is_compiling() else critic.bound  # a schedule must not cause recompiling
        is_launch_bound = rows.shape[0] * columns.shape[0] <= tiling_for(rows).launch_bound_edge ** 2
        level = None
        if self.half is not None and critic.scorer is None and rows.dtype == torch.float32 and not is_launch_bound:
            level = score_level(rows, columns, bias, self.half)
        return Grid(
            rows, columns, anchors, critic.scorer, bias, bound, own_rows, self.tile_size, level, self.may_be_dense
        )

    def _matches(self, grid: Grid, x: Rows, y: Rows) -> AlignedPairs | PairSet:
        if x.labels is None:
            return AlignedPairs(grid.diagonal(), grid.anchor_count)
        return self._labelled(grid, Mask(agree=[(x.labels, y.keys("labels"))]))

    def _labelled(self, grid: Grid, mask: Mask) -> PairSet:
        return PairSet.counted([cells_of(grid, mask)], anchors_weigh_alike=self.anchors_weigh_alike)


def _negatives(grid: Grid, mask: Mask, candidates: int) -> PairSet:
    """`candidates` is each anchor's count where the mask leaves out nothing but diagonals."""
    parts = [cells_of(grid, mask)]
    return PairSet.counted(parts) if mask.depends_on_data else PairSet(parts, candidates)


def _keys(anchors: Rows, candidates: Rows) -> list[Key]:
    """What must differ between an anchor and a negative."""
    names = [name for name in ("ids", "labels") if getattr(anchors, name) is not None]
    return [(anchors.keys(name), candidates.keys(name)) for name in names]
