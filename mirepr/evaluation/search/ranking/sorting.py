"""Standings from whole rows of float64 scores, for queries that have many relevant items or many ties."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from mirepr.evaluation.search.ranking.sides import Direction
from mirepr.evaluation.search.ranking.standings import Standings, Targets
from mirepr.evaluation.search.threads import Map, spans

SCORES_AT_ONCE = 2**23
_SCORES_PER_JOB = 2**19
_NUMBERS_PER_JOB = 2**17
_MOST_COMPARED = 4  # relevant items per query; past this, sorting a row is cheaper than a pass for each


def score_rows(direction: Direction, queries: np.ndarray, run: Map) -> np.ndarray:
    """The float64 scores of `queries` with the whole gallery."""
    left, gallery = torch.from_numpy(direction.queries.scaled(queries, np.float64)), direction.gallery
    scores = np.empty((len(queries), len(gallery)))

    def multiply(items: slice) -> None:
        right = torch.from_numpy(gallery.scaled(items, np.float64))
        torch.mm(left, right.T, out=torch.from_numpy(scores[:, items]))

    list(run(multiply, spans(len(gallery), max(256, _NUMBERS_PER_JOB // left.shape[1]))))
    return scores


def sorted_standings(direction: Direction, queries: np.ndarray, run: Map) -> Iterator[Standings]:
    for span in spans(len(queries), max(1, SCORES_AT_ONCE // len(direction.gallery))):
        yield from standings_among(direction, queries[span], score_rows(direction, queries[span], run), run)


def standings_among(direction: Direction, queries: np.ndarray, scores: np.ndarray, run: Map) -> Iterator[Standings]:
    """From a row of `scores` for each of `queries`."""

    def rank(span: slice) -> Standings:
        targets = Targets.of(direction, queries[span], lambda rows, items: scores[span][rows, items])
        low, high = targets.scores - targets.widths, targets.scores + targets.widths
        count = _by_comparing if low.shape[1] <= _MOST_COMPARED else _by_sorting
        return targets.standings(*count(scores[span], low, high))

    return run(rank, spans(len(queries), max(1, _SCORES_PER_JOB // scores.shape[1])))


def _by_comparing(scores: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Bytes are far quicker to add, where they can hold the count.
    count = partial(np.add.reduce, axis=2, dtype=np.uint8 if scores.shape[1] < 256 else np.int32)
    above = count((scores > high.T[:, :, None]).view(np.uint8)).T.astype(np.int64)
    return above, count((scores >= low.T[:, :, None]).view(np.uint8)).T - above


def _by_sorting(scores: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounding keeps the order and float32 sorts twice as fast, so only what it makes equal needs float64."""
    rounded = scores.astype(np.float32, order="C")
    rounded.sort()
    ends = np.array([row.searchsorted(x, "right") for row, x in zip(rounded, high.astype(np.float32), strict=True)])
    above, tied = scores.shape[1] - ends, np.ones_like(ends)
    before_own = np.take_along_axis(rounded, np.maximum(ends - 2, 0), 1)
    is_unsure = before_own >= low.astype(np.float32)
    for query in np.flatnonzero(is_unsure.any(1)):
        cells = query, np.flatnonzero(is_unsure[query])
        if len(cells[1]) <= _MOST_COMPARED:
            above[cells], tied[cells] = _by_comparing(scores[query, None], low[cells][None], high[cells][None])
        else:
            row = np.sort(scores[query])
            not_above = row.searchsorted(high[cells], "right")
            above[cells], tied[cells] = len(row) - not_above, not_above - row.searchsorted(low[cells])
    return above, tied


def standings_on_device(direction: Direction, queries: np.ndarray, device: torch.device) -> Iterator[Standings]:
    """The same in torch alone. float64 is exact whatever the caller has allowed for float32's products."""

    def moved(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(device)

    gallery = moved(direction.gallery.scaled(slice(None), np.float64))
    for span in spans(len(queries), max(1, SCORES_AT_ONCE // len(gallery))):
        scores = moved(direction.queries.scaled(queries[span], np.float64)) @ gallery.T
        targets = Targets.of(direction, queries[span], partial(_entries, scores))
        rows = scores.sort().values
        below = torch.searchsorted(rows, moved(targets.scores - targets.widths)).cpu().numpy()
        not_above = torch.searchsorted(rows, moved(targets.scores + targets.widths), right=True).cpu().numpy()
        yield targets.standings(len(gallery) - not_above, not_above - below)


def _entries(scores: torch.Tensor, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return scores[torch.from_numpy(rows), torch.from_numpy(columns)].cpu().numpy()
