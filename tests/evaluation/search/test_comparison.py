from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from mirepr.evaluation import RetrievalResult, compare_retrieval, retrieval
from mirepr.evaluation.search import comparison


def two_systems(random, images=60, captions=1, noises=(1, 1)):
    """Each sees an image through its own noise, which the image's captions then share."""
    truth, ids = random.normal(size=(images, 4)), np.arange(images).repeat(captions)
    texts = truth[ids] + 0.1 * random.normal(size=(len(ids), 4))
    options = {"ks": [5], "matching": [], "both_directions": False}
    return [
        retrieval(texts, truth + x * random.normal(size=truth.shape), ids, np.arange(images), **options) for x in noises
    ]


def test_it_equals_the_exact_permutation_test():
    first, second = two_systems(np.random.default_rng(3), images=12, noises=(0.7, 1))
    found = compare_retrieval(first, second)
    assert set(found) == set(first.intervals)
    for name in ("map", "hit_rate@5"):
        gaps = first.per_query[name] - second.per_query[name]

        def p_value(shift, gaps=gaps):
            return stats.permutation_test([gaps - shift], np.mean, permutation_type="samples", vectorized=True).pvalue

        assert found[name].difference == pytest.approx(first.as_dict()[name] - second.as_dict()[name])
        assert found[name].p_value == pytest.approx(p_value(0), abs=0.03)
    gaps = first.per_query["map"] - second.per_query["map"]
    assert [p_value(end, gaps) for end in found["map"].interval] == pytest.approx([0.05, 0.05], abs=0.01)


@pytest.mark.parametrize("captions", [1, 5])
def test_it_holds_its_level_even_where_captions_share_an_image(captions, monkeypatch):
    monkeypatch.setattr(comparison, "_DRAWS", 399)
    monkeypatch.setattr(comparison, "_DRAWS_FOR_MEDIANS", 1)
    random = np.random.default_rng(0)
    pairs = [two_systems(random, captions=captions) for _ in range(300)]
    found = [compare_retrieval(*pair, seed=seed)["map"] for seed, pair in enumerate(pairs)]
    assert 0.02 <= np.mean([each.p_value <= 0.05 for each in found]) <= 0.08
    assert all((each.p_value <= 0.05) == (each.interval[0] * each.interval[1] > 0) for each in found)
    if captions > 1:
        assert np.mean([compare_retrieval(*pair, groups=False)["map"].p_value <= 0.05 for pair in pairs[:80]]) > 0.15


def test_queries_are_paired_by_id_and_through_files(tmp_path):
    first, second = two_systems(np.random.default_rng(0), noises=(0.3, 1))
    expected = compare_retrieval(first, second)
    assert expected["map"].interval[0] > 0 > expected["median_rank"].interval[1]
    turned = replace(
        second, query_ids=second.query_ids[::-1], per_query={a: b[::-1] for a, b in second.per_query.items()}
    )
    turned.save(tmp_path / "b.json")
    assert compare_retrieval(first, tmp_path / "b.json") == expected
    assert RetrievalResult.load(tmp_path / "b.json") == second

    with pytest.raises(ValueError, match="same queries"):
        compare_retrieval(first, replace(second, query_ids=second.query_ids + 1))
    with pytest.raises(OSError, match="exists"):
        first.save(tmp_path / "b.json")
    (tmp_path / "means.json").write_text('{"map": 0.5}')
    with pytest.raises(ValueError, match="each query's scores"):
        compare_retrieval(first, tmp_path / "means.json")


def test_a_system_does_not_differ_from_itself_and_three_queries_prove_nothing():
    first, _ = two_systems(np.random.default_rng(0))
    assert {(x.difference, x.p_value) for x in compare_retrieval(first, first).values()} == {(0, 1)}
    few = compare_retrieval(retrieval(np.eye(3), 2 * np.eye(3)), retrieval(np.eye(3), -np.eye(3)))["hit_rate@1"]
    assert (few.difference, few.interval, few.p_value) == (1, (-1, 1), pytest.approx(0.25, abs=0.02))
