"""Exact top-k search by inner product."""

import sys
from collections.abc import Callable
from typing import Literal

import numpy as np
import torch

from mirepr.pairs.kernels import inner_products

Backend = Literal["auto", "faiss", "torch"]
# Takes queries and k. Gives scores and gallery rows, best first, each of shape (queries, k).
Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]

_SCORES_AT_ONCE = 2**23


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

    return faiss.knn(queries, gallery, k, faiss.METRIC_INNER_PRODUCT)


def _torch_search(queries: np.ndarray, gallery: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    items = torch.from_numpy(gallery)
    chunks = torch.from_numpy(queries).split(max(1, _SCORES_AT_ONCE // len(gallery)))
    scores, rows = zip(*(inner_products(chunk, items).topk(k) for chunk in chunks), strict=True)
    return torch.cat(scores).numpy(), torch.cat(rows).numpy()
