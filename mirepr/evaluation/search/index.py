"""Top-k search over a gallery, exact or approximate, that can be saved with its ids."""

import math
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mirepr.arrays import as_features, as_numpy, open_arrays, unit_rows
from mirepr.evaluation.search.exact import exact_search
from mirepr.files import atomic_write, check_format_version

Kind = Literal["flat", "ivf", "hnsw"]
Metric = Literal["cosine", "dot"]

FORMAT_VERSION = 1
_RECALL_SAMPLE = 500


class Matches(NamedTuple):
    """Each of shape (queries, k), best first. Where an index found fewer, the row is -1 and the id is masked."""

    scores: np.ndarray
    rows: np.ndarray
    ids: np.ndarray


def check_metric(metric: str) -> None:
    if metric not in ("cosine", "dot"):
        raise ValueError(f'metric must be "cosine" or "dot", got {metric!r}')


class Index:
    """A copy of a gallery, to search on FAISS.

    Args:
        ids: Numbers or text, one per row. The default is the row numbers.
        kind: "flat" is exact. "ivf" and "hnsw" are faster on large galleries, and miss some neighbours:
            `measure_recall` says how many.
        effort: Cells that "ivf" visits, or the candidates that "hnsw" keeps. More is slower and misses less.

    >>> index = Index([[1, 0], [0, 1], [1, 1]], ids=["east", "north", "between"])
    >>> index.search([[0.9, 0.1]], k=2).ids.tolist()
    [['east', 'between']]
    """

    def __init__(
        self,
        gallery: Any,
        ids: Any = None,
        *,
        kind: Kind = "flat",
        metric: Metric = "cosine",
        effort: int | None = None,
    ) -> None:
        check_metric(metric)
        if kind not in ("flat", "ivf", "hnsw") or (effort is not None and effort < 1):
            raise ValueError(f'kind must be "flat", "ivf" or "hnsw", and effort positive, got {kind!r} and {effort}')
        self.kind, self.metric, self.effort = kind, metric, effort
        gallery = as_features(gallery, "gallery")
        self.vectors = unit_rows(gallery) if metric == "cosine" else gallery.copy()
        self.ids = np.arange(len(gallery)) if ids is None else np.array(as_numpy(ids).tolist())
        if self.ids.shape != (len(gallery),) or self.ids.dtype.kind == "O":
            raise ValueError(
                f"ids must be {len(gallery)} numbers or strings, got {self.ids.dtype} of shape {self.ids.shape}"
            )
        self._approximate = None if kind == "flat" else _build(self.vectors, kind)

    def search(self, queries: Any, k: int = 10) -> Matches:
        queries, k = self._prepared(queries, k)
        if self._approximate is None:
            scores, rows = exact_search(self.vectors)(queries, k)
        else:
            scores, rows = self._search_approximately(self._approximate, queries, k)
        missing = rows < 0
        ids = self.ids[np.where(missing, 0, rows)]
        return Matches(
            np.where(missing, -np.inf, scores), rows, np.ma.array(ids, mask=missing) if missing.any() else ids
        )

    def measure_recall(self, queries: Any, k: int = 10) -> float:
        """The share of the exact top k that `search` finds, over up to 500 of the queries."""
        queries = as_features(queries, "queries")
        sample = queries[np.random.default_rng(0).permutation(len(queries))[:_RECALL_SAMPLE]]
        exact_scores, exact_rows = exact_search(self.vectors)(*self._prepared(sample, k))
        scores, rows, _ = self.search(sample, k)
        # An item that ties with the exact kth is as good as it.
        ties = np.isclose(scores, exact_scores[:, -1:], rtol=1e-6, atol=0)
        return float((ties | np.stack([np.isin(*pair) for pair in zip(rows, exact_rows, strict=True)])).mean())

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, "kind": self.kind, "metric": self.metric}
        arrays |= {"effort": self.effort or 0, "ids": self.ids}
        if self._approximate is None:
            arrays["vectors"] = self.vectors
        else:
            import faiss

            arrays["faiss"] = faiss.serialize_index(self._approximate)
        with atomic_write(path) as file:
            np.savez(file, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        index = cls.__new__(cls)
        with open_arrays(Path(path)) as arrays:
            if not {"format_version", "kind", "metric", "effort", "ids"} <= set(arrays):
                raise ValueError("it is not an index that mirepr saved")
            check_format_version(int(arrays["format_version"]), FORMAT_VERSION, Path(path))
            index.kind, index.metric = arrays["kind"].item(), arrays["metric"].item()
            index.effort, index.ids = int(arrays["effort"]) or None, arrays["ids"]
            if index.kind == "flat":
                index.vectors, index._approximate = arrays["vectors"], None
            else:
                import faiss

                index._approximate = faiss.deserialize_index(arrays["faiss"])
                index.vectors = index._approximate.reconstruct_n(0, len(index.ids))
        return index

    def _prepared(self, queries: Any, k: int) -> tuple[np.ndarray, int]:
        queries = as_features(queries, "queries")
        if queries.shape[1] != self.vectors.shape[1] or k < 1:
            raise ValueError(
                f"the index takes rows of width {self.vectors.shape[1]} and k ≥ 1, got {queries.shape} and {k}"
            )
        return unit_rows(queries) if self.metric == "cosine" else queries, min(k, len(self.vectors))

    def _search_approximately(self, index: Any, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        # Set on the index, since faiss.contrib.torch_utils replaces `search` with one that takes no parameters.
        if self.kind == "hnsw":
            index.hnsw.efSearch = max(k, self.effort or 128)
        else:
            index.nprobe = self.effort or max(8, index.nlist // 16)
        return index.search(queries, k)


def _cell_count(rows: int) -> int:
    return max(1, min(int(2 * math.sqrt(rows)), rows // 40))


def _build(vectors: np.ndarray, kind: str) -> Any:
    import faiss

    recipe = "HNSW32" if kind == "hnsw" else f"IVF{_cell_count(len(vectors))},Flat"
    index: Any = faiss.index_factory(vectors.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
    if kind == "ivf":
        index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 64
        index.train(vectors)
    index.add(vectors)
    return index
