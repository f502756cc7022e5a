"""Each query's retrieval metrics from its standings. Under ties, each is its mean over the tied items' orders."""

from collections.abc import Sequence

import numpy as np

from mirepr.evaluation.search.ranking.sides import Relevance
from mirepr.evaluation.search.ranking.standings import Standings


class RankMetrics:
    """The metrics as trec_eval defines them. A relevant item that was not found scores nothing.

    Args:
        sizes: For each query, the length of its ranking.
    """

    def __init__(self, relevance: Relevance, sizes: np.ndarray, ks: Sequence[int], matching: Sequence[int]) -> None:
        self.relevance, self.sizes, self.matching = relevance, sizes, matching
        self.longest = int(max(sizes.max(), relevance.totals.max(), 1))
        self.cutoffs = {k: min(k, self.longest) for k in ks}
        ranks = np.arange(1.0, self.longest + 1)
        # Entry n is the sum over the first n ranks.
        self._reciprocals, self._discounts = (np.append(0, np.cumsum(1 / x)) for x in (ranks, np.log2(ranks + 1)))
        self._best_gains = {k: self._best_gain(k) for k in {*self.cutoffs.values(), self.longest}}

    def __call__(self, standings: Standings) -> dict[str, np.ndarray]:
        queries, found, places, above, tied = standings
        owners, firsts = np.repeat(np.arange(len(queries)), found), np.cumsum(found) - found
        relevant_above, relevant_tied = _among_relevant(owners, firsts, above, tied)
        grades = np.ones(len(above)) if self.relevance.grades is None else self.relevance.grades[places]
        totals, last = np.maximum(self.relevance.totals[queries], 1), above + tied

        def summed(per_item: np.ndarray, items: np.ndarray | slice = slice(None)) -> np.ndarray:
            return np.bincount(owners[items], per_item, len(queries))

        def within(k: int) -> tuple[np.ndarray, np.ndarray]:
            """How many relevant items are in each query's top k, and its nDCG there."""
            items = np.flatnonzero(above < k) if k < self.longest else slice(None)
            start, end, size = above[items], np.minimum(last[items], k), tied[items]
            gains = grades[items] * (self._discounts[end] - self._discounts[start]) / size
            return summed((end - start) / size, items), summed(gains, items) / self._best_gains[k][queries]

        # At place j of its tie, an item has (j − 1) · density of the tie's other relevant items before it.
        density = (relevant_tied - 1) / np.maximum(tied - 1, 1)
        reciprocals = self._reciprocals[last] - self._reciprocals[above]
        precisions = (relevant_above + 1 - density * (above + 1)) * reciprocals / tied + density

        best = firsts[found > 0]
        hits, reciprocal_rank, rank = self._first_hit(found > 0, above[best], tied[best], relevant_tied[best])
        tops = {k: within(cutoff) for k, cutoff in self.cutoffs.items()}
        metrics = {f"hit_rate@{k}": values for k, values in zip(self.cutoffs, hits, strict=True)}
        metrics |= {f"recall@{k}": count / totals for k, (count, _) in tops.items()}
        metrics |= {f"precision@{k}": count / k for k, (count, _) in tops.items()}
        metrics |= {f"ndcg@{k}": ndcg for k, (_, ndcg) in tops.items()}
        if self.matching:
            others, others_tied = (self.sizes[queries] - found)[owners], tied - relevant_tied
            others_below = others - (above - relevant_above) - others_tied
            for n in self.matching:
                metrics[f"matching@{n}"] = summed(_beats(n - 1, others, others_below, others_tied)) / totals
        whole = {"mrr": reciprocal_rank, "map": summed(precisions) / totals, "ndcg": within(self.longest)[1]}
        return metrics | whole | {"median_rank": rank}

    def _best_gain(self, k: int) -> np.ndarray:
        """For each query, the discounted gain of the best possible top k. It is 1 where nothing is relevant."""
        totals, grades = self.relevance.totals, self.relevance.best_grades
        if grades is None:
            return self._discounts[np.clip(totals, 1, k)]
        owners = np.repeat(np.arange(len(totals)), totals)
        places = np.arange(len(grades)) - (np.cumsum(totals) - totals)[owners]
        gains = np.bincount(owners, grades * (places < k) / np.log2(places + 2), len(totals))
        return np.where(totals > 0, gains, 1)

    def _first_hit(
        self, is_found: np.ndarray, above: np.ndarray, tied: np.ndarray, relevant: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the best relevant item: its chance to be within each k, its reciprocal rank, and its rank."""
        rank = np.full(len(is_found), np.inf)
        rank[is_found] = above + (tied + 1) / (relevant + 1)
        ks = np.array(list(self.cutoffs.values()))[:, None]
        hits, reciprocal_rank = (rank <= ks).astype(float), 1 / rank
        if (is_undecided := tied > relevant).any():
            ties, which = np.unique(np.stack([above, tied, relevant], 1)[is_undecided], axis=0, return_inverse=True)
            expected = np.empty((len(ks) + 1, len(ties)))
            for index, (before, size, wanted) in enumerate(ties):
                left = np.arange(size, wanted - 1, -1)
                chances = -np.diff(np.cumprod((left - wanted) / left), prepend=1)
                ranks = before + 1 + np.arange(len(left))
                expected[:, index] = [*((ranks <= ks) @ chances), (chances / ranks).sum()]
            queries, expected = np.flatnonzero(is_found)[is_undecided], expected[:, which.ravel()]
            hits[:, queries], reciprocal_rank[queries] = expected[:-1], expected[-1]
        return hits, reciprocal_rank, rank


def _among_relevant(
    owners: np.ndarray, firsts: np.ndarray, above: np.ndarray, tied: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each item, how many of its query's relevant items are above it, and how many tie with it."""
    if tied.max(initial=1) == 1:
        return np.arange(len(above)) - firsts[owners], tied
    starts = np.flatnonzero((np.diff(owners, prepend=-1) != 0) | (np.diff(above, prepend=-1) != 0))
    lengths = np.diff(starts, append=len(above))
    return np.repeat(starts, lengths) - firsts[owners], np.minimum(np.repeat(lengths, lengths), tied)


def _beats(draws: int, others: np.ndarray, below: np.ndarray, tied: np.ndarray) -> np.ndarray:
    """The chance that an item outranks `draws` distractors, drawn without replacement from `others`."""
    others, below = others.astype(float), below.astype(float)
    is_short = others.min(initial=draws) < draws

    def all_among(count: np.ndarray) -> np.ndarray:
        chance = np.ones(len(count))
        for drawn in range(int(min(draws, others.max(initial=0)))):
            share = np.maximum(count - drawn, 0) / np.maximum(others - drawn, 1)
            chance *= np.where(drawn < others, share, 1) if is_short else share
        return chance

    if not tied.any():
        return all_among(below)
    # The mean of all_among(below + j) over j = 0 … tied, by the hockey-stick identity.
    possible = np.minimum(draws, others)
    total = all_among(below + tied) * (below + tied + 1) - all_among(below) * (below - possible)
    return total / ((possible + 1) * (tied + 1))
