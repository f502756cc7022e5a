import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from search_data import clustered

from mirepr.data import Table
from mirepr.evaluation import Index
from mirepr.provenance import Maker

RELEASED = Path(__file__).parents[2] / "released" / "indexes"
KINDS = ["flat", "ivf", "hnsw"]


def reloaded(index, folder):
    index.save(folder / "saved.index")
    return Index.load(folder / "saved.index")


@pytest.mark.parametrize("kind", ["flat", "ivf", "hnsw"])
@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_an_index_reports_its_true_recall_and_survives_saving(kind, metric, tmp_path):
    gallery, queries = clustered(3000, 50, 1, 32)[0], clustered(100, 500, 2, 32)[0]
    ids = np.array([f"é{row}" for row in range(3000)])
    index = Index(gallery, ids, kind=kind, metric=metric, effort=2)
    scores = queries @ gallery.T / (np.linalg.norm(gallery, axis=1) if metric == "cosine" else 1)
    found = index.search(queries, 10)
    recall = np.mean([np.isin(*pair) for pair in zip(found.rows, np.argsort(-scores)[:, :10], strict=True)])
    assert index.measure_recall(queries, 10) == pytest.approx(recall)
    assert (recall == 1) == (kind == "flat")
    assert np.array_equal(found.ids, ids[found.rows])

    index.save(tmp_path / "gallery.index")
    loaded = Index.load(tmp_path / "gallery.index")
    assert all(map(np.array_equal, loaded.search(queries, 10), found))
    assert loaded.measure_recall(queries, 10) == pytest.approx(recall)


def test_a_neighbour_that_was_not_found_has_no_id():
    gallery = clustered(400, 10, 1)[0]
    found = Index(gallery, kind="ivf", effort=1).search(gallery[:2], k=1000)
    assert found.rows.shape == (2, 400)
    assert (found.rows < 0).any()
    assert np.array_equal(found.ids.mask, found.rows < 0)


@pytest.mark.parametrize("kind", ["flat", "ivf", "hnsw"])
def test_an_index_works_after_faiss_is_patched_for_torch(kind, tmp_path):
    """pytorch-metric-learning does this when it is imported."""
    import faiss.contrib.torch_utils  # noqa: F401

    gallery = clustered(100, 10, 1)[0]
    Index(gallery, kind=kind).save(tmp_path / "a.index")
    index = Index.load(tmp_path / "a.index")
    assert index.search(gallery, k=1).rows.ravel().tolist() == list(range(100))
    assert isinstance(index.vectors, np.ndarray)


@pytest.mark.parametrize("kind", KINDS)
def test_released_indexes_give_the_same_numbers(kind, tmp_path):
    expected, index = json.loads((RELEASED / "expected.json").read_text()), Index.load(RELEASED / f"{kind}.index")
    for each in (index, reloaded(index, tmp_path)):
        found = each.search(expected["queries"], 3)
        assert found.ids.tolist() == expected[kind]["ids"]
        np.testing.assert_allclose(found.scores, expected[kind]["scores"], rtol=1e-6)
        assert each.has_ids == (kind != "flat")


def test_a_saved_index_matches_columns_by_name_and_refuses_another_model(tmp_path):
    x, names = clustered(40, 10, 1, 4)[0], [f"item {row}" for row in range(40)]
    frame = pd.DataFrame(x, columns=list("wxyz")).assign(id=names)
    index = reloaded(Index(frame), tmp_path)
    assert index.search(frame[list("zxwy")].rename(columns=str.upper), 1).ids.ravel().tolist() == names
    with pytest.raises(ValueError, match="column named 'z'"):
        index.search(frame.rename(columns={"z": "v"}))

    table = Table(x, made_by=Maker("1", "the first"))
    index = reloaded(Index(table), tmp_path)
    assert index.search(table, 1).rows.ravel().tolist() == list(range(40))
    with pytest.raises(ValueError, match="different models.*the second.*the first"):
        index.search(replace(table, made_by=Maker("2", "the second")))


@pytest.mark.parametrize("ids", [[2**70, 2**70 + 1, 5], ["a" * 5000, *map(str, range(99))], ["1", "1,000", "01"]])
def test_ids_stay_exact(ids, tmp_path):
    gallery = np.eye(len(ids))
    assert reloaded(Index(gallery, ids), tmp_path).search(gallery, 1).ids.ravel().tolist() == ids
    assert (tmp_path / "saved.index").stat().st_size < 60_000


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e25, 1e-25])
def test_inner_products_beyond_float32_are_right(kind, scale, tmp_path):
    gallery, queries = (scale * clustered(rows, 5, rows)[0].astype(float) for rows in (50, 7))
    found, scores = reloaded(Index(gallery, kind=kind, metric="dot"), tmp_path).search(queries, 3), queries @ gallery.T
    assert np.array_equal(found.rows, np.argsort(-scores)[:, :3])
    np.testing.assert_allclose(found.scores, -np.sort(-scores)[:, :3], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_row_named_is_left_out(kind):
    gallery = np.array([[1, 0], [1, 0], [1, 1], [0, 1]])
    found = Index(gallery, kind=kind).search(gallery[[0, 1, 3]], 2, leave_out=[0, 1, -1])
    assert found.rows.tolist() == [[1, 2], [0, 2], [3, 2]]
    assert Index(gallery, kind=kind).search(gallery, 9, leave_out=np.arange(4)).rows.shape == (4, 3)


def test_other_files_are_refused(tmp_path):
    Index(np.eye(3), kind="hnsw").save(tmp_path / "a.index")
    arrays = dict(np.load(tmp_path / "a.index"))
    for changed, message in ((arrays | {"faiss": arrays["faiss"][:30]}, "damaged"), ({"x": np.eye(2)}, "not an index")):
        np.savez(tmp_path / "b.npz", **changed)
        with pytest.raises(ValueError, match=message):
            Index.load(tmp_path / "b.npz")
