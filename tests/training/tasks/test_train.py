import errno
import os
import signal

import numpy as np
import pytest
import torch
from filelock import FileLock
from training_runs import assert_same_weights, contents, read_log, train

import mirepr
from mirepr.data import load_images
from mirepr.evaluation import knn_probe


@pytest.mark.pictures
@pytest.mark.filterwarnings("error:the features are collapsing")
def test_training_beats_the_untrained_encoder_and_fills_the_folder(tmp_path, device):
    options = {"encoder_options": {"channels": (16, 32, 64), "strides": (2, 1, 2)}, "batch_size": 64, "lr": 0.01}
    options["view_size"] = 24
    state = torch.get_rng_state()
    run = train(
        None, tmp_path, loss="pcc", min_scale=0.5, baseline=True, tensorboard=True, device=device.type, **options
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert run.metrics["knn_top1"] > run.metrics["untrained_knn_top1"] + 0.15
    assert run.metrics["linear_top1"] > run.metrics["untrained_linear_top1"] + 0.1
    assert run.metrics["untrained_views_mi"] + 0.3 < run.metrics["views_mi"] < np.log(500)
    assert run.settings["loss"] == "pcc"
    for name in ("curves", "views", "neighbours", "map"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert list(run.tensorboard_folder.glob("events.*"))
    log = read_log(run)
    assert [row["epoch"] for row in log] == [1, 2, 3]
    assert log[-1]["view_knn"] > log[0]["view_knn"]
    assert all(2 < row["effective_rank"] < 64 for row in log)

    encoder, data = mirepr.load_encoder(tmp_path), load_images()
    with torch.no_grad():
        arrays = encoder(data.train.images / 255), data.train.labels, encoder(data.test.images), data.test.labels
    assert knn_probe(*arrays).top1 == pytest.approx(run.metrics["knn_top1"], abs=0.005)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("shapes_file", {"loss": "rje", "loss_options": {"memory_bank_size": 30}, "optimizer": "sgd"}),
        ("shapes_file", {"encoder": "test_vit", "encoder_options": {"proj_drop_rate": 0.2}, "chunk_size": 8}),
        ("photo_folder", {"loss": "js", "workers": 0, "batch_size": 8}),
    ],
)
def test_a_run_stopped_by_ctrl_c_resumes_to_the_same_weights(source, options, request, tmp_path, at_step):
    data = request.getfixturevalue(source)
    whole = train(data, tmp_path / "whole", **options)
    for epoch in (0, 2):
        at_step(epoch, 1, lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(data, tmp_path / "stopped", **options)
    at_step(0, 0, lambda _: pytest.fail("it started again"))
    resumed = train(data, tmp_path / "stopped", **options | {"workers": 2})
    assert_same_weights(resumed, whole)
    assert len(resumed.log_file.read_text().splitlines()) == 4


def test_a_run_stopped_after_its_last_epoch_is_completed(shapes_file, tmp_path):
    run = train(shapes_file, tmp_path)
    before = contents(tmp_path)
    for path in (run.metrics_file, run.encoder_file, run.log_file):
        path.unlink()
    train(shapes_file, tmp_path)
    assert contents(tmp_path) == before


def test_sigterm_is_not_reported_as_success(shapes_file, tmp_path, at_step):
    at_step(1, 1, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(shapes_file, tmp_path)


@pytest.mark.parametrize(("step", "name"), [(2, "0.backbone.0.conv.weight"), (7, "0.backbone.0.bn.running_mean")])
def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(step, name, shapes_file, tmp_path, at_step, device):
    at_step(1, step, lambda module: module.network.state_dict()[name].fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=r"in epoch 2.*last\.ckpt"):
        train(shapes_file, tmp_path, device=device.type)
    checkpoint = torch.load(tmp_path / "last.ckpt", weights_only=True)
    assert len(checkpoint["history"]) == 1
    assert all(x.isfinite().all() for x in checkpoint["state_dict"].values())
    assert not (tmp_path / "metrics.json").exists()


def test_a_full_disk_keeps_the_last_checkpoint(shapes_file, tmp_path, at_step, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(1, 0, lambda _: monkeypatch.setattr(os, "fsync", no_space))
    with pytest.raises(OSError, match=r"cannot write .*last\.ckpt: No space"):
        train(shapes_file, tmp_path)
    assert len(torch.load(tmp_path / "last.ckpt", weights_only=True)["history"]) == 1
    assert not list(tmp_path.glob(".*.partial"))


def test_a_run_is_replaced_only_when_asked(shapes_file, tmp_path):
    train(shapes_file, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    train(shapes_file, tmp_path)
    with pytest.raises(FileExistsError, match="loss was 'infonce', not 'js'"):
        train(shapes_file, tmp_path, loss="js")
    with pytest.raises(FileExistsError, match="on other data"):
        train("shapes", tmp_path)
    with FileLock(tmp_path / ".lock"), pytest.raises(FileExistsError, match="another process"):
        train(shapes_file, tmp_path, overwrite=True)
    for mistake in ({"loss": "jss"}, {"optimizer": "adamx"}, {"precision": "8"}, {"epochs": 0}, {"min_scale": 2}):
        with pytest.raises(ValueError, match=next(iter(mistake))):
            train(shapes_file, tmp_path, overwrite=True, **mistake)
    assert contents(tmp_path) == before
    assert train(shapes_file, tmp_path, loss="js", overwrite=True).settings["loss"] == "js"
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["metrics.json", "settings.json"])
def test_another_programs_files_are_not_replaced(name, shapes_file, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=f"not a mirepr run, and has {name}"):
        train(shapes_file, tmp_path)
    assert (tmp_path / name).read_text() == "{}"


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_checkpoint_cannot_run_code(shapes_file, tmp_path):
    run = train(shapes_file, tmp_path)
    run.metrics_file.unlink()
    torch.save({"state_dict": TouchesAFile(tmp_path / "touched")}, run.checkpoint_file)
    with pytest.raises(ValueError, match="not a mirepr checkpoint"):
        train(shapes_file, tmp_path)
    assert not (tmp_path / "touched").exists()


def test_unlabelled_grey_arrays_train_without_scores(tmp_path):
    run = train(np.random.default_rng(0).random((5, 12, 16)), tmp_path)
    assert "knn_top1" not in run.metrics
    encoder = mirepr.load_encoder(tmp_path)
    assert (encoder.in_channels, encoder.image_size) == (1, 12)


def test_validation_never_touches_the_test_split(shapes_file, tmp_path):
    arrays = dict(np.load(shapes_file))
    first = train(arrays, tmp_path / "a", validation=0.25)
    second = train(arrays | {"x_test": 1 - arrays["x_test"]}, tmp_path / "b", validation=0.25)
    assert first.metrics["knn_top1"] == second.metrics["knn_top1"]
    assert first.metrics["train_images"] + first.metrics["test_images"] == 96


def test_the_optimisers_options_and_schedule_apply(shapes_file, tmp_path):
    run = train(shapes_file, tmp_path, optimizer="sgd", lr=0.3, warmup=1 / 3, optimizer_options={"momentum": 0.5})
    groups = torch.load(run.checkpoint_file, weights_only=True)["optimizer_states"][0]["param_groups"]
    assert [(group["momentum"], group["weight_decay"]) for group in groups] == [(0.5, 0), (0.5, 5e-4)]
    rates = [row["lr"] for row in read_log(run)]
    assert rates == pytest.approx([0.3, *(0.15 * (1 + np.cos(np.pi * step / 16)) for step in (7, 15))])
    assert groups[0]["lr"] == rates[-1]


def test_a_kept_head_is_saved_and_changes_nothing_in_training(shapes_file, tmp_path):
    options = {"views": 3, "view_size": 12, "optimizer": "muon", "projection_dim": 5, "epochs": 1, "whiten": False}
    plain, kept = (train(shapes_file, tmp_path / str(keep), keep_head=keep, **options) for keep in (False, True))
    assert kept.metrics["loss"] == plain.metrics["loss"]
    encoder, images = mirepr.load_encoder(kept.folder), torch.rand(4, 3, 24, 24)
    assert encoder(images).shape == (4, encoder.num_features) == (4, 5)
    torch.testing.assert_close(encoder(images), encoder.head(mirepr.load_encoder(plain.folder)(images)))


@pytest.mark.parametrize("chunk_size", [None, 24])
def test_the_total_correlation_penalty_makes_features_less_dependent(chunk_size, shapes_file, tmp_path):
    def total_correlation(weight):
        run = train(
            shapes_file,
            tmp_path / str(weight),
            tc_weight=weight,
            batch_size=48,
            lr=0.03,
            chunk_size=chunk_size,
            whiten=False,
        )
        encoder = mirepr.load_encoder(run.folder).train()
        return mirepr.TotalCorrelationLoss()(encoder(load_images(shapes_file).train.images))

    assert total_correlation(1) < 0.7 * total_correlation(0)
