"""Retrieval scores: each query's, their means, and the means' intervals."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from mirepr.arrays import reading
from mirepr.data.keys import as_text
from mirepr.files import atomic_write, check_format_version, json_text

FORMAT_VERSION = 1
_BY_CUTOFF = {
    "hit_rate": "hit_rate",
    "recall": "recall",
    "precision": "precision",
    "ndcg": "ndcg_at",
    "matching": "matching",
}


@dataclass(frozen=True)
class RetrievalResult:
    """Means over the queries that have a relevant item or, with judgements, that were judged.

    Attributes:
        hit_rate: By k, the share of queries with a relevant item in their top k. Papers call it R@k.
        recall: By k, the share of a query's relevant items that are in its top k.
        precision: By k, the share of a query's top k that is relevant.
        ndcg_at: By k, nDCG of the top k. `ndcg`, `mrr` and `map` are of the whole ranking.
        matching: By N, the chance that a relevant item outranks N − 1 random items that are not relevant.
        median_rank: Of a query's best relevant item, from 1.
        intervals: Confidence intervals over queries, under the names that `as_dict` uses.
        queries: How many were scored. `skipped` more were not.
        per_query: Under the same names, an array of the scored queries' own values, in the order that they were
            given. "median_rank" holds the ranks whose median that is.
        query_ids: The id of each of those queries or, if there are no ids, its row.
        groups: Equal for queries that are not independent, such as the captions of one image. None if all are.
        index_recall: For an approximate index, the share of the exact top k that it found.
        reverse: The same with the gallery as queries.
    """

    hit_rate: dict[int, float]
    recall: dict[int, float]
    precision: dict[int, float]
    ndcg_at: dict[int, float]
    matching: dict[int, float]
    mrr: float
    map: float
    ndcg: float
    median_rank: float
    intervals: dict[str, tuple[float, float]]
    queries: int
    skipped: int
    per_query: dict[str, np.ndarray] = field(compare=False, repr=False)
    query_ids: np.ndarray = field(compare=False, repr=False)
    groups: np.ndarray | None = field(default=None, compare=False, repr=False)
    index_recall: float | None = None
    reverse: "RetrievalResult | None" = None

    @classmethod
    def of(cls, per_query: dict[str, np.ndarray], confidence: float = 0.95, **fields: Any) -> Self:
        z = NormalDist().inv_cdf((1 + confidence) / 2)
        means: dict[str, Any] = {}
        intervals = {}
        for name, values in per_query.items():
            summarise = _median_and_interval if name == "median_rank" else mean_and_interval
            means[name], intervals[name] = summarise(values, z)
        by_cutoff: dict[str, Any] = {attribute: {} for attribute in _BY_CUTOFF.values()}
        for name in [name for name in means if "@" in name]:
            metric, k = name.split("@")
            by_cutoff[_BY_CUTOFF[metric]][int(k)] = means.pop(name)
        count = len(per_query["map"])
        return cls(**by_cutoff, **means, intervals=intervals, queries=count, per_query=per_query, **fields)

    def as_dict(self) -> dict[str, Any]:
        """Plain values under names such as "hit_rate@1". A rank that an index did not reach is None."""
        whole = ("mrr", "map", "ndcg", "median_rank", "queries", "skipped")
        return {
            **{f"{name}@{k}": x for name, each in _BY_CUTOFF.items() for k, x in getattr(self, each).items()},
            **{name: _finite(getattr(self, name)) for name in whole},
            **({} if self.index_recall is None else {"index_recall": self.index_recall}),
            "intervals": {name: [_finite(end) for end in ends] for name, ends in self.intervals.items()},
            **({"reverse": self.reverse.as_dict()} if self.reverse else {}),
        }

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `as_dict` and each query's scores as JSON, which `load` and `compare_retrieval` read."""
        with atomic_write(Path(path).expanduser(), replace=overwrite) as file:
            file.write(json_text({"format_version": FORMAT_VERSION, **self._with_queries()}).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """A result that `save` wrote. Its intervals are at 95%."""
        with reading(path := Path(path).expanduser()):
            try:
                content = json.loads(path.read_bytes())
                check_format_version(content["format_version"], FORMAT_VERSION, path)
                return cls._from_queries(content)
            except (KeyError, TypeError, AttributeError, json.JSONDecodeError, UnicodeDecodeError) as error:
                raise ValueError("it does not hold each query's scores: write it with --save") from error

    def _with_queries(self) -> dict[str, Any]:
        return self.as_dict() | {
            "query_ids": as_text(self.query_ids).tolist(),
            "groups": None if self.groups is None else self.groups.tolist(),
            "per_query": {name: values.tolist() for name, values in self.per_query.items()},
            "reverse": self.reverse and self.reverse._with_queries(),
        }

    @classmethod
    def _from_queries(cls, content: dict[str, Any]) -> Self:
        per_query = {name: np.array(values, float) for name, values in content["per_query"].items()}
        per_query["median_rank"][np.isnan(per_query["median_rank"])] = np.inf  # which JSON lacks
        return cls.of(
            per_query,
            skipped=content["skipped"],
            query_ids=as_text(content["query_ids"]),
            groups=content["groups"] and np.array(content["groups"]),
            index_recall=content.get("index_recall"),
            reverse=content["reverse"] and cls._from_queries(content["reverse"]),
        )


def mean_and_interval(values: np.ndarray, z: float) -> tuple[float, tuple[float, float]]:
    """Wilson's interval, with the number of coin flips that would give the values' standard error.

    Unlike mean ± z·SE, it stays within 0 to 1 and keeps a width when every query scores alike.
    """
    values = np.sort(values)  # so that rounding does not depend on the order of the rows
    mean = min(1.0, float(values.sum()) / len(values))
    variance = float(np.square(values - mean).sum()) / len(values)
    flips = len(values) * (mean * (1 - mean) / variance if variance > 1e-15 else 1)
    half_width = z * (mean * (1 - mean) * flips + z**2 / 4) ** 0.5
    low, high = ((mean * flips + z**2 / 2 + sign * half_width) / (flips + z**2) for sign in (-1, 1))
    return mean, (max(0.0, min(low, mean)), min(1.0, max(high, mean)))


def _median_and_interval(values: np.ndarray, z: float) -> tuple[float, tuple[float, float]]:
    """The number of values below the true median is binomial, which picks two order statistics."""
    values, count = np.sort(values), len(values)
    low = max(0, int((count - z * count**0.5) / 2) - 1)
    return float(values[(count - 1) // 2] + values[count // 2]) / 2, (float(values[low]), float(values[-1 - low]))


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None
