"""Exact top-k search by inner product."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from mirepr.pairs.kernels import inner_products

Backend = Literal["auto", "faiss", "torch"]
Metric = Literal["cosine", "dot"]
# Takes queries and k. Gives scores and gallery rows, best first, each of shape (queries, k).
Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

_SCORES_AT_ONCE = 2**23
_MOST_THREADS, _QUERIES_PER_THREAD, _MULTIPLIES_WORTH_THREADS = 32, 128, 2**32


def check_metric(metric: str) -> None:
    if metric not in ("cosine", "dot"):
        raise ValueError(f'metric must be "cosine" or "dot", got {metric!r}')


def exact_search(gallery: np.ndarray, backend: Backend = "auto") -> Search:
    """A search over float32 rows. A k above the gallery's size gives the whole gallery."""
    if backend == "auto":
        # On macOS, FAISS and torch each load an OpenMP runtime, and the two can crash a process.
        backend = "torch" if sys.platform == "darwin" else "faiss"
    if backend not in ("faiss", "torch"):
        raise ValueError(f'backend must be "auto", "faiss" or "torch", got {backend!r}')
    search = _faiss_search if backend == "faiss" else _torch_search
    return lambda queries, k: search(queries, gallery, min(k, len(gallery)))


def _faiss_search(queries: np.ndarray, gallery: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    import faiss
    from threadpoolctl import threadpool_limits

    search: Any = partial(faiss.knn, xb=gallery, k=k, metric=faiss.METRIC_INNER_PRODUCT)
    # With too few numbers in its share of the queries, FAISS leaves BLAS for a far slower loop.
    least_share = max(_QUERIES_PER_THREAD, faiss.cvar.distance_compute_blas_threshold // queries.shape[1] + 1)
    threads = min(faiss.omp_get_max_threads(), _MOST_THREADS, len(queries) // least_share)
    if threads < 2 or len(queries) * gallery.size < _MULTIPLIES_WORTH_THREADS:
        return search(queries)
    # FAISS gains little from its own threads, which meet after every block of scores.
    with (
        threadpool_limits(1),
        ThreadPoolExecutor(threads, initializer=faiss.omp_set_num_threads, initargs=(1,)) as pool,
    ):
        scores, rows = zip(*pool.map(search, np.array_split(queries, threads)), strict=True)
    return np.concatenate(scores), np.concatenate(rows)


def _torch_search(queries: np.ndarray, gallery: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    items = torch.from_numpy(gallery)
    chunks = torch.from_numpy(queries).split(max(1, _SCORES_AT_ONCE // len(gallery)))
    scores, rows = zip(*(inner_products(chunk, items).topk(k) for chunk in chunks), strict=True)
    return torch.cat(scores).numpy(), torch.cat(rows).numpy()
