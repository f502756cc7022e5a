"""Each query's retrieval metrics from its standings. Under ties, each is its mean over the tied items' orders."""

from collections.abc import Sequence

import numpy as np

from mirepr.evaluation.search.ranks import Standings


class RankMetrics:
    """For a gallery of `size` items. An item with all of them above it was not found, and scores nothing."""

    def __init__(self, size: int, ks: Sequence[int], matching: Sequence[int]) -> None:
        self.size, self.ks, self.matching = size, ks, matching
        ranks = np.arange(1, size + 1)
        self._reciprocals, self._discounts = (_running_sums(1 / x) for x in (ranks, np.log2(ranks + 1)))

    def __call__(self, standings: Standings) -> dict[str, np.ndarray]:
        relevant, above, tied, relevant_above, relevant_tied = standings
        starts, last = np.cumsum(relevant) - relevant, above + tied

        def mean(per_item: np.ndarray) -> np.ndarray:
            return np.add.reduceat(per_item, starts) / relevant

        def ndcg(k: int) -> np.ndarray:
            gains = (self._discounts[np.minimum(last, k)] - self._discounts[np.minimum(above, k)]) / tied
            return mean(gains) * relevant / self._discounts[np.minimum(relevant, k)]

        # At place j of its tie, an item has (j − 1) · density of the tie's other relevant items before it.
        density = (relevant_tied - 1) / np.maximum(tied - 1, 1)
        reciprocals = self._reciprocals[last] - self._reciprocals[above]
        precisions = (relevant_above + 1 - density * (above + 1)) * reciprocals / tied + density

        hits, reciprocal_rank, rank = self._first_hit(above[starts], tied[starts], relevant_tied[starts])
        metrics = {f"hit_rate@{k}": values for k, values in zip(self.ks, hits, strict=True)}
        metrics |= {f"recall@{k}": mean(((min(k, self.size) - above) / tied).clip(0, 1)) for k in self.ks}
        metrics |= {f"ndcg@{k}": ndcg(min(k, self.size)) for k in self.ks}
        metrics |= {"mrr": reciprocal_rank, "map": mean(precisions), "ndcg": ndcg(self.size), "rank": rank}
        others, others_tied = self.size - np.repeat(relevant, relevant), tied - relevant_tied
        others_below = others - (above - relevant_above) - others_tied
        return metrics | {
            f"matching@{n}": mean(_beats(n - 1, others, others_below, others_tied)) for n in self.matching
        }

    def _first_hit(
        self, above: np.ndarray, tied: np.ndarray, relevant: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the best relevant item: its chance to be within each k, its reciprocal rank, and its rank."""
        rank = np.where(above < self.size, above + (tied + 1) / (relevant + 1), np.inf)
        ks = np.array(self.ks)[:, None]
        hits, reciprocal_rank = (rank <= ks).astype(float), 1 / rank
        undecided = np.flatnonzero(tied > relevant)
        ties, which = np.unique(np.stack([above, tied, relevant], 1)[undecided], axis=0, return_inverse=True)
        expected = np.empty((len(ks) + 1, len(ties)))
        for index, (before, size, wanted) in enumerate(ties):
            left = np.arange(size, wanted - 1, -1)
            chances = -np.diff(np.cumprod((left - wanted) / left), prepend=1)
            ranks = before + 1 + np.arange(len(left))
            expected[:, index] = [*((ranks <= ks) @ chances), (chances / ranks).sum()]
        hits[:, undecided], reciprocal_rank[undecided] = expected[:-1, which.ravel()], expected[-1, which.ravel()]
        return hits, reciprocal_rank, rank


def _running_sums(terms: np.ndarray) -> np.ndarray:
    """Entry n is the sum of the first n terms. One more entry, which adds nothing, stands for "not found"."""
    return np.cumsum(np.pad(terms, 1))


def _beats(draws: int, others: np.ndarray, below: np.ndarray, tied: np.ndarray) -> np.ndarray:
    """The chance that an item outranks `draws` distractors, drawn without replacement from `others`."""

    def all_among(count: np.ndarray) -> np.ndarray:
        chance = np.ones(len(count))
        for drawn in range(min(draws, others.max())):
            chance *= np.where(drawn < others, np.maximum(count - drawn, 0) / np.maximum(others - drawn, 1), 1)
        return chance

    # The mean of all_among(below + j) over j = 0 … tied, by the hockey-stick identity.
    possible = np.minimum(draws, others)
    total = all_among(below + tied) * (below + tied + 1) - all_among(below) * (below - possible)
    return total / ((possible + 1) * (tied + 1))
