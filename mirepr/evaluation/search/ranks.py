"""Where each relevant item stands among a query's scores, exactly and in bounded memory.

The ranks are those of float64 scores, whatever the tile size. Ranks need no sort: with few relevant items
per query, float32 tiles are counted against each relevant item's score, by row and by column at once, and
only scores too close to call are computed again. With many, or with many ties, each row is sorted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mirepr.arrays import row_lengths
from mirepr.pairs.kernels import inner_products

TILE_SIZE = 1024
MAX_COUNTED = 24  # relevant items per query; past this, sorting is cheaper
_SORTED_AT_ONCE = 2**23
# Scores this close, relative to their rows' lengths, differ only by float64's rounding.
_TIE = 1e-13
# If more than this share of the scores is too close to call, sorting is cheaper.
_MAX_CLOSE_SHARE = 0.01


class Standings(NamedTuple):
    """Some queries' relevant items, query by query and best first. Counts of ties include the item itself."""

    relevant: np.ndarray  # per query; the others are per relevant item
    above: np.ndarray
    tied: np.ndarray
    relevant_above: np.ndarray
    relevant_tied: np.ndarray


@dataclass(frozen=True)
class Side:
    """Queries or a gallery. Row i is scored as ``features[i] * scales[i]``, which has length ``lengths[i]`` ≤ 1."""

    features: np.ndarray
    codes: np.ndarray  # equal on the two sides where an item is relevant
    scales: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, codes: np.ndarray, *, cosine: bool) -> "Side":
        lengths = row_lengths(features)
        divisors = lengths if cosine else np.full_like(lengths, lengths.max())
        scales = 1 / np.where(divisors > 0, divisors, 1)
        return cls(features, codes, scales, lengths * scales)

    def __len__(self) -> int:
        return len(self.codes)

    def scaled(self, rows: np.ndarray, dtype: type) -> Tensor:
        result: np.ndarray = np.empty((len(rows), self.features.shape[1]), dtype)
        for start in range(0, len(rows), TILE_SIZE):
            part = rows[start : start + TILE_SIZE]
            np.multiply(self.features[part], self.scales[part, None], out=result[start : start + TILE_SIZE])
        return torch.from_numpy(result)


class Direction:
    """One side as queries against the other."""

    def __init__(self, queries: Side, gallery: Side, *, leave_out: bool = False) -> None:
        self.queries, self.gallery, self.leave_out = queries, gallery, leave_out
        self.size = len(gallery) - leave_out
        self._by_code = np.argsort(gallery.codes, kind="stable")
        sorted_codes = gallery.codes[self._by_code]
        self._starts = sorted_codes.searchsorted(queries.codes)
        self.relevant = sorted_codes.searchsorted(queries.codes, "right") - self._starts - leave_out
        # Tiles then hold queries with like numbers of relevant items, and those with none come last.
        self.order = np.argsort(-self.relevant, kind="stable")
        self.scored = self.order[: np.count_nonzero(self.relevant)]

    def relevant_to(self, query: int) -> np.ndarray:
        rows = self._by_code[self._starts[query] : self._starts[query] + self.relevant[query] + self.leave_out]
        return rows[rows != query] if self.leave_out else rows

    @cached_property
    def padded_relevant(self) -> np.ndarray:
        """A row of gallery rows for each scored query, filled out with -1."""
        slots = np.arange(self.relevant.max())
        places = self._starts[self.scored, None] + slots
        if self.leave_out:
            places += places >= np.argsort(self._by_code)[self.scored, None]
        return np.where(slots < self.relevant[self.scored, None], self._by_code.take(places, mode="clip"), -1)

    def exact_scores(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        products = np.empty(len(queries))
        for start in range(0, len(queries), 256):
            part = slice(start, start + 256)
            left, right = self.queries.features[queries[part]], self.gallery.features[items[part]]
            products[part] = np.einsum("ij,ij->i", left, right, dtype=np.float64)
        return products * self.queries.scales[queries] * self.gallery.scales[items]

    def tie_widths(self, queries: np.ndarray | int, items: np.ndarray) -> np.ndarray:
        return _TIE * self.queries.lengths[queries] * self.gallery.lengths[items]


def exact_standings(forward: Direction, backward: Direction | None) -> list[Iterator[Standings]]:
    """Blocks of standings for each direction."""
    directions = [forward] if backward is None else [forward, backward]
    orders = (forward.order, (backward or forward).order if backward or forward.leave_out else np.arange(forward.size))
    counters = {
        axis: _Counter(each, orders[1 - axis])
        for axis, each in enumerate(directions)
        if each.relevant.max() <= MAX_COUNTED
    }
    if counters:
        _count_tiles(
            forward.queries.scaled(orders[0], np.float32), forward.gallery.scaled(orders[1], np.float32), counters
        )
    return [
        iter([counters[axis].standings()]) if axis in counters else _sorted(each)
        for axis, each in enumerate(directions)
    ]


def _count_tiles(rows: Tensor, columns: Tensor, counters: dict[int, "_Counter"]) -> None:
    """A counter that meets too many close scores is dropped from `counters`."""
    for top in range(0, len(rows), TILE_SIZE):
        for left in range(0, len(columns), TILE_SIZE):
            starts = (top, left)
            waiting = [axis for axis, counter in counters.items() if starts[axis] < len(counter.targets)]
            if not waiting:
                continue
            with torch.autocast("cpu", enabled=False):
                scores = inner_products(rows[top : top + TILE_SIZE], columns[left : left + TILE_SIZE])
            for axis in waiting:
                if not counters[axis].add(scores.T if axis else scores, starts[axis], starts[1 - axis]):
                    del counters[axis]


class _Counter:
    def __init__(self, direction: Direction, gallery_order: np.ndarray) -> None:
        self.direction, self.gallery_order = direction, gallery_order
        self.items = direction.padded_relevant
        self.present = self.items >= 0
        queries = np.broadcast_to(direction.scored[:, None], self.items.shape)
        self.targets = np.full(self.items.shape, np.nan)  # NaN compares as false, so padding counts nothing
        self.targets[self.present] = direction.exact_scores(queries[self.present], self.items[self.present])
        self.tie_widths = direction.tie_widths(queries, self.items)
        # float32's error in a sum of D terms grows with D, and with the size that the sum reaches.
        error = (direction.queries.features.shape[1] + 16) * 2**-25
        margins = error * (direction.queries.lengths[queries] / 8 + abs(self.targets)) + 1e-35
        self.low, self.high = (
            torch.tensor((self.targets + x).T.copy(), dtype=torch.float32) for x in (-margins, margins)
        )
        self.above, self.tied = np.zeros(self.items.shape, np.int64), np.zeros(self.items.shape, np.int64)
        self.allowance = 2 * self.present.sum() + 10_000.0

    def add(self, scores: Tensor, first_query: int, first_item: int) -> bool:
        """Counts a tile of queries × gallery items. Returns False if there are too many close scores."""
        direction = self.direction
        if direction.leave_out and first_query == first_item:
            scores.diagonal().fill_(-torch.inf)
        scores = scores[: len(self.targets) - first_query]
        span, flags = slice(first_query, first_query + len(scores)), torch.empty_like(scores)
        self.allowance += _MAX_CLOSE_SHARE * scores.numel()
        for slot in range(direction.relevant[direction.scored[first_query]]):
            low, high = self.low[slot, span, None], self.high[slot, span, None]
            # Comparing into floats is several times as fast as comparing into bools and adding those.
            clearly_above = torch.gt(scores, high, out=flags).sum(1).numpy()
            self.above[span, slot] += clearly_above.astype(np.int64)
            unsure = np.flatnonzero(torch.ge(scores, low, out=flags).sum(1).numpy() > clearly_above)
            values = scores.numpy()[unsure]
            close = np.flatnonzero((values >= low.numpy()[unsure]) & (values <= high.numpy()[unsure]))
            self.allowance -= len(close)
            if self.allowance < 0:
                return False
            rows, columns = np.divmod(close, scores.shape[1])
            self._settle(first_query + unsure[rows], slot, self.gallery_order[first_item + columns])
        return True

    def _settle(self, rows: np.ndarray, slot: int, items: np.ndarray) -> None:
        gaps, others = np.zeros(len(rows)), items != self.items[rows, slot]
        exact = self.direction.exact_scores(self.direction.scored[rows[others]], items[others])
        gaps[others] = exact - self.targets[rows[others], slot]
        widths = self.tie_widths[rows, slot]
        np.add.at(self.above[:, slot], rows[gaps > widths], 1)
        np.add.at(self.tied[:, slot], rows[abs(gaps) <= widths], 1)

    def standings(self) -> Standings:
        relevant_above, relevant_tied = np.zeros_like(self.above), np.zeros_like(self.tied)
        for other in self.targets.T:
            gaps = other[:, None] - self.targets
            relevant_above += gaps > self.tie_widths
            relevant_tied += abs(gaps) <= self.tie_widths
        best_first = np.argsort(-self.targets, axis=1)  # NaN stays last
        # The item ties with itself, even if float32 erred by more than its margin.
        counts = (self.above, np.maximum(self.tied, relevant_tied), relevant_above, relevant_tied)
        return Standings(self.present.sum(1), *(np.take_along_axis(x, best_first, 1)[self.present] for x in counts))


def _sorted(direction: Direction) -> Iterator[Standings]:
    gallery = direction.gallery.scaled(np.arange(len(direction.gallery)), np.float64)
    step = max(1, _SORTED_AT_ONCE // len(gallery))
    for start in range(0, len(direction.scored), step):
        queries, counts = direction.scored[start : start + step], []
        # Negated, so that ascending order is best first.
        costs = (-direction.queries.scaled(queries, np.float64) @ gallery.T).numpy()
        for query, row in zip(queries, costs, strict=True):
            if direction.leave_out:
                row[query] = np.inf
            items = direction.relevant_to(query)
            items = items[np.argsort(row[items])]
            own, widths = row[items], direction.tie_widths(query, items)
            row.sort()
            counts.append([x for among in (row, own) for x in _above_and_tied(among, own, widths)])
        yield Standings(direction.relevant[queries], *map(np.concatenate, zip(*counts, strict=True)))


def _above_and_tied(sorted_costs: np.ndarray, own: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    above = sorted_costs.searchsorted(own - widths)
    return above, sorted_costs.searchsorted(own + widths, "right") - above


def listed_standings(direction: Direction, found: np.ndarray) -> Standings:
    """Standings in each scored query's list of gallery rows. An unlisted item has the whole gallery above it."""
    above = []
    for query, rows in zip(direction.scored, found, strict=True):
        rows = rows[(rows >= 0) & ((rows != query) | (not direction.leave_out))]
        places = np.flatnonzero(direction.gallery.codes[rows] == direction.queries.codes[query])
        above.append(np.pad(places, (0, direction.relevant[query] - len(places)), constant_values=direction.size))
    order = np.concatenate([np.arange(len(places)) for places in above])
    ones = np.ones_like(order)
    return Standings(direction.relevant[direction.scored], np.concatenate(above), ones, order, ones)
