import json
import math
import signal

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import mirepr
from mirepr.data import Table
from mirepr.evaluation import retrieval
from mirepr.training.loop import checkpoints
from mirepr.training.tasks.align.module import TowerModule
from mirepr.training.tasks.align.pairs_file import read_scored_pairs

SMALL = {"hidden": 32, "dim": 16, "epochs": 6, "lr": 0.01, "weight_decay": 0.1, "device": "cpu", "progress": False}


def paired(rows, noise=0.1, seed=0):
    """Two views of four hidden causes, on very different scales."""
    random, mixing = np.random.default_rng(seed), np.random.default_rng(99)
    causes = random.normal(size=(rows, 4))
    a, b = (causes @ mixing.normal(size=(4, width)) + noise * random.normal(size=(rows, width)) for width in (7, 5))
    return 1000 * a + 5000, np.column_stack([np.tanh(b / 3) / 100, np.ones(rows)])


@pytest.mark.parametrize("loss", mirepr.list_losses())
def test_every_loss_matches_new_rows(loss, tmp_path, device):
    a, b = paired(600)
    before = a.copy()
    run = mirepr.align(a, torch.tensor(b), out=tmp_path, loss=loss, **SMALL | {"device": device.type})
    assert np.array_equal(a, before)
    assert (run.metrics["train_rows"], run.metrics["validation_rows"], run.metrics["test_rows"]) == (432, 48, 120)

    model, test = mirepr.load_aligner(tmp_path), read_scored_pairs(run)["split"] == "test"
    assert retrieval(model.embed_a(a[test]), model.embed_b(b[test])).mrr == pytest.approx(run.metrics["mrr"], abs=0.01)
    new_a, new_b = paired(100, seed=1)
    assert retrieval(model.embed_a(new_a), model.embed_b(new_b)).hit_rate[5] > 0.7


@pytest.mark.parametrize("loss", ["pcc", "drfc"])
def test_the_pmi_is_calibrated_on_gaussians(loss, tmp_path):
    def sample(rows, seed):
        x, noise = np.random.default_rng(seed).normal(size=(2, rows, 2))
        return x, 0.8 * x + 0.6 * noise

    mirepr.align(*sample(6000, 0), out=tmp_path, loss=loss, test=0, validation=0.2, noise=0, **SMALL)
    model, (x, y) = mirepr.load_aligner(tmp_path), sample(20_000, 1)
    true_pmi = (y**2 / 2 - (y - 0.8 * x) ** 2 / (2 * 0.36) - math.log(0.6)).sum(1)
    assert model.pmi(x, y).mean() == pytest.approx(-2 * math.log(0.6), abs=0.15)
    assert np.corrcoef(model.pmi(x, y), true_pmi)[0, 1] > 0.7
    assert np.exp(model.pmi(x, np.roll(y, 1, axis=0))).mean() == pytest.approx(1, abs=0.1)


def test_unrelated_rows_have_no_pmi_and_stop_early(tmp_path):
    (a, _), (_, b) = paired(1000), paired(1000, seed=1)
    run = mirepr.align(a, b, out=tmp_path, **SMALL | {"epochs": 50, "patience": 2})
    assert abs(run.metrics["mean_pmi"]) < 0.1
    assert run.metrics["epochs"] == run.metrics["best_epoch"] + 2


def test_test_rows_have_no_effect_on_the_model(tmp_path):
    a, b = paired(200)
    changed = a.copy()
    changed[::4] = -changed[::4]
    first, second = (
        mirepr.align(x, b, out=tmp_path / str(i), test=slice(None, None, 4), **SMALL)
        for i, x in enumerate((a, changed))
    )
    assert first.aligner_file.read_bytes() == second.aligner_file.read_bytes()
    train = read_scored_pairs(first)["split"] == "train"
    np.testing.assert_allclose(mirepr.load_aligner(first.folder).towers[0].mean, a[train].mean(0), rtol=1e-6)


def test_equal_ids_stay_together_and_are_relevant_to_each_other(tmp_path):
    a, b = (x.repeat(3, axis=0) for x in paired(100))
    ids = np.array([f"={row // 3}" for row in range(300)])
    run = mirepr.align(a, b, out=tmp_path, ids=ids, labels=a[:, 0] > 5000, **SMALL)
    pairs = read_scored_pairs(run)
    assert (pairs["split"].reshape(100, 3) == pairs["split"][::3, None]).all()
    assert pairs["id"][0] == "'=0"  # not a formula to a spreadsheet
    assert run.metrics["recall@1"] == pytest.approx(run.metrics["hit_rate@1"] / 3)
    assert run.metrics["by_label"]["hit_rate@1"] >= run.metrics["hit_rate@1"] > 0.5
    with pytest.raises(ValueError, match="id '=0' has rows both"):
        mirepr.align(a, b, out=tmp_path / "straddled", ids=ids, test=[0, 10, 20])


def test_a_stopped_run_resumes_to_the_same_model(tmp_path, monkeypatch):
    (a, b), options = paired(300, noise=2), SMALL | {"epochs": 30, "patience": 3}
    whole, original = mirepr.align(a, b, out=tmp_path / "whole", **options), TowerModule.batch_loss
    assert 3 < whole.metrics["epochs"] < 30

    def interrupted(module, batch, index):
        if len(module.history) == 3:
            signal.raise_signal(signal.SIGINT)
        return original(module, batch, index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "_CHECKPOINT_TIME_SHARE", 1e9)
        patch.setattr(TowerModule, "batch_loss", interrupted)
        mirepr.align(a, b, out=tmp_path / "stopped", **options)
    for _ in range(2):  # the second time, from the epoch that it stopped early at
        resumed = mirepr.align(a, b, out=tmp_path / "stopped", **options)
        assert resumed.aligner_file.read_bytes() == whole.aligner_file.read_bytes()
        assert resumed.metrics["epochs"] == whole.metrics["epochs"]
        resumed.metrics_file.unlink()


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (np.ones((9, 2)), np.ones((8, 2)), {}, "a has 9 rows and b has 8"),
        (np.eye(6), np.eye(6), {}, "too few rows"),
        (np.eye(40), np.eye(40), {"ids": np.arange(40) % 3}, "too few distinct ids"),
        (np.eye(40), np.eye(40), {"test": [True, False]}, "for 40 rows"),
        (np.eye(40), np.eye(40), {"hiden": 3}, "did you mean 'hidden'"),
        (
            Table(np.eye(2), np.array(["x", "y"])),
            Table(np.eye(2), np.array(["y", "x"])),
            {},
            "put the rows in one order",
        ),
    ],
)
def test_bad_input_is_named_before_anything_is_written(a, b, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        mirepr.align(a, b, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_an_audit_finds_shuffled_pairs_with_models_that_never_saw_them(tmp_path, monkeypatch):
    a, b = paired(600)
    b[:60], ids, seen, original = np.roll(b[:60], 1, axis=0), np.arange(600) // 2, [], TowerModule.__init__

    def recording(module, data, train, validation, settings):
        seen.append(ids[np.concatenate([train, validation])])
        original(module, data, train, validation, settings)

    monkeypatch.setattr(TowerModule, "__init__", recording)
    result = mirepr.audit(a, b, ids=ids, folds=3, out=tmp_path, **SMALL)
    assert roc_auc_score(np.arange(600) < 60, -result.pmi) > 0.95
    assert (result.suspects[:30] < 60).all()
    assert not any(ids[row] in seen[2 * fold + stage] for row, fold in enumerate(result.fold) for stage in (0, 1))
    assert json.loads((tmp_path / "metrics.json").read_text()) == result.summary()
    assert np.array_equal(mirepr.audit(a, b, ids=ids, folds=3, out=tmp_path, **SMALL).pmi, result.pmi)
    assert len(seen) == 6
