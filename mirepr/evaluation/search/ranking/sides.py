"""Queries and galleries as rows to score, and the items that are relevant to each query."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mirepr.evaluation.search.threads import Map, spans

# Scores this close, relative to their rows' lengths, differ only by float64's rounding.
_TIE = 1e-13
_NUMBERS_IN_CACHE = 2**17
_NUMBERS_PER_JOB = 2**19


@dataclass(frozen=True)
class Side:
    """Queries or a gallery. Row i is scored as ``features[i] * scales[i]``, which has length ``lengths[i]`` ≤ 1."""

    features: np.ndarray
    scales: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, run: Map, *, cosine: bool) -> Self:
        def measure(rows: slice) -> np.ndarray:
            return np.einsum("ij,ij->i", features[rows], features[rows], dtype=np.float64)

        jobs = spans(len(features), max(1, _NUMBERS_PER_JOB // features.shape[1]))
        lengths = np.sqrt(np.concatenate(list(run(measure, jobs))))
        # A power of two keeps the inner products of whole numbers exact.
        divisors = lengths if cosine else np.full_like(lengths, 2.0 ** np.frexp(lengths.max())[1])
        scales = 1 / np.where(divisors > 0, divisors, 1)
        return cls(features, scales, lengths * scales)

    def __len__(self) -> int:
        return len(self.features)

    def scaled(self, rows: np.ndarray | slice, dtype: type, factor: float = 1) -> np.ndarray:
        features, scales = self.features[rows], factor * self.scales[rows, None]
        if dtype is np.float32 and features.dtype == dtype and 1e-30 < scales.min() <= scales.max() < 1e30:
            return features * scales.astype(dtype)
        result = features.astype(np.float64)
        result *= scales
        return result.astype(dtype, copy=False)


@dataclass(frozen=True)
class Relevance:
    """Query i's relevant gallery rows are ``items[starts[i] : starts[i] + counts[i]]``, but for itself.

    Attributes:
        totals: For each query, how many items are relevant, with those that the gallery lacks.
        scored: The rows of the queries that have a score.
        itself: For each query, the gallery row that is left out of its ranking, or -1.
        grades: One for each of `items`. With none, all are 1.
        best_grades: Each query's `totals` grades, highest first, one query after another.
    """

    items: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    totals: np.ndarray
    scored: np.ndarray
    itself: np.ndarray
    grades: np.ndarray | None = None
    best_grades: np.ndarray | None = None

    @classmethod
    def by_code(cls, query_codes: np.ndarray, gallery_codes: np.ndarray, itself: np.ndarray) -> Self:
        """An item is relevant where its code, a whole number from 0 up, is the query's."""
        sizes = np.bincount(gallery_codes, minlength=query_codes.max() + 1)
        starts, counts = (np.cumsum(sizes) - sizes)[query_codes], sizes[query_codes]
        totals = counts - ((itself >= 0) & (gallery_codes[itself] == query_codes))
        return cls(np.argsort(gallery_codes, kind="stable"), starts, counts, totals, np.flatnonzero(totals), itself)

    @classmethod
    def by_grade(cls, queries: np.ndarray, items: np.ndarray, grades: np.ndarray, itself: np.ndarray) -> Self:
        """From judgements of a query's row and an item's. A row is -1 where its side lacks it."""
        scored = np.flatnonzero(np.bincount(queries[queries >= 0], minlength=len(itself)))
        relevant = np.flatnonzero((queries >= 0) & (grades > 0) & ((items < 0) | (items != itself[queries])))
        relevant = relevant[np.lexsort((-grades[relevant], queries[relevant]))]
        present = relevant[items[relevant] >= 0]
        counts, totals = (np.bincount(queries[each], minlength=len(itself)) for each in (present, relevant))
        starts = np.cumsum(counts) - counts
        return cls(items[present], starts, counts, totals, scored, itself, grades[present], grades[relevant])

    def pairs(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The query's row and the item's, for every relevant pair of these queries."""
        counts = self.counts[queries]
        places = np.repeat(self.starts[queries] - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return np.repeat(queries, counts), self.items[places]

    def places(self, queries: np.ndarray) -> np.ndarray:
        """For each query, a row of its places in `items`. Itself, and what fills out the row, are -1."""
        slots = np.arange(self.counts[queries].max(initial=0))
        places = np.where(slots < self.counts[queries, None], self.starts[queries, None] + slots, -1)
        if (self.itself[queries] >= 0).any():
            places[self.items[places] == self.itself[queries, None]] = -1
        return places


@dataclass(frozen=True)
class Direction:
    """One side as queries against the other."""

    queries: Side
    gallery: Side
    relevance: Relevance

    @cached_property
    def sizes(self) -> np.ndarray:
        """For each query, the length of its ranking."""
        return len(self.gallery) - (self.relevance.itself >= 0)

    def exact_scores(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The float64 score of each query's row with the item's beside it."""
        products = np.empty(len(queries))
        for part in spans(len(queries), max(1, _NUMBERS_IN_CACHE // self.queries.features.shape[1])):
            left, right = self.queries.features.take(queries[part], 0), self.gallery.features.take(items[part], 0)
            np.einsum("ij,ij->i", left, right, dtype=np.float64, out=products[part])
        return products * self.queries.scales[queries] * self.gallery.scales[items]

    def tie_widths(self, queries: np.ndarray, items: np.ndarray) -> np.ndarray:
        return _TIE * self.queries.lengths[queries] * self.gallery.lengths[items]
