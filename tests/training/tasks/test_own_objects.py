"""`train` with a caller's modules, transforms, callbacks and data sets."""

import copy
import logging
import warnings

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightly.loss import NTXentLoss, VICRegLoss
from lightly.transforms import SimCLRTransform
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torchvision import transforms
from training_runs import assert_same_weights, read_log, train

import mirepr
from mirepr.data import load_images


class Net(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.width = width
        self.convolution, self.dropout, self.unused = nn.Conv2d(3, width, 4, 4), nn.Dropout(0.1), nn.Linear(2, 2)

    def forward(self, images):
        maps = self.dropout(self.convolution(images).relu())
        return maps.view(len(maps), self.width, -1).mean(2)


def own_things():
    torch.manual_seed(0)
    return {
        "encoder": Net(),
        "loss": mirepr.PCCLoss(critic=mirepr.BilinearCritic(128)),
        "transform": transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()]),
    }


def test_own_things_are_trained_in_place_and_resume_when_given_again(shapes_file, tmp_path, stopped):
    arrays = np.load(shapes_file)
    labels = np.unique(arrays["y_train"], return_inverse=True)[1]
    dataset = torch.utils.data.TensorDataset(torch.tensor(arrays["x_train"]), torch.tensor(labels))
    things, untrained = own_things(), own_things()
    whole = train(dataset, tmp_path / "whole", **things)
    assert "untrained_knn_top1" in whole.metrics
    saved = torch.load(whole.checkpoint_file, weights_only=True)["state_dict"]
    for name, weight in things["loss"].named_parameters():
        assert torch.equal(saved[f"loss.{name}"], weight)
        assert not torch.equal(weight, untrained["loss"].get_parameter(name))
    assert not torch.equal(things["encoder"].convolution.weight, untrained["encoder"].convolution.weight)

    stopped(lambda: train(dataset, tmp_path / "run", **own_things()))
    with pytest.raises(FileExistsError, match="transform was a Python object, Compose, which must be given again"):
        train(dataset, tmp_path / "run", **own_things() | {"transform": None})
    with pytest.raises(FileExistsError, match="encoder was a Net that was made with other arguments"):
        train(dataset, tmp_path / "run", **own_things() | {"encoder": Net(13)})
    resumed = train(dataset, tmp_path / "run", **own_things() | {"encoder": Net()})  # with other first weights
    assert_same_weights(resumed, whole)
    assert resumed.metrics["untrained_linear_top1"] == whole.metrics["untrained_linear_top1"]

    train(dataset, tmp_path / "run", **untrained)
    assert torch.equal(untrained["encoder"].convolution.weight, things["encoder"].convolution.weight)


@pytest.mark.parametrize("views", [2, 3])
def test_a_peers_loss_gets_every_two_views(views, shapes_file, tmp_path):
    options = {"epochs": None, "steps": 1, "views": views, "probes": False}
    theirs = train(shapes_file, tmp_path / "theirs", loss=NTXentLoss(0.3), **options)
    ours = train(shapes_file, tmp_path / "ours", loss=lambda x, y: mirepr.InfoNCELoss(0.3)(x, y), **options)
    assert theirs.metrics["loss"] == pytest.approx(ours.metrics["loss"], rel=1e-5)
    assert "knn_top1" not in theirs.metrics


def test_lightlys_loss_and_transform_train(photo_folder, tmp_path):
    run = train(photo_folder, tmp_path, loss=VICRegLoss(), transform=SimCLRTransform(16), image_size=24)
    assert run.settings["loss"]["object"] == "VICRegLoss"
    assert mirepr.load_encoder(run).image_size == 24
    with pytest.raises(FileExistsError, match="made with other arguments"):
        train(photo_folder, tmp_path, loss=VICRegLoss(nu_param=2), transform=SimCLRTransform(16))
    with pytest.raises(FileExistsError, match="made with other arguments"):
        train(photo_folder, tmp_path, loss=VICRegLoss(), transform=SimCLRTransform(16, min_scale=0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": VICRegLoss}, "must be an instance"),
        ({"loss": VICRegLoss(), "temperature": 0.1}, "belong to a named loss"),
        ({"loss": VICRegLoss(), "supervised": True}, "does not take labels"),
        ({"loss": lambda x, y: (x - y).sum(1)}, "must return a scalar"),
        ({"transform": transforms.ToTensor(), "min_scale": 0.5}, "cannot be combined with min_scale"),
        ({"data": np.zeros((20, 8, 8), np.uint8), "supervised": True}, "needs labelled images"),
        ({"epoch": 3}, "did you mean 'epochs'"),
        ({"batch_size": 2.5}, "whole number"),
    ],
)
def test_a_mistake_is_named(options, message, shapes_file, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        train(**{"data": shapes_file, "out": tmp_path, **options})


def test_labels_reach_the_loss_and_an_unlabelled_image_is_nobodys_positive(tmp_path):
    labels = np.arange(60) % 3 - 1
    images = np.random.default_rng(0).integers(40, size=(60, 8, 8)) + 100 * (labels[:, None, None] + 1)
    seen = []

    def loss(*views, labels):
        seen.append(labels)
        return mirepr.InfoNCELoss()(*views, labels=labels)

    run = train(
        {"images": images.astype(np.uint8), "labels": labels}, tmp_path, loss=loss, supervised=True, batch_size=52
    )
    counts = sorted(seen[0].unique(return_counts=True)[1].tolist())
    assert counts == [1] * 20 + [16, 16]
    assert run.metrics["knn_top1"] == 1


def test_training_goes_on_from_a_run_and_reports_where_it_started(shapes_file, tmp_path):
    first = train(shapes_file, tmp_path / "first")
    for index, source in enumerate([first, str(first.encoder_file)]):
        second = train(shapes_file, tmp_path / str(index), encoder=source, lr=0, epochs=1)
        for name in ("knn_top1", "backbone_knn_top1", "linear_top1"):
            assert second.metrics[f"untrained_{name}"] == first.metrics[name]
        ours, theirs = (mirepr.load_encoder(run.folder).backbone.parameters() for run in (first, second))
        assert all(map(torch.equal, ours, theirs))


def test_a_run_on_colour_goes_on_with_grey_images(shapes_file, tmp_path):
    first = train(shapes_file, tmp_path / "colour", epochs=1)
    second = train(np.random.default_rng(0).random((20, 30, 30)), tmp_path / "grey", encoder=first, epochs=1)
    assert mirepr.embed(mirepr.load_encoder(second), np.zeros((2, 30, 30))).shape == (2, 16)


def test_callbacks_and_loggers_go_to_lightning(shapes_file, tmp_path):
    seen = []

    class Watch(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(float(trainer.callback_metrics["loss"]))

    callbacks = [Watch(), EarlyStopping("loss", min_delta=100, patience=1), ModelCheckpoint(tmp_path / "own")]
    logger = CSVLogger(tmp_path / "logs", "", "")
    run = train(shapes_file, tmp_path / "run", epochs=9, callbacks=copy.deepcopy(callbacks), logger=logger)
    assert seen == pytest.approx([row["loss"] for row in read_log(run)])
    assert len(seen) == 2
    assert "effective_rank" in (tmp_path / "logs" / "metrics.csv").read_text()
    assert list((tmp_path / "own").glob("*.ckpt"))
    run.metrics_file.unlink()
    assert train(shapes_file, run.folder, epochs=9, callbacks=callbacks).metrics["epochs"] == 2


def test_collapse_gets_a_warning_that_says_what_to_change(shapes_file, tmp_path):
    options = {"encoder": "convnet", "batch_size": 32, "epochs": 4, "probes": False}
    with pytest.warns(UserWarning, match="collapsing.*a lower lr than 1,"):
        train(shapes_file, tmp_path / "fast", lr=1, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        train(shapes_file, tmp_path / "healthy", **options)


def test_python_is_told_what_was_found_and_chosen_and_is_warned_of_nothing(shapes_file, tmp_path, caplog):
    with warnings.catch_warnings(), caplog.at_level(logging.INFO, "mirepr"):
        warnings.simplefilter("error", UserWarning)
        train(shapes_file, tmp_path, progress=True)
    for words in ("96 training", "2 views", "24 steps of 12 images", "will take about"):
        assert words in caplog.text


def test_the_callers_flags_stay(shapes_file, tmp_path, at_step, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    during = []
    at_step(0, 0, lambda _: during.extend([torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark]))
    train(shapes_file, tmp_path, epochs=1)
    assert during == [True, False]
    assert (torch.backends.fp32_precision, torch.backends.cudnn.deterministic) == ("ieee", True)


def test_a_compiled_run_matches_an_eager_one(shapes_file, tmp_path):
    options = {
        "encoder_options": {"channels": (4,), "strides": (4,)},
        "epochs": 1,
        "precision": "32",
        "optimizer": "sgd",
    }
    eager, compiled = (train(shapes_file, tmp_path / str(x), compile=x, whiten=False, **options) for x in (False, True))
    assert compiled.metrics["loss"] == pytest.approx(eager.metrics["loss"], rel=1e-3)
    images = load_images(shapes_file).test.images
    features = [mirepr.load_encoder(run.folder)(images) for run in (eager, compiled)]
    torch.testing.assert_close(*features, rtol=1e-2, atol=1e-3)
