import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pair_data import SMALL, TOWERS, paired

import mirepr
from mirepr.data import Table
from mirepr.evaluation import retrieval
from mirepr.provenance import Maker
from mirepr.training.tasks.align.pairs_file import read_columns

RELEASED = Path(__file__).parents[3] / "released" / "align"
QUICK = TOWERS | {"epochs": 1}


@pytest.mark.parametrize("loss", mirepr.list_losses())
def test_every_loss_matches_new_rows(loss, tmp_path, device):
    a, b = paired(600)
    before = a.copy()
    run = mirepr.align(a, torch.tensor(b), out=tmp_path, loss=loss, **TOWERS | {"epochs": 4, "device": device.type})
    assert np.array_equal(a, before)
    assert (run.metrics["train_rows"], run.metrics["validation_rows"], run.metrics["test_rows"]) == (432, 48, 120)

    model, test = mirepr.load_aligner(tmp_path), read_columns(run)["split"] == "test"
    assert retrieval(model.embed_a(a[test]), model.embed_b(b[test])).mrr == pytest.approx(run.metrics["mrr"], abs=0.01)
    new_a, new_b = paired(100, seed=1)
    assert retrieval(model.embed_a(new_a), model.embed_b(new_b)).hit_rate[5] > 0.7


@pytest.mark.parametrize(("options", "likeness"), [(SMALL | {"dim": None, "epochs": 1}, 0.9), (TOWERS, 0.7)])
def test_the_pmi_is_calibrated_on_gaussians(options, likeness, tmp_path, monkeypatch):
    monkeypatch.setattr("mirepr.training.tasks.align.canonical._MOST_LANDMARKS", 100)

    def sample(rows, seed):
        x, noise = np.random.default_rng(seed).normal(size=(2, rows, 2))
        return x, 0.8 * x + 0.6 * noise

    mirepr.align(*sample(6000, 0), out=tmp_path, test=0, validation=0.2, noise=0, **options)
    model, (x, y) = mirepr.load_aligner(tmp_path), sample(20_000, 1)
    true_pmi = (y**2 / 2 - (y - 0.8 * x) ** 2 / (2 * 0.36) - math.log(0.6)).sum(1)
    assert model.pmi(x, y).mean() == pytest.approx(-2 * math.log(0.6), abs=0.15)
    assert np.corrcoef(model.pmi(x, y), true_pmi)[0, 1] > likeness
    assert np.exp(model.pmi(x, np.roll(y, 1, axis=0))).mean() == pytest.approx(1, abs=0.1)


def test_unrelated_rows_have_no_pmi_and_stop_early(tmp_path):
    (a, _), (_, b) = paired(600), paired(600, seed=1)
    run = mirepr.align(a, b, out=tmp_path, **SMALL | {"epochs": 50, "patience": 2})
    assert abs(run.metrics["mean_pmi"]) < 0.1
    assert run.metrics["epochs"] == run.metrics["best_epoch"] + 2


def test_test_rows_have_no_effect_on_the_model(tmp_path):
    a, b = paired(200)
    changed = a.copy()
    changed[::4] = -changed[::4]
    first, second = (
        mirepr.align(x, b, out=tmp_path / str(i), test=slice(None, None, 4), **SMALL | {"dim": None, "epochs": 1})
        for i, x in enumerate((a, changed))
    )
    assert first.aligner_file.read_bytes() == second.aligner_file.read_bytes()
    train = read_columns(first)["split"] == "train"
    np.testing.assert_allclose(mirepr.load_aligner(first.folder).towers[0].mean, a[train].mean(0), rtol=1e-6)


def test_equal_ids_stay_together_and_are_relevant_to_each_other(tmp_path):
    a, b = (x.repeat(3, axis=0) for x in paired(100))
    ids = np.array([f"={row // 3}" for row in range(300)])
    run = mirepr.align(a, b, out=tmp_path, ids=ids, labels=a[:, 0] > 5000, **TOWERS)
    pairs = read_columns(run)
    assert (pairs["split"].reshape(100, 3) == pairs["split"][::3, None]).all()
    assert pairs["id"][0] == "'=0"  # not a formula to a spreadsheet
    assert run.metrics["recall@1"] == pytest.approx(run.metrics["hit_rate@1"] / 3)
    assert run.metrics["by_label"]["hit_rate@1"] >= run.metrics["hit_rate@1"] > 0.5
    with pytest.raises(ValueError, match="id '=0' has rows both"):
        mirepr.align(a, b, out=tmp_path / "straddled", ids=ids, test=[0, 10, 20])


def test_one_row_with_many_partners_is_joined_by_key_and_counted_once(tmp_path):
    a, b = paired(80)
    keys, order = np.array([f"photo {row}" for row in range(80)]), np.random.default_rng(0).permutation(240)
    images = pd.DataFrame(a).add_prefix("pixel").assign(image_id=keys)
    captions = pd.DataFrame(b.repeat(3, axis=0)).add_prefix("word").assign(image_id=keys.repeat(3)).iloc[order]
    captions.to_csv(tmp_path / "captions.csv", index=False)
    run = mirepr.align(images, tmp_path / "captions.csv", out=tmp_path / "run", test=np.arange(80) < 20, **TOWERS)

    model, is_test = mirepr.load_aligner(run), order < 60
    x, y = model.embed_a(images.iloc[:20, ::-1]), model.embed_b(captions[is_test].rename(columns=str.upper))
    expected = retrieval(x, y, keys[:20], captions["image_id"][is_test])
    assert (run.metrics["queries"], run.metrics["reverse"]["queries"]) == (20, 60)
    assert run.metrics["map"] == pytest.approx(expected.map)
    assert expected.hit_rate[1] > 0.7
    pairs = pd.read_csv(run.folder / "pairs.csv")
    assert (keys[pairs["row_a"]] == captions["image_id"]).all()
    np.testing.assert_allclose(model.pmi(images, tmp_path / "captions.csv"), pairs["pmi"], atol=1e-3)


def test_the_order_of_keyed_rows_changes_nothing(tmp_path):
    a, b = (pd.DataFrame(x).add_prefix("x").assign(name=[f"n{row}" for row in range(100)]) for x in paired(100))
    straight = mirepr.align(a, b, out=tmp_path / "straight", **QUICK)
    shuffled = mirepr.align(a.sample(frac=1, random_state=0), b[::-1], out=tmp_path / "shuffled", **QUICK)
    assert straight.aligner_file.read_bytes() == shuffled.aligner_file.read_bytes()


def test_labels_can_be_trained_on(tmp_path):
    """The pairs say nothing of the classes but a weak column, and agree closely in the others."""
    random = np.random.default_rng(0)
    labels, shared = np.arange(600) % 3, random.normal(size=(600, 6))
    a, b = (np.column_stack([shared, labels + 0.2 * random.normal(size=600)]) for _ in range(2))
    known = np.where(np.arange(600) % 5 == 0, -1, labels)
    plain, supervised = (
        mirepr.align(a, b, out=tmp_path / str(flag), labels=known, supervised=flag, **SMALL | {"epochs": 3}).metrics
        for flag in (False, True)
    )
    assert supervised["by_label"]["map"] > 0.85 > plain["by_label"]["map"]
    assert supervised["by_label"]["queries"] < supervised["queries"]  # the unlabelled are no class


def test_features_by_another_model_are_refused(tmp_path):
    a, b = paired(60)
    model = mirepr.load_aligner(mirepr.align(Table(a, made_by=Maker("1", "a ResNet")), b, out=tmp_path, **QUICK))
    assert np.array_equal(model.embed_a(Table(a, made_by=Maker("1", "a ResNet"))), model.embed_a(a))
    with pytest.raises(ValueError, match=r"different models.*a ViT.*a ResNet"):
        model.embed_a(Table(a, made_by=Maker("2", "a ViT")))
    with pytest.raises(ValueError, match="cannot read images and text"):
        mirepr.load_model(tmp_path)


@pytest.mark.parametrize("test", [0.3, slice(1, None, 3)])
def test_a_stopped_run_resumes_with_what_it_stored(test, tmp_path, stopped):
    (a, b), options = paired(300, noise=2), TOWERS | {"epochs": 30, "patience": 2, "test": test, "hubness": 0.4}
    whole = mirepr.align(a, b, out=tmp_path / "whole", **options)
    assert 2 < whole.metrics["epochs"] < 30
    stopped(lambda: mirepr.align(a, b, out=tmp_path / "stopped", **options), epoch=2)
    for _ in range(2):  # the second time, from the epoch that it stopped early at
        resumed = mirepr.align(a, b, out=tmp_path / "stopped", device="cpu")
        assert resumed.aligner_file.read_bytes() == whole.aligner_file.read_bytes()
        assert resumed.metrics["epochs"] == whole.metrics["epochs"]
        resumed.metrics_file.unlink()
    with pytest.raises(FileExistsError, match=r"test was .*, not 0\.2"):
        mirepr.align(a, b, out=tmp_path / "stopped", test=0.2)


def test_a_run_is_kept_from_other_data_and_from_a_replacement_that_fails(tmp_path):
    (a, b), mask, ids = paired(60), np.arange(60) < 9, np.array([f"a{row:02}" for row in range(60)])
    run = mirepr.align(a, b, out=tmp_path, ids=ids, test=mask, **QUICK)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    assert mirepr.align(a, b, out=tmp_path, ids=ids, test=np.arange(9)).metrics == run.metrics
    with pytest.raises(ValueError, match="must be given again"):
        mirepr.align(a, b, out=tmp_path, ids=ids)
    with pytest.raises(FileExistsError, match="other data"):
        mirepr.align(a, b, out=tmp_path, ids=np.char.replace(ids, "a", "b"), test=mask)
    with pytest.raises(FloatingPointError):
        mirepr.align(a, b, out=tmp_path, overwrite=True, **QUICK | {"lr": 1e30})
    with pytest.raises(ValueError, match="too few"):
        mirepr.audit(a, b, out=tmp_path, overwrite=True, validation=0.001)
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


@pytest.mark.parametrize("task", [mirepr.align, mirepr.audit])
def test_an_input_is_never_an_output(task, tmp_path):
    a, b = paired(60)
    np.savetxt(tmp_path / "pairs.csv", a, delimiter=",")
    for source in (tmp_path / "pairs.csv", mirepr.data.read_table(tmp_path / "pairs.csv")):
        with pytest.raises(FileExistsError, match="is an input"):
            task(source, b, out=tmp_path, overwrite=True, **QUICK)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "pairs.csv", delimiter=","), a)


def test_released_runs_open_and_resume_with_the_same_numbers(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    files, finished = (folder / "a.csv", folder / "b.csv"), folder / "finished"
    embedded = mirepr.load_aligner(finished).embed_a(files[0])[:5]
    np.testing.assert_allclose(embedded, np.load(folder / "embedded.npy"), atol=1e-6)
    stored = (finished / "metrics.json").read_bytes()
    expected = mirepr.align(*files, out=finished, test=0.3).metrics
    assert (finished / "metrics.json").read_bytes() == stored

    resumed = mirepr.align(*files, out=folder / "stopped", test=0.3, device="cpu")
    for name in ("mrr", "mean_pmi", "best_epoch", "loss"):
        assert resumed.metrics[name] == pytest.approx(expected[name], abs=2e-3)
    theirs, ours = (pd.read_csv(run / "pairs.csv") for run in (finished, resumed.folder))
    pd.testing.assert_frame_equal(ours, theirs, atol=5e-3)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (np.ones((9, 2)), np.ones((8, 2)), {}, "a has 9 rows and b has 8"),
        (np.eye(6), np.eye(6), {}, "too few rows"),
        (np.eye(40), None, {}, "give two sets of features"),
        (np.eye(40), np.eye(40), {"ids": np.arange(40) % 3}, "too few distinct ids"),
        (np.eye(40), np.eye(40), {"test": [True, False]}, "for 40 rows"),
        (np.eye(40), np.eye(40), {"test": "half"}, "a share such as 0.2"),
        (np.eye(40), np.eye(40), {"test": "::0"}, "for 40 rows"),
        (np.eye(40), np.eye(40), {"hiden": 3}, "did you mean 'hidden'"),
        (np.eye(40), np.eye(40), {"hidden": 10**9}, "at most"),
        (np.eye(40), np.eye(40), {"supervised": True}, "needs labels"),
        (np.eye(40), np.eye(40), {"fine_tune": True}, "goes with a folder"),
        (Table(np.eye(2), np.array(["x", "y"])), Table(np.eye(2), np.array(["y", "z"])), {}, "do not match"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(a, b, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        mirepr.align(a, b, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
