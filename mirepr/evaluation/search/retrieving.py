"""Retrieval metrics for embeddings from any model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from mirepr.arrays import unit_rows
from mirepr.data.tables.reading import as_table
from mirepr.data.tables.table import Table
from mirepr.evaluation.search.exact import Metric, check_metric
from mirepr.evaluation.search.hubness import with_biases
from mirepr.evaluation.search.index import Kind, bias_for
from mirepr.evaluation.search.judgements import names_as_text
from mirepr.evaluation.search.ranking.methods import exact_standings, searched_standings, with_ties_by_name
from mirepr.evaluation.search.ranking.metrics import RankMetrics
from mirepr.evaluation.search.ranking.sides import Direction, Relevance, Side
from mirepr.evaluation.search.ranking.standings import Standings, joined
from mirepr.evaluation.search.relevant import find_relevant
from mirepr.evaluation.search.results import RetrievalResult
from mirepr.evaluation.search.threads import thread_map
from mirepr.hardware import choose_device

# With fewer than this, the sets of queries that share an item are fixed classes, and not a sample of things.
_FEWEST_GROUPS = 50


def retrieval(
    queries: Any,
    gallery: Any = None,
    query_ids: Any = None,
    gallery_ids: Any = None,
    ks: Sequence[int] = (1, 5, 10),
    *,
    qrels: Any = None,
    metric: Metric = "cosine",
    matching: Sequence[int] = (5,),
    both_directions: bool = True,
    confidence: float = 0.95,
    index: Kind | None = None,
    hubness: Any = None,
    leave_out: Any = None,
    ties: Literal["average", "trec"] = "average",
    device: str | torch.device = "cpu",
) -> RetrievalResult:
    """Score how well each query finds its relevant items, from exact ranks.

    Args:
        queries: Embeddings, as an array, a tensor, a data frame or a file. Named columns are matched by name.
        gallery: The same. With none, the queries are searched against each other, each leaving itself out.
        query_ids: Numbers or text. An item is relevant where its id equals the query's. The default is the tables'
            labels, or else the key that they share. With no ids, row i of the gallery is relevant to query i.
        gallery_ids: The same for the gallery.
        ks: The cut-offs for hit rate, recall, precision and nDCG.
        qrels: Graded judgements, as a dict such as ``{"q1": {"d7": 2}}``, or a file in TREC's or BEIR's format. The
            ids then only name the rows. A grade above 0 is relevant, even if the gallery lacks the item.
        metric: "cosine" or "dot".
        matching: The values of N for 1:N matching accuracy.
        both_directions: Whether to score the gallery as queries too, under `reverse`.
        confidence: The level of the intervals.
        index: "ivf" or "hnsw" scores the lists that such an index returns, of 100 items or the largest k.
            Matching accuracy needs exact ranks, and is then left out.
        hubness: Embeddings of typical queries, such as the training ones, or the biases that `hubness_bias` makes of
            them. A tuple with the same for typical gallery items corrects both directions. "queries" uses the rows
            that are being scored.
        leave_out: For each query, the gallery row that is the query itself, or -1. By default these are found where
            the gallery holds the queries. False leaves nothing out.
        ties: "average" gives each metric its mean over the orders of tied items. "trec" orders them by id, from
            last to first, as trec_eval does.
        device: "cuda" ranks on a GPU, in float64. "auto" does so if there is one. "mps" has no float64, and
            ranks on the CPU.

    >>> images, captions = [[1, 0], [0, 1]], [[1, 0.1], [0.2, 1], [0.1, 1]]
    >>> result = retrieval(images, captions, ["cat", "dog"], ["cat", "cat", "dog"])
    >>> result.hit_rate[1], result.recall[1], round(result.reverse.hit_rate[1], 2)
    (1.0, 0.75, 0.67)
    >>> judged = retrieval(images, captions, ["q1", "q2"], ["a", "b", "c"], qrels={"q1": {"a": 1, "b": 2}})
    >>> judged.per_query["ndcg"].round(2).tolist(), judged.skipped
    ([0.86], 1)
    """
    check_metric(metric)
    ks, matching = whole_numbers(ks, "ks", 1), whole_numbers(matching, "matching", 2)
    if not ks or not 0 < confidence < 1:
        raise ValueError(f"ks needs a value and confidence must be between 0 and 1, got {ks} and {confidence}")
    if ties not in ("average", "trec"):
        raise ValueError(f'ties must be "average" or "trec", got {ties!r}')
    target = choose_device(device)
    tables = [as_table(queries, "queries"), *([] if gallery is None else [as_table(gallery, "gallery")])]
    relevant = find_relevant(tables, query_ids, gallery_ids, qrels, leave_out, both=both_directions)
    features = [table.features for table in relevant.tables]
    if hubness is not None:
        features, metric = _corrected(relevant.tables, hubness, metric, len(relevant.relevances)), "dot"

    with thread_map(len(features[0]) * features[-1].size) as run:
        sides = [Side.of(each, run, cosine=metric == "cosine") for each in features]
        pairs = [(sides[0], sides[-1]), (sides[-1], sides[0])]
        directions = [Direction(*pair, each) for pair, each in zip(pairs, relevant.relevances, strict=False)]
        found: list[tuple[Iterable[Standings], float | None]]
        if index in (None, "flat"):
            found = [(blocks, None) for blocks in exact_standings(directions, target, run)]
        else:
            found, matching = [searched_standings(each, index, metric, max(ks), run) for each in directions], []

        def summarise(side: int) -> RetrievalResult:
            direction, (blocks, index_recall) = directions[side], found[side]
            if ties == "trec":
                item_names = np.array(names_as_text(relevant.names[side - 1], "ids"), object)
                blocks = with_ties_by_name(direction, blocks, item_names, run)
            metrics = RankMetrics(direction.relevance, direction.sizes, ks, matching)
            return summarised(blocks, metrics, relevant.names[side], confidence, index_recall=index_recall)

        *reverse, result = map(summarise, reversed(range(len(directions))))
    return replace(result, reverse=reverse[0]) if reverse else result


def whole_numbers(values: Sequence[int] | int, name: str, least: int) -> list[int]:
    numbers = np.atleast_1d(values)
    if numbers.size and (numbers.dtype.kind not in "iu" or numbers.min() < least):
        raise ValueError(f"{name} must be whole numbers of at least {least}, got {values}")
    return sorted(set(numbers.tolist()))


def _corrected(tables: list[Table], hubness: Any, metric: Metric, directions: int) -> list[np.ndarray]:
    """Queries and a gallery whose inner products are the corrected scores."""
    sides = [tables[0], tables[-1]]
    if isinstance(hubness, str) and hubness == "queries":
        hubness = tuple(sides)
    references = hubness if isinstance(hubness, tuple) and len(hubness) <= 2 else (hubness,)
    biases = [np.zeros(len(side)) for side in sides]
    for side, reference in enumerate(references[:directions]):
        biases[1 - side] = bias_for(sides[1 - side], reference, metric)
    features = [unit_rows(side.features) if metric == "cosine" else side.features for side in sides]
    return with_biases(features[0], features[1], biases)


def summarised(
    blocks: Iterable[Standings], metrics: RankMetrics, names: np.ndarray, confidence: float = 0.95, **fields: Any
) -> RetrievalResult:
    """The result for one direction. `names` has one for every query, scored or not."""
    relevance = metrics.relevance
    per_query: dict[str, np.ndarray] = {}
    place = np.zeros(len(names), np.int64)
    place[relevance.scored] = np.arange(len(relevance.scored))
    for block in joined(blocks):
        for name, values in metrics(block).items():
            per_query.setdefault(name, np.empty(len(relevance.scored)))[place[block.queries]] = values
    skipped = len(names) - len(relevance.scored)
    return RetrievalResult.of(
        per_query, confidence, skipped=skipped, query_ids=names[relevance.scored], groups=_groups(relevance), **fields
    )


def _groups(relevance: Relevance) -> np.ndarray | None:
    """Queries with the same best item, such as the captions of one image, succeed and fail together."""
    scored = relevance.scored
    if not relevance.counts[scored].all():
        return None
    groups = relevance.items[relevance.starts[scored]]
    return groups if _FEWEST_GROUPS <= np.count_nonzero(np.bincount(groups)) < len(groups) else None
