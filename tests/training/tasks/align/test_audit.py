import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pair_data import SMALL, TOWERS, paired
from sklearn.metrics import roc_auc_score

import mirepr
from mirepr.training.tasks.align.module import TowerModule

RELEASED = Path(__file__).parents[3] / "released" / "align"


@pytest.fixture
def trained_on(monkeypatch):
    """The rows of each model so far. A None at its head stops the audit at its third model."""
    seen, original = [], TowerModule.__init__

    def recording(module, data, splits, settings):
        if len(seen) == 3 and seen[0] is None:
            raise KeyboardInterrupt
        seen.append(np.concatenate([splits.train, splits.validation]))
        original(module, data, splits, settings)

    monkeypatch.setattr(TowerModule, "__init__", recording)
    return seen


def test_shuffled_pairs_are_found_by_models_that_never_saw_them(tmp_path, trained_on):
    a, b = paired(400)
    b[:40], ids = np.roll(b[:40], 1, axis=0), np.arange(400) // 2
    result = mirepr.audit(a, b, ids=ids, folds=2, out=tmp_path, **SMALL | {"epochs": 2})
    assert roc_auc_score(np.arange(400) < 40, -result.pmi) > 0.98
    assert all(pair["row"] < 40 and pair["id"] == str(pair["row"] // 2) for pair in result.worst(20))
    for row, fold in enumerate(result.fold):
        assert all(ids[row] not in ids[rows] for rows in trained_on[2 * fold : 2 * fold + 2])
    assert json.loads((tmp_path / "metrics.json").read_text()) == result.summary()
    assert np.array_equal(mirepr.audit(a, b, ids=ids, out=tmp_path).pmi, result.pmi)
    assert len(trained_on) == 4


def test_a_stopped_audit_keeps_its_finished_folds(tmp_path, trained_on):
    (a, b), options = paired(90), TOWERS | {"epochs": 1, "folds": 2, "seed": 4}
    trained_on.append(None)
    with pytest.raises(KeyboardInterrupt):
        mirepr.audit(a, b, out=tmp_path, **options)
    trained_on.clear()
    resumed = mirepr.audit(a, b, out=tmp_path, device="cpu")
    assert len(trained_on) == 2
    assert np.array_equal(resumed.pmi, mirepr.audit(a, b, **options).pmi)

    (tmp_path / "pairs.csv").write_text("row,pmi\n1,2\n")
    with pytest.raises(ValueError, match=r"pairs\.csv is damaged"):
        mirepr.audit(a, b, out=tmp_path)


@pytest.mark.parametrize("name", ["audit", "stopped_audit"])
def test_released_audits_open_and_resume_with_the_same_numbers(name, tmp_path):
    folder, expected = shutil.copytree(RELEASED, tmp_path / "released"), pd.read_csv(RELEASED / "audit" / "pairs.csv")
    for _ in range(2):
        result = mirepr.audit(folder / "a.csv", folder / "b.csv", out=folder / name, device="cpu")
        assert np.array_equal(result.fold, expected["fold"])
        np.testing.assert_allclose(result.pmi, expected["pmi"], atol=1e-12 if name == "audit" else 5e-3)
