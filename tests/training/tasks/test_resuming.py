"""What a run stores, what it resumes with, and what it may replace."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from training_runs import assert_same_weights, contents, train

import mirepr
from mirepr.training.tasks.train import choices

RELEASED = Path(__file__).parents[2] / "released" / "train"


def test_a_run_keeps_its_values_when_defaults_change_or_settings_are_added(shapes_file, tmp_path, stopped, monkeypatch):
    whole = train(shapes_file, tmp_path / "whole", loss="pcc")
    stopped(lambda: train(shapes_file, tmp_path / "run", loss="pcc"))
    today = choices.choose_defaults
    monkeypatch.setattr(choices, "choose_defaults", lambda *given: today(*given) | {"temperature": 0.77, "lr": 0.5})
    with pytest.raises(FileExistsError, match=r"temperature was 0\.\d+, not 0.77"):
        train(shapes_file, tmp_path / "run", temperature=0.77)
    assert_same_weights(mirepr.train(out=tmp_path / "run", device="cpu"), whole)

    record = json.loads(whole.settings_file.read_text())
    assert record["task"] == "train"
    del record["settings"]["blur"], record["settings"]["whiten"]
    whole.settings_file.write_text(json.dumps(record))
    assert train(shapes_file, whole.folder, blur=0, whiten=False).metrics == whole.metrics
    with pytest.raises(FileExistsError, match="whiten was False, not True"):
        train(shapes_file, whole.folder, whiten=True)
    with pytest.raises(FileExistsError, match="a run of train, not of disentangle"):
        mirepr.disentangle(out=whole.folder)


def test_minutes_become_steps_once(shapes_file, tmp_path, stopped, monkeypatch):
    timed = train(shapes_file, tmp_path / "timed", epochs=None, minutes=0.005)
    steps = timed.settings["steps"]
    assert_same_weights(train(shapes_file, tmp_path / "counted", epochs=None, steps=steps), timed)

    monkeypatch.setattr("mirepr.training.tasks.train.task.steps_within", lambda *_: 19)
    stopped(lambda: train(shapes_file, tmp_path / "run", epochs=None, minutes=5), epoch=2)
    monkeypatch.setattr("mirepr.training.tasks.train.task.steps_within", lambda *_: pytest.fail("timed again"))
    run = train(shapes_file, tmp_path / "run", epochs=None, minutes=5)
    assert torch.load(run.checkpoint_file, weights_only=True)["global_step"] == 19
    assert_same_weights(run, train(shapes_file, tmp_path / "whole", epochs=None, steps=19))
    before = contents(run.folder)
    run.encoder_file.unlink()
    train(shapes_file, run.folder, epochs=None, minutes=5)
    assert contents(run.folder) == before


def test_the_old_run_stays_until_the_new_one_has_something_to_save(shapes_file, tmp_path, stopped):
    train(shapes_file, tmp_path, tensorboard=True)
    mine = [tmp_path / "tensorboard" / "events.out.tfevents.1.mine", tmp_path / "pairs.csv"]
    for path in mine:
        path.write_text("mine")
    before = contents(tmp_path)
    stopped(lambda: train(shapes_file, tmp_path, loss="js", overwrite=True), epoch=0)
    assert contents(tmp_path) == before
    stopped(lambda: train(shapes_file, tmp_path, loss="js", overwrite=True), epoch=1)
    assert not {"metrics.json", "encoder.safetensors"} & contents(tmp_path).keys()
    assert list((tmp_path / "tensorboard").iterdir()) == mine[:1]
    assert train(shapes_file, tmp_path).settings["loss"] == "js"
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_an_input_is_never_an_output(shapes_file, photo_folder, tmp_path):
    run = train(shapes_file, tmp_path)
    before = contents(tmp_path)
    for encoder in (run.folder, run.encoder_file):
        with pytest.raises(FileExistsError, match="is an input"):
            train(shapes_file, tmp_path, encoder=encoder, overwrite=True)
    assert contents(tmp_path) == before
    with pytest.raises(FileExistsError, match="is an input"):
        train(photo_folder, photo_folder)


def test_files_that_are_not_the_runs_own_are_refused(shapes_file, tmp_path, stopped):
    other = train(shapes_file, tmp_path / "other", seed=1)
    stopped(lambda: train(shapes_file, tmp_path / "run"))
    shutil.copy(other.checkpoint_file, tmp_path / "run")
    with pytest.raises(ValueError, match="belongs to another run"):
        train(shapes_file, tmp_path / "run")
    torch.save({"state_dict": {}}, tmp_path / "run" / "last.ckpt")
    with pytest.raises(ValueError, match="not a mirepr checkpoint"):
        train(shapes_file, tmp_path / "run")
    other.metrics_file.write_text('{"knn')
    with pytest.raises(ValueError, match=r"metrics\.json is damaged"):
        train(shapes_file, other.folder)


def test_images_that_changed_under_the_same_names_are_noticed(photo_folder, tmp_path):
    photos = shutil.copytree(photo_folder, tmp_path / "photos")
    train(photos, tmp_path / "run", epochs=1)
    first, second = sorted(photos.rglob("*.jpg"))[:2]
    shutil.copy(first, second)
    with pytest.raises(FileExistsError, match="data that has changed"):
        train(photos, tmp_path / "run", epochs=1)


@pytest.fixture
def released(tmp_path):
    """Runs that version 0.1.0 wrote, with the same settings: one finished, and one stopped after its first epoch."""
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    return folder, dict(np.load(folder / "images.npz"))


def test_a_released_run_opens_as_it_was(released):
    folder, data = released
    before = contents(folder / "finished")
    assert mirepr.train(data, out=folder / "finished", epochs=3).metrics == json.loads(before["metrics.json"])
    assert contents(folder / "finished").items() >= before.items()
    with pytest.raises(FileExistsError, match="epochs was 3, not 4"):
        mirepr.train(data, out=folder / "finished", epochs=4)


def test_a_released_run_resumes_to_the_weights_that_it_would_have_had(released):
    folder, data = released
    run = mirepr.train(data, out=folder / "stopped", precision="32", device="cpu")
    expected = load_file(folder / "finished" / "encoder.safetensors")
    torch.testing.assert_close(load_file(run.encoder_file), expected, rtol=1e-3, atol=1e-4)


def test_a_released_comparison_opens_and_grows_with_its_own_settings(released):
    folder, data = released
    stored = json.loads((folder / "comparison" / "metrics.json").read_text())
    assert mirepr.compare(data, out=folder / "comparison", losses=["pcc"], seeds=1) == stored
    mirepr.compare(data, out=folder / "comparison", losses=["pcc"], seeds=2)
    added = json.loads((folder / "comparison" / "pcc-1" / "settings.json").read_text())["settings"]
    assert [added[name] for name in ("whiten", "optimizer", "lr", "temperature")] == [False, "adamw", 0.002, 0.2]
