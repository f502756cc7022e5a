"""Standings with no sort, for queries that have few relevant items.

Each float32 tile of scores is counted against every relevant item's score, by row and by column, so one sweep serves
both directions. The passes read the scores cut to 16 bits. The few that those cannot call are read in float32, and
the fewer that float32 cannot call are computed again in float64.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

import numpy as np
import torch

from mirepr.evaluation.search.ranking.sides import Direction
from mirepr.evaluation.search.ranking.standings import PairScores, Standings, Targets
from mirepr.evaluation.search.threads import Map, spans
from mirepr.pairs.kernels import inner_products

TILE_SHAPE = (1024, 2040)  # any wider, and a row's count would overflow its bytes
_TILES_PER_JOB = 4
_PAIRS_PER_JOB = 2048
_ROWS_PER_BYTE = 128
_LEVELS = 32_000  # a tile holds scores times this, so that they fill an int16
# If more than these shares of the scores are too close to call in 16 bits, or in float32, sorting is cheaper.
_MAX_NEAR_SHARE, _MAX_CLOSE_SHARE = 0.2, 0.01


def counted_standings(directions: list[Direction], queries: list[np.ndarray], run: Map) -> list[list[Standings] | None]:
    """For `queries` of the forward direction, and of the backward one if it is there. None means too many ties."""
    sides = directions[0].queries, directions[0].gallery
    # The longer side gives a tile its columns. It is scaled a block at a time, so only the shorter one is copied.
    short, long = (0, 1) if len(sides[0]) <= len(sides[1]) else (1, 0)
    edges = TILE_SHAPE if short == 0 else TILE_SHAPE[::-1]
    score_pairs = _score_relevant_pairs(directions, queries, run)
    counters = [_Counter(*each) for each in zip(directions, queries, score_pairs, edges, strict=False)]
    orders = [*(counter.order for counter in counters), np.arange(len(sides[1]))]
    blocks = [[order[span] for span in spans(len(order), edge)] for order, edge in zip(orders, edges, strict=False)]
    scaled = list(run(lambda rows: torch.from_numpy(sides[short].scaled(rows, np.float32, _LEVELS)), blocks[short]))

    def sweep(job: tuple[slice, int]) -> None:
        row_blocks, column_block = job
        columns = torch.from_numpy(sides[long].scaled(blocks[long][column_block], np.float32))
        for row_block in range(row_blocks.start, row_blocks.stop):
            block_of = {short: row_block, long: column_block}
            waiting = [side for side, counter in enumerate(counters) if counter.wants(block_of[side])]
            if waiting:
                scores = inner_products(scaled[row_block], columns)
                tile = scores.numpy(), scores.to(torch.int16).numpy()
            for side in waiting:
                items = blocks[1 - side][block_of[1 - side]]
                counters[side].add(*tile, block_of[side], items, by_row=side == short)

    list(run(sweep, product(spans(len(scaled), _TILES_PER_JOB), range(len(blocks[long])))))
    return [counter.standings() for counter in counters]


def _score_relevant_pairs(directions: list[Direction], queries: list[np.ndarray], run: Map) -> list[PairScores]:
    """For each direction, a look-up of its relevant pairs' exact scores. Most pairs serve both, and are scored once."""
    forward = directions[0]
    width = len(forward.gallery)

    def keys(side: int, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        return rows * width + items if side == 0 else items * width + rows

    every = np.sort(
        np.concatenate([keys(side, *directions[side].relevance.pairs(x)) for side, x in enumerate(queries)])
    )
    every = every[np.diff(every, prepend=-1) > 0]
    parts = run(lambda span: forward.exact_scores(*np.divmod(every[span], width)), spans(len(every), _PAIRS_PER_JOB))
    scores = np.concatenate([np.empty(0), *parts])
    return [lambda *pairs, side=side: scores[every.searchsorted(keys(side, *pairs))] for side in range(len(queries))]  # type: ignore[misc]


class _Block:
    """The counts so far for the queries along one edge of a tile."""

    def __init__(self, direction: Direction, queries: np.ndarray, score_pairs: PairScores) -> None:
        self.targets = targets = Targets.of(direction, queries, lambda rows, items: score_pairs(queries[rows], items))
        # float32's error in a sum of D terms grows with D, and with the size that the sum reaches.
        error = (max(direction.queries.features.shape[1], 48) + 16) * 2**-25
        margins = error * (direction.queries.lengths[queries, None] / 8 + abs(targets.scores)) + 1e-35
        self.low, self.high = _LEVELS * (targets.scores - margins), _LEVELS * (targets.scores + margins)
        levels = np.nan_to_num([np.trunc(self.low) - 1, self.high], nan=2**15 - 1)
        self.levels = levels.transpose(2, 0, 1).astype(np.int16, order="C")  # slot, below or at the top, query
        self.above, self.tied = np.zeros((2, *margins.shape), np.int64)


class _Counter:
    def __init__(self, direction: Direction, queries: np.ndarray, score_pairs: PairScores, edge: int) -> None:
        self.direction, counts = direction, direction.relevance.counts
        priority = np.zeros(len(counts), np.int16)
        priority[queries] = -1 - counts[queries]
        # Tiles then hold queries with like numbers of relevant items, and the other rows come last.
        self.order = np.argsort(priority, kind="stable")
        self.blocks = [_Block(direction, self.order[span], score_pairs) for span in spans(len(queries), edge)]
        self._allowance = 2 * counts[queries].sum() + 10_000.0
        self._lock = threading.Lock()

    def wants(self, block: int) -> bool:
        return block < len(self.blocks) and self._allowance >= 0

    def add(self, scores: np.ndarray, levels: np.ndarray, index: int, items: np.ndarray, *, by_row: bool) -> None:
        """Counts a tile, whose rows or columns are the queries of one block. `items` are along its other edge."""
        block = self.blocks[index]
        size = len(block.above)
        with _unbuffered():
            counted = _count(levels[:size] if by_row else levels[:, :size], block.levels, by_row=by_row)
        if counted is None:
            self._allowance = -np.inf
            return
        above, (slots, rows, columns) = counted
        queries, others = (rows, columns) if by_row else (columns, rows)
        values, cells = scores[rows, columns], queries * above.shape[1] + slots
        is_above = values > block.high.take(cells)
        close = np.flatnonzero(~is_above & (values >= block.low.take(cells)))
        with self._lock:
            self._allowance += _MAX_CLOSE_SHARE * scores.size - len(close)
        if self._allowance >= 0:
            gaps, widths = self._gaps(block.targets, cells[close], items[others[close]])
            is_above[close] = gaps > widths
            above += np.bincount(cells[is_above], minlength=above.size).reshape(above.shape)
            tied = np.bincount(cells[close[abs(gaps) <= widths]], minlength=above.size).reshape(above.shape)
            with self._lock:
                block.above += above
                block.tied += tied

    def _gaps(self, targets: Targets, cells: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each item's exact score is above that of a cell of `targets`, and the width of a tie there."""
        gaps, others = np.zeros(len(cells)), np.flatnonzero(items != targets.items.take(cells))
        queries = targets.queries[cells[others] // targets.items.shape[1]]
        gaps[others] = self.direction.exact_scores(queries, items[others]) - targets.scores.take(cells[others])
        return gaps, targets.widths.take(cells)

    def standings(self) -> list[Standings] | None:
        if self._allowance < 0:
            return None
        return [block.targets.standings(block.above, block.tied) for block in self.blocks]


def _count(levels: np.ndarray, bounds: np.ndarray, *, by_row: bool) -> tuple[np.ndarray, tuple[np.ndarray, ...]] | None:
    """For each query and slot, how many levels are above its bounds. And the slot, row and column of those within."""
    height, width = levels.shape
    # Flags are added eight at a time, as the bytes of a word. Rows and columns are filled out to suit.
    flags = np.empty((2, height + -height % (8 if by_row else _ROWS_PER_BYTE), width + -width % 8), bool)
    flags[:, height:], flags[:, :, width:] = False, False
    above_low, above_high = flags.view(np.int64).reshape(2, -1)
    words = torch.from_numpy(above_high).view(-1, 1 if by_row else _ROWS_PER_BYTE, flags.shape[2] // 8)
    sums, places, differences = [], [], []
    for low_and_high in bounds[..., None] if by_row else bounds[:, :, None]:
        np.greater(levels, low_and_high, out=flags[:, :height, :width])
        sums.append(words.sum(2 if by_row else 1))
        places.append(_true_places(above_low != above_high))
        differences.append(above_low[places[-1]] ^ above_high[places[-1]])
    if not sums:
        return np.empty((bounds.shape[2], 0), np.int64), (np.empty(0, np.int64),) * 3
    is_near = np.concatenate(differences).view(bool)
    if np.count_nonzero(is_near) > _MAX_NEAR_SHARE * levels.size + 2 * bounds.size:
        return None
    word, byte = np.divmod(is_near.nonzero()[0], 8)
    slots = np.repeat(np.arange(len(bounds)), [len(each) for each in places])[word]
    counts = torch.stack(sums).view(torch.uint8).sum(2 if by_row else 1).numpy()[:, : bounds.shape[2]]
    return counts.T, (slots, *np.divmod(8 * np.concatenate(places)[word] + byte, flags.shape[2]))


def _true_places(flags: np.ndarray) -> np.ndarray:
    """`np.flatnonzero`, but quicker where few are true. The number of flags is a multiple of 8."""
    words = flags.view(np.int64)
    places = (words != 0).nonzero()[0]
    within = words[places].view(bool).nonzero()[0]
    return 8 * places[within >> 3] + (within & 7)


@contextmanager
def _unbuffered() -> Iterator[None]:
    """NumPy would copy a broadcast operand through a buffer, which takes longer than comparing it."""
    size = np.setbufsize(16)
    try:
        yield
    finally:
        np.setbufsize(size)
