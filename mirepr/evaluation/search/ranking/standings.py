"""Where each relevant item stands in its query's ranking: how many items are above it, and how many tie with it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from mirepr.evaluation.search.ranking.sides import Direction, Relevance

# Takes the two rows of each of some pairs, and gives their float64 scores.
PairScores = Callable[[np.ndarray, np.ndarray], np.ndarray]

_ITEMS_AT_ONCE = 2**15


class Standings(NamedTuple):
    """The relevant items that some queries found, query by query and best first."""

    queries: np.ndarray
    found: np.ndarray  # per query; the others are per item
    places: np.ndarray  # in `Relevance.items`
    above: np.ndarray
    tied: np.ndarray  # with the item itself


def joined(blocks: Iterable[Standings]) -> Iterator[Standings]:
    """The same standings in blocks that are large enough to be worth a pass, and small enough to stay in cache."""
    waiting: list[Standings] = []
    for block in chain(blocks, [None]):
        if block is not None:
            waiting.append(block)
        if waiting and (block is None or sum(len(each.above) for each in waiting) >= _ITEMS_AT_ONCE):
            yield Standings(*map(np.concatenate, zip(*waiting, strict=True)))
            waiting = []


@dataclass(frozen=True)
class Targets:
    """Some queries' relevant items and their exact scores: a row for each query, best first, filled out with NaN.

    Attributes:
        widths: How near to a score another must be to tie with it.
    """

    direction: Direction
    queries: np.ndarray
    places: np.ndarray
    items: np.ndarray
    scores: np.ndarray
    widths: np.ndarray

    @classmethod
    def of(cls, direction: Direction, queries: np.ndarray, score: PairScores) -> Self:
        """`score` takes places in `queries`, and gallery rows."""
        places = direction.relevance.places(queries)
        is_item, scores = places >= 0, np.full(places.shape, np.nan)
        rows = np.broadcast_to(np.arange(len(queries))[:, None], places.shape)
        scores[is_item] = score(rows[is_item], direction.relevance.items[places[is_item]])
        if places.shape[1] > 1:
            best_first = np.argsort(-scores, axis=1)  # NaN stays last
            places, scores = (np.take_along_axis(each, best_first, 1) for each in (places, scores))
        items = direction.relevance.items[places]
        return cls(direction, queries, places, items, scores, direction.tie_widths(queries[:, None], items))

    def standings(self, above: np.ndarray, tied: np.ndarray) -> Standings:
        """From counts over the whole gallery, in the shape of `scores`. Each query's own row is taken out here."""
        itself = self.direction.relevance.itself[self.queries]
        if (rows := np.flatnonzero(itself >= 0)).size:
            gaps = self.direction.exact_scores(self.queries[rows], itself[rows])[:, None] - self.scores[rows]
            above[rows] -= gaps > self.widths[rows]
            tied[rows] -= abs(gaps) <= self.widths[rows]
        is_item = self.places >= 0
        # An item ties with itself, even if float32 erred by more than its margin.
        counts = above[is_item], np.maximum(tied[is_item], 1)
        return Standings(self.queries, is_item.sum(1), self.places[is_item], *counts)


def listed_standings(
    relevance: Relevance, queries: np.ndarray, rows: Iterable[np.ndarray], scores: Iterable[np.ndarray]
) -> Standings:
    """Standings in each query's list of gallery rows, which is best first, and has -1 where it has no more."""
    parts = []
    for query, listed, values in zip(queries, rows, scores, strict=True):
        is_kept = (listed >= 0) & (listed != relevance.itself[query])
        listed, costs = listed[is_kept], -values[is_kept]
        start = relevance.starts[query]
        relevant = relevance.items[start : start + relevance.counts[query]]
        _, ranks, slots = np.intersect1d(listed, relevant, assume_unique=True, return_indices=True)
        best_first = np.argsort(ranks)
        own_costs = costs[ranks[best_first]]
        above = costs.searchsorted(own_costs)
        parts.append((start + slots[best_first], above, costs.searchsorted(own_costs, "right") - above))
    found = np.array([len(part[0]) for part in parts])
    return Standings(queries, found, *map(np.concatenate, zip(*parts, strict=True)))
