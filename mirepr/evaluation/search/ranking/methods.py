"""Choosing how to find each query's standings. Every exact way gives those of float64 scores."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch

from mirepr.evaluation.search.exact import Metric
from mirepr.evaluation.search.index import Index, Kind
from mirepr.evaluation.search.ranking import sorting
from mirepr.evaluation.search.ranking.counting import counted_standings
from mirepr.evaluation.search.ranking.sides import Direction
from mirepr.evaluation.search.ranking.standings import Standings, listed_standings
from mirepr.evaluation.search.threads import Map
from mirepr.pairs.kernels import inner_products

MAX_COUNTED = 32  # relevant items per query; past this, sorting is cheaper
LISTED = 100  # an approximate index lists at least this many items for each query


def exact_standings(directions: list[Direction], device: torch.device, run: Map) -> Sequence[Iterable[Standings]]:
    """Blocks of standings for the forward direction, and for the backward one if it is there."""
    scored = [each.relevance.scored for each in directions]
    if device.type == "cuda":  # Apple's GPUs have no float64
        return [sorting.standings_on_device(*each, device) for each in zip(directions, scored, strict=True)]

    most_counted = MAX_COUNTED if _has_full_float32() else -1
    is_few = [each.relevance.counts[rows] <= most_counted for each, rows in zip(directions, scored, strict=True)]
    forward = directions[0]
    fits_at_once = len(forward.queries) * len(forward.gallery) <= sorting.SCORES_AT_ONCE
    if fits_at_once and any(flags.mean() < 0.5 for flags in is_few):
        scores = sorting.score_rows(forward, np.arange(len(forward.queries)), run)
        # The backward direction goes first, so that its metrics are worked out while the forward one is sorted.
        return [
            sorting.standings_among(direction, rows, matrix if len(rows) == len(matrix) else matrix[rows], run)
            for direction, rows, matrix in reversed(list(zip(directions, scored, (scores, scores.T), strict=False)))
        ][::-1]

    few = [rows[flags] for rows, flags in zip(scored, is_few, strict=True)]
    counted = counted_standings(directions, few, run)
    return [
        chain(blocks or [], sorting.sorted_standings(direction, rows if blocks is None else rows[~flags], run))
        for direction, rows, flags, blocks in zip(directions, scored, is_few, counted, strict=True)
    ]


def _has_full_float32() -> bool:
    """`torch.set_float32_matmul_precision` lets some CPUs multiply in fewer bits, and counting needs them all."""
    if torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee"):  # type: ignore[attr-defined]
        return True
    odd = torch.full((128, 256), 1 + 2**-15, dtype=torch.float32, device="cpu")
    return inner_products(odd, torch.ones_like(odd))[0, 0].item() > 256


def searched_standings(
    direction: Direction, kind: Kind, metric: Metric, k: int, run: Map
) -> tuple[Iterable[Standings], float]:
    """Standings in the lists that an approximate index returns, and the share of the exact top k that it finds."""
    scored, gallery = direction.relevance.scored, direction.gallery.features
    # An index prefers the first of equal items, and galleries are often sorted by class.
    shuffled = np.random.default_rng(0).permutation(len(gallery))
    index, queries = Index(gallery[shuffled], kind=kind, metric=metric), direction.queries.features[scored]
    scores, rows, _ = index.search(queries, max(k, LISTED) + 1)

    # Where a tie runs from the top k past the list's end, the list holds only an arbitrary part of it.
    last = np.maximum((rows >= 0).sum(1) - 1, 0)
    last_scores, kth_scores = (scores[np.arange(len(scores)), at] for at in (last, np.clip(last - 1, 0, k)))
    is_cut = (last > 0) & np.isclose(last_scores, kth_scores, rtol=1e-6, atol=0)
    blocks: Iterable[Standings] = sorting.sorted_standings(direction, scored[is_cut], run)
    if not is_cut.all():
        lists = np.where(rows >= 0, shuffled[rows], -1)[~is_cut]
        blocks = chain(blocks, [listed_standings(direction.relevance, scored[~is_cut], lists, scores[~is_cut])])
    return blocks, index.measure_recall(queries, k)


def with_ties_by_name(
    direction: Direction, blocks: Iterable[Standings], names: np.ndarray, run: Map
) -> Iterator[Standings]:
    """The standings with tied items in trec_eval's order, which is by name, from last to first."""
    order = np.argsort(np.argsort(names))
    for queries, found, places, above, tied in blocks:
        owners = np.repeat(np.arange(len(queries)), found)
        for owner in np.unique(owners[tied > 1]):
            query = queries[owner : owner + 1]
            row = sorting.score_rows(direction, query, run)[0]
            if (itself := direction.relevance.itself[query[0]]) >= 0:
                row[itself] = -np.inf
            for at in np.flatnonzero((owners == owner) & (tied > 1)):
                item = direction.relevance.items[places[at]]
                is_tied = abs(row - row[item]) <= direction.tie_widths(query, item)
                above[at] += np.count_nonzero(order[is_tied] > order[item])
        best_first = np.lexsort((above, owners))
        yield Standings(queries, found, places[best_first], above[best_first], np.ones_like(tied))
