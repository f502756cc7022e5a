import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage

from mirepr.evaluation.search import duplicates


@given(st.integers(0, 10**6), st.sampled_from([0.8, 0.97, 0.995]))
def test_groups_equal_single_linkage(seed, threshold):
    x = np.random.default_rng(seed).normal(size=(60, 3))
    clusters = fcluster(linkage(x, "single", "cosine"), 1 - threshold, "distance")
    expected = [rows for label in set(clusters) if len(rows := np.flatnonzero(clusters == label).tolist()) > 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(duplicates, "_TILE_SIZE", 16)
        assert sorted(each.tolist() for each in duplicates.find_duplicates(x, threshold)) == sorted(expected)


def test_copies_reach_a_threshold_of_one():
    x = np.random.default_rng(0).normal(size=(200, 768))
    assert [each.tolist() for each in duplicates.find_duplicates(np.tile(x, (2, 1)), 1)] == [
        [i, i + 200] for i in range(200)
    ]
