"""The ways to pair a batch: who the anchors are, and which candidates are positive or negative."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mirepr.pairs.critics import Critic
from mirepr.pairs.grid import Anchors, Grid
from mirepr.pairs.masks import Key, Mask
from mirepr.pairs.rows import Rows, concatenate
from mirepr.pairs.sets import AlignedPairs, Pairs, TiledPairs


@dataclass(frozen=True)
class Pairing:
    """Makes `Pairs` under one critic."""

    critic: Critic
    tile_size: int | None = None
    anchors_weigh_alike: bool = True  # however many positives each has

    def within(self, views: Sequence[Rows], *, same_view: bool) -> Pairs:
        """Every row is an anchor, against the other views and, if `same_view`, against its own."""
        if not self.critic.symmetric:
            raise ValueError(
                f'{type(self.critic).__name__} treats x and y differently, so it needs two views and negatives="cross"'
            )
        size, count = views[0].size, len(views)
        rows = concatenate(views)
        features = self._embed(rows, 0)
        grid = self._grid(views, features, features, Anchors.SYMMETRIC)
        apart: list[Key] = []
        if not same_view:
            view_numbers = torch.arange(count * size, device=features.device) // size
            apart = [(view_numbers, view_numbers)]

        joint: AlignedPairs | TiledPairs
        if rows.labels is None:
            others = [features.roll(shift * size, 0) for shift in range(1, count)]
            scores = torch.stack([grid.score_aligned(features, other) for other in others])
            joint = AlignedPairs(scores, scores.numel())
        else:
            joint = self._labelled(grid, Mask([0], apart, [(rows.labels, rows.labels)]))
        same_sample = range((1 - count) * size, count * size, size)
        mask = Mask(same_sample, apart + _keys(rows, rows))
        return self._pairs(joint, TiledPairs.of(grid, mask, candidates=count * (size - 1)))

    def between(self, x: Rows, y: Rows) -> Pairs:
        """Two towers: each row of x is an anchor against y, and each row of y against x."""
        grid = self._grid([x], self._embed(x, 0), self._embed(y, 1), Anchors.ROWS_THEN_COLUMNS)
        marginal = TiledPairs.of(grid, Mask([0], _keys(x, y)), candidates=y.size - 1)
        return self._pairs(self._matches(grid, x, y), marginal)

    def one_way(self, x: Rows, y: Rows, extra: Sequence[Rows] = (), *, y_are_negatives: bool = True) -> Pairs:
        """Only x's rows are anchors. Their positives are in y, and `extra` rows are negatives for all."""
        negatives = concatenate([y, *extra] if y_are_negatives else extra)
        anchors, candidates = self._embed(x, 0), self._embed(negatives, 1)
        targets = candidates[: y.size] if y_are_negatives else self._embed(y, 1)
        own_targets = [0] * (y_are_negatives and x.labels is None)
        marginal = TiledPairs.of(
            self._grid([x], anchors, candidates, Anchors.ROWS),
            Mask(own_targets, _keys(x, negatives)),
            candidates=negatives.size - len(own_targets),
        )
        return self._pairs(self._matches(self._grid([x], anchors, targets, Anchors.ROWS), x, y), marginal)

    def _embed(self, rows: Rows, side: int) -> Tensor:
        return self.critic.embed(rows.features, side)

    def _grid(self, views: Sequence[Rows], rows: Tensor, columns: Tensor, anchors: Anchors) -> Grid:
        if rows.shape[1] != columns.shape[1]:
            raise ValueError(f"cannot pair embeddings of shapes {tuple(rows.shape)} and {tuple(columns.shape)}")
        own_rows = None
        if (shard := views[0].shard) is not None:
            starts = range(0, rows.shape[0], views[0].size)
            own_rows = [range(start + shard.own.start, start + shard.own.stop) for start in starts]
        return Grid(rows, columns, anchors, self.critic.scorer, self.critic.bound, own_rows, self.tile_size)

    def _matches(self, grid: Grid, x: Rows, y: Rows) -> AlignedPairs | TiledPairs:
        if x.labels is None:
            return AlignedPairs(grid.score_aligned(grid.rows, grid.columns), grid.anchor_count)
        return self._labelled(grid, Mask(agree=[(x.labels, y.keys("labels"))]))

    def _labelled(self, grid: Grid, mask: Mask) -> TiledPairs:
        return TiledPairs.of(grid, mask, anchors_weigh_alike=self.anchors_weigh_alike)

    def _pairs(self, joint: AlignedPairs | TiledPairs, marginal: TiledPairs) -> Pairs:
        pairs, bias = Pairs(joint, marginal), self.critic.bias
        return pairs if bias is None else pairs.shifted(bias.reshape(()).to(marginal.grid.rows))


def _keys(anchors: Rows, candidates: Rows) -> list[Key]:
    """What must differ between an anchor and a negative."""
    names = [name for name in ("ids", "labels") if getattr(anchors, name) is not None]
    return [(anchors.keys(name), candidates.keys(name)) for name in names]
