"""Retrieval metrics for embeddings from any model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from mirepr.arrays import as_codes, as_features, check_same_width
from mirepr.evaluation.search.index import Index, Kind, Metric, check_metric
from mirepr.evaluation.search.rank_metrics import RankMetrics
from mirepr.evaluation.search.ranks import Direction, Side, Standings, exact_standings, listed_standings

# An approximate index lists at least this many items for each query.
LISTED = 100


@dataclass(frozen=True)
class RetrievalResult:
    """Means over the queries that have a relevant item.

    Attributes:
        hit_rate: By k, the share of queries with a relevant item in their top k. Papers call it R@k.
        recall: By k, the share of a query's relevant items that are in its top k.
        ndcg_at: By k, nDCG of the top k. `ndcg`, `mrr` and `map` are of the whole ranking.
        matching: By N, the chance that a relevant item outranks N − 1 random items that are not relevant.
        median_rank: Of a query's best relevant item, from 1.
        intervals: Confidence intervals over queries, under the names that `as_dict` uses.
        queries: How many were scored. `skipped` more had no relevant item.
        index_recall: For an approximate index, the share of the exact top k that it found.
        reverse: The same with the gallery as queries.
    """

    hit_rate: dict[int, float]
    recall: dict[int, float]
    ndcg_at: dict[int, float]
    matching: dict[int, float]
    mrr: float
    map: float
    ndcg: float
    median_rank: float
    intervals: dict[str, tuple[float, float]]
    queries: int
    skipped: int
    index_recall: float | None = None
    reverse: "RetrievalResult | None" = None

    def as_dict(self) -> dict[str, Any]:
        """Plain values under names such as "hit_rate@1". A rank that an index did not reach is None."""
        by_k = {"hit_rate": self.hit_rate, "recall": self.recall, "ndcg": self.ndcg_at, "matching": self.matching}
        return {
            **{f"{name}@{k}": value for name, values in by_k.items() for k, value in values.items()},
            **{
                name: _finite(getattr(self, name))
                for name in ("mrr", "map", "ndcg", "median_rank", "queries", "skipped")
            },
            **({} if self.index_recall is None else {"index_recall": self.index_recall}),
            "intervals": {name: [_finite(end) for end in ends] for name, ends in self.intervals.items()},
            **({"reverse": self.reverse.as_dict()} if self.reverse else {}),
        }


def retrieval(
    queries: Any,
    gallery: Any = None,
    query_ids: Any = None,
    gallery_ids: Any = None,
    ks: Sequence[int] = (1, 5, 10),
    *,
    metric: Metric = "cosine",
    matching: Sequence[int] = (5,),
    both_directions: bool = True,
    confidence: float = 0.95,
    index: Kind | None = None,
) -> RetrievalResult:
    """Score how well each query finds its relevant items, from exact ranks.

    Args:
        queries: Embeddings, as an array or a tensor.
        gallery: With none, the queries are searched against each other, each leaving itself out.
        query_ids: Numbers or text. An item is relevant where its id equals the query's. With no ids, row i
            of the gallery is relevant to query i.
        metric: "cosine" or "dot".
        matching: The values of N for 1:N matching accuracy.
        index: "ivf" or "hnsw" scores the lists that such an index returns, of 100 items or the largest k.
            Matching accuracy needs exact ranks, and is then left out.

    >>> images, captions = [[1, 0], [0, 1]], [[1, 0.1], [0.2, 1], [0.1, 1]]
    >>> result = retrieval(images, captions, ["cat", "dog"], ["cat", "cat", "dog"])
    >>> result.hit_rate[1], result.recall[1], round(result.reverse.hit_rate[1], 2)
    (1.0, 0.75, 0.67)
    """
    check_metric(metric)
    ks, matching = _whole_numbers(ks, "ks", 1), _whole_numbers(matching, "matching", 2)
    if not ks or not 0 < confidence < 1:
        raise ValueError(f"ks needs a value and confidence must be between 0 and 1, got {ks} and {confidence}")
    sides = _read_sides(queries, gallery, query_ids, gallery_ids, cosine=metric == "cosine")
    forward = Direction(sides[0], sides[-1], leave_out=gallery is None)
    if not len(forward.scored):
        raise ValueError(
            "no query has a relevant item: no id occurs " + ("twice" if gallery is None else "on both sides")
        )
    backward = Direction(sides[1], sides[0]) if both_directions and gallery is not None else None
    directions = [forward] if backward is None else [forward, backward]

    found: list[tuple[Iterable[Standings], float | None]]
    if index in (None, "flat"):
        found = [(blocks, None) for blocks in exact_standings(forward, backward)]
    else:
        found, matching = [_searched(each, metric, index, max(ks)) for each in directions], []
    result = None
    for direction, (blocks, index_recall) in reversed(list(zip(directions, found, strict=True))):
        fields = _summarised(blocks, RankMetrics(direction.size, ks, matching), confidence)
        skipped = len(direction.queries) - len(direction.scored)
        result = RetrievalResult(**fields, skipped=skipped, index_recall=index_recall, reverse=result)
    assert result is not None
    return result


def _whole_numbers(values: Sequence[int] | int, name: str, least: int) -> list[int]:
    numbers = np.atleast_1d(values)
    if numbers.size and (numbers.dtype.kind not in "iu" or numbers.min() < least):
        raise ValueError(f"{name} must be whole numbers of at least {least}, got {values}")
    return sorted(set(numbers.tolist()))


def _read_sides(queries: Any, gallery: Any, query_ids: Any, gallery_ids: Any, *, cosine: bool) -> list[Side]:
    queries = as_features(queries, "queries", keep_float64=True)
    if gallery is None:
        if query_ids is None or gallery_ids is not None:
            raise ValueError("searching one set against itself needs query_ids, and no gallery_ids")
        return [Side.of(queries, *as_codes(query_ids=(query_ids, len(queries))), cosine=cosine)]
    gallery = as_features(gallery, "gallery", keep_float64=True)
    check_same_width(queries=queries, gallery=gallery)
    if (query_ids is None) != (gallery_ids is None):
        raise ValueError("relevance by id needs ids for both the queries and the gallery")
    if query_ids is None:
        if len(queries) != len(gallery):
            raise ValueError(f"{len(queries)} queries and {len(gallery)} gallery items cannot match by row: give ids")
        query_ids = gallery_ids = np.arange(len(queries))
    codes = as_codes(query_ids=(query_ids, len(queries)), gallery_ids=(gallery_ids, len(gallery)))
    return [Side.of(x, ids, cosine=cosine) for x, ids in zip((queries, gallery), codes, strict=True)]


def _searched(direction: Direction, metric: Metric, kind: Any, k: int) -> tuple[list[Standings], float]:
    index, queries = (
        Index(direction.gallery.features, kind=kind, metric=metric),
        direction.queries.features[direction.scored],
    )
    lists = index.search(queries, max(k, LISTED) + direction.leave_out).rows
    return [listed_standings(direction, lists)], index.measure_recall(queries, k)


def _summarised(blocks: Iterable[Standings], metrics: RankMetrics, confidence: float) -> dict[str, Any]:
    parts = [metrics(block) for block in blocks]
    by_query = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    ranks, z = np.sort(by_query.pop("rank")), NormalDist().inv_cdf((1 + confidence) / 2)
    # An exact sum does not depend on the order of the rows.
    means = {name: min(1.0, math.fsum(values) / len(values)) for name, values in by_query.items()}
    intervals = {name: _wilson_interval(means[name], values, z) for name, values in by_query.items()}
    # The number of ranks below the true median is binomial, which picks two order statistics.
    low = max(0, int((len(ranks) - z * len(ranks) ** 0.5) / 2) - 1)
    by_k = {"hit_rate": "hit_rate", "recall": "recall", "ndcg_at": "ndcg"}
    return {
        **{field: {k: means[f"{name}@{k}"] for k in metrics.ks} for field, name in by_k.items()},
        **{name: means[name] for name in ("mrr", "map", "ndcg")},
        "matching": {n: means[f"matching@{n}"] for n in metrics.matching},
        "median_rank": float(np.median(ranks)),
        "intervals": intervals | {"median_rank": (float(ranks[low]), float(ranks[-1 - low]))},
        "queries": len(ranks),
    }


def _wilson_interval(mean: float, values: np.ndarray, z: float) -> tuple[float, float]:
    """Wilson's interval, with the number of coin flips that would give the values' standard error.

    Unlike mean ± z·SE, it stays within 0 to 1 and keeps a width when every query scores alike.
    """
    variance = math.fsum((values - mean) ** 2) / len(values)
    flips = len(values) * (mean * (1 - mean) / variance if variance > 1e-15 else 1)
    half_width = z * (mean * (1 - mean) * flips + z**2 / 4) ** 0.5
    low, high = ((mean * flips + z**2 / 2 + sign * half_width) / (flips + z**2) for sign in (-1, 1))
    return max(0.0, min(low, mean)), min(1.0, max(high, mean))


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None
