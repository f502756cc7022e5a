"""Simulates how often `compare_retrieval` finds a difference between equal systems, and how often its interval holds.

python evaluation/paired_test_level.py [TRIALS]
"""

import sys
from dataclasses import replace

import numpy as np
from reporting import print_markdown

from mirepr.evaluation import compare_retrieval, retrieval
from mirepr.evaluation.search import comparison

METRICS = ("hit_rate@1", "ndcg@10", "map", "median_rank")
POPULATION = 20_000  # images, in galleries of 200


def population(random, noises, captions):
    """Two systems' scores. Each sees an image through its own noise, which that image's captions then share."""
    ids, systems = np.arange(200).repeat(captions), [[], []]
    for _ in range(POPULATION // 200):
        truth = random.normal(size=(200, 8))
        texts = truth[ids] + 0.3 * random.normal(size=(len(ids), 8))
        for parts, noise in zip(systems, noises, strict=True):
            images = truth + noise * random.normal(size=truth.shape)
            parts.append(retrieval(texts, images, ids, np.arange(200), (1, 10), both_directions=False))
    return [
        replace(x[0], per_query={name: np.concatenate([p.per_query[name] for p in x]) for name in METRICS})
        for x in systems
    ]


def sampled(random, systems, images, captions, *, is_null):
    """The queries of some images. Under the null hypothesis, a coin says which system is which for each image."""
    chosen = random.integers(POPULATION, size=images)
    rows, groups = (chosen[:, None] * captions + np.arange(captions)).ravel(), np.arange(images).repeat(captions)
    is_swapped = (random.random(images) < 0.5 * is_null)[groups]
    return [
        replace(
            mine,
            per_query={
                name: np.where(is_swapped, theirs.per_query[name][rows], mine.per_query[name][rows]) for name in METRICS
            },
            query_ids=groups,
            groups=groups,
            queries=len(rows),
        )
        for mine, theirs in (systems, systems[::-1])
    ]


def main(trials=1000):
    # A randomisation test has its level at any number of draws, and fewer are quicker.
    comparison._DRAWS = comparison._DRAWS_FOR_MEDIANS = 399
    random, rows = np.random.default_rng(0), []
    for images, captions, groups in ((20, 1, None), (200, 1, None), (100, 5, None), (100, 5, False)):
        equal, unequal = (population(random, noises, captions) for noises in ((0.8, 0.8), (0.7, 0.8)))
        truth = {
            name: np.subtract(*((np.median if "median" in name else np.mean)(x.per_query[name]) for x in unequal))
            for name in METRICS
        }
        rejected, covered = [], []
        for seed in range(trials):
            null = compare_retrieval(*sampled(random, equal, images, captions, is_null=True), groups=groups, seed=seed)
            real = compare_retrieval(
                *sampled(random, unequal, images, captions, is_null=False), groups=groups, seed=seed
            )
            rejected.append([null[name].p_value <= 0.05 for name in METRICS])
            covered.append([real[name].interval[0] <= truth[name] <= real[name].interval[1] for name in METRICS])
        title = (
            f"{images}"
            if captions == 1
            else f"{images} images × {captions} captions" + ", `groups=False`" * (groups is False)
        )
        rows.append(
            [title, *(f"{a:.1%} / {b:.1%}" for a, b in zip(np.mean(rejected, 0), np.mean(covered, 0), strict=True))]
        )
    print_markdown(["queries", *METRICS], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
