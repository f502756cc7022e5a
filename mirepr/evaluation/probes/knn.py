"""The weighted k-nearest-neighbour probe."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from mirepr.arrays import unit_rows
from mirepr.evaluation.probes.inputs import ProbeData, Task, read_probe_data
from mirepr.evaluation.probes.results import ProbeResult, score_predictions
from mirepr.evaluation.search.exact import Backend, exact_search
from mirepr.hardware import choose_device
from mirepr.messages import progress_bar
from mirepr.pairs.kernels import inner_products

# For some queries: the query, the training row and the cosine of every neighbour, in the order of the queries.
_Neighbours = tuple[np.ndarray, np.ndarray, np.ndarray]

MOST_NEIGHBOURS = 200
_SCORES_AT_ONCE, _LEAST_QUERIES = 2**25, 256
_SCORES_PER_JOB = 2**19


def knn_probe(
    train_x: Any,
    train_y: Any,
    test_x: Any,
    test_y: Any,
    *,
    k: int | None = None,
    temperature: float = 0.1,
    task: Task | None = None,
    shots: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    backend: Backend = "auto",
) -> ProbeResult:
    """Score features by letting each test row's nearest training rows vote, as in Wu et al. (2018).

    Args:
        train_x: The training features, as an array, a tensor or a data frame.
        train_y: Their classes, as numbers or text; sets of labels; or measurements. −1 and NaN mark no label.
        test_x: The test features.
        test_y: Their targets.
        k: How many rows vote. By default it is 200, or the root of the training rows or the median size of
            a class if either is less.
        temperature: A vote has the weight e^(cosine / temperature).
        task: "classification", "multilabel" or "regression". By default the targets decide.
        shots: If set, only this many training rows of each class are used.
        seed: Chooses those rows.
        device: Where the cosines are computed.
        backend: "faiss" searches with FAISS on the CPU. Otherwise torch does.

    >>> knn_probe([[1, 0], [0, 1]], ["cat", "dog"], [[2, 1], [1, 3]], ["cat", "cat"]).top1
    0.5
    """
    data = read_probe_data(train_x, train_y, test_x, test_y, task=task, shots=shots, seed=seed)
    return run_knn(data, k=k, temperature=temperature, device=device, backend=backend)


def run_knn(
    data: ProbeData,
    *,
    k: int | None = None,
    temperature: float = 0.1,
    device: str | torch.device = "cpu",
    backend: Backend = "auto",
) -> ProbeResult:
    if (k is not None and k < 1) or not temperature > 0:
        raise ValueError(f"k and temperature must be positive, got k={k} and temperature={temperature}")
    k = min(k or _default_k(data), len(data.train_x))
    gallery = unit_rows(data.train_x)
    is_torch = backend in ("auto", "torch")
    find = _torch_finder(gallery, k, choose_device(device)) if is_torch else _faiss_finder(gallery, k, backend)
    return score_predictions(data, _predictions(data, find, k, temperature), k=k)


def _default_k(data: ProbeData) -> int:
    """With more voters than a class has rows, a larger class would outvote it wherever it lay."""
    limits = [MOST_NEIGHBOURS, math.isqrt(len(data.train_y))]
    if data.task != "regression":
        sizes = np.bincount(data.train_y) if data.task == "classification" else data.train_y.sum(0)
        limits.append(int(np.quantile(sizes, 0.5, method="lower")))
    return max(1, min(limits))


def _predictions(
    data: ProbeData, find: Callable[[np.ndarray], _Neighbours], k: int, temperature: float
) -> Iterator[np.ndarray]:
    size, outputs = len(data.train_x), data.outputs
    step = max(_LEAST_QUERIES, _SCORES_AT_ONCE // size)
    with progress_bar(len(data.test_x), "kNN probe") as bar:
        for start in range(0, len(data.test_x), step):
            queries = unit_rows(data.test_x[start : start + step])
            rows, columns, cosines = find(queries)
            bounds = rows.searchsorted(np.arange(len(queries) + 1))
            weights = _vote_weights(cosines, bounds, k, temperature)
            if data.task == "classification":
                cells = rows * outputs + data.train_y[columns]
                yield np.bincount(cells, weights, len(queries) * outputs).reshape(-1, outputs)
            else:
                votes = csr_array((weights, columns, bounds), shape=(len(queries), size))
                yield votes @ data.train_y / votes.sum(1)[:, None]
            bar.update(len(queries))


def _vote_weights(cosines: np.ndarray, bounds: np.ndarray, k: int, temperature: float) -> np.ndarray:
    """Rows that tie for the last places share those places' votes."""
    starts, counts = bounds[:-1], np.diff(bounds)
    nearest = np.maximum.reduceat(cosines, starts).repeat(counts)
    weights = np.exp((cosines - nearest).astype(np.float64) / temperature)
    if (counts > k).any():
        is_last = cosines == np.minimum.reduceat(cosines, starts).repeat(counts)
        tied = np.add.reduceat(is_last, starts, dtype=np.int64)
        weights[is_last] *= ((k - counts + tied) / tied).repeat(tied)
    return weights


def _torch_finder(gallery: np.ndarray, k: int, device: torch.device) -> Callable[[np.ndarray], _Neighbours]:
    items = torch.from_numpy(gallery).to(device)

    def find(queries: np.ndarray) -> _Neighbours:
        with torch.autocast(device.type, enabled=False):
            cosines = inner_products(torch.from_numpy(queries).to(device), items)
        return _select_on_cpu(cosines.numpy(), k) if cosines.is_cpu else _select(cosines, k)

    return find


def _select(cosines: Tensor, k: int) -> _Neighbours:
    """Every cosine that is at least its row's k-th largest."""
    rows, columns = (cosines >= cosines.topk(k).values[:, -1:]).nonzero(as_tuple=True)
    return rows.cpu().numpy(), columns.cpu().numpy(), cosines[rows, columns].cpu().numpy()


def _select_on_cpu(cosines: np.ndarray, k: int) -> _Neighbours:
    """The same. NumPy's partition is vectorised, and several times as fast as torch's topk."""
    size = cosines.shape[1]
    step = max(1, _SCORES_PER_JOB // size)

    def select(start: int) -> np.ndarray:
        block = cosines[start : start + step]
        return np.flatnonzero(block >= np.partition(block, size - k)[:, size - k, None]) + start * size

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        cells = np.concatenate(list(pool.map(select, range(0, len(cosines), step))))
    return *np.divmod(cells, size), cosines.ravel()[cells]


def _faiss_finder(gallery: np.ndarray, k: int, backend: Backend) -> Callable[[np.ndarray], _Neighbours]:
    # FAISS breaks ties by position. In a seeded order, that is a fair draw even if rows come sorted by class.
    order = np.random.default_rng(0).permutation(len(gallery))
    search = exact_search(gallery[order], backend)

    def find(queries: np.ndarray) -> _Neighbours:
        cosines, columns = search(queries, k)
        return np.arange(len(queries)).repeat(k), order[columns.ravel()], cosines.ravel()

    return find
