import json
import statistics

import numpy as np
import pytest
import torch
from lightly.loss import VICRegLoss
from shell import mirepr, results

from mirepr import compare, train
from mirepr.training.loop.run_folder import Run
from mirepr.training.tasks.train import choices

SMALL = {
    "encoder": "convnet",
    "encoder_options": {"channels": (8, 16), "strides": (2, 2)},
    "epochs": 1,
    "batch_size": 32,
}


def test_each_entry_is_a_plain_run_and_only_missing_ones_are_trained(shapes_file, tmp_path):
    arguments = ["compare", "--data", shapes_file, "--out", tmp_path / "all", "--losses", "infonce, rje:form=b"]
    arguments += ["--encoder=convnet", "--encoder-option=channels=8,16", "--encoder-option=strides=2,2"]
    arguments += ["--epochs=1", "--batch-size=32", "--device=cpu"]
    assert "rje_form=b" in mirepr(*arguments, "--seeds", 1).stdout
    first = tmp_path / "all" / "infonce-0" / "encoder.safetensors"
    written = first.stat().st_mtime_ns
    summary = results(*arguments, "--seeds", 2)
    assert first.stat().st_mtime_ns == written
    assert summary == json.loads((tmp_path / "all" / "metrics.json").read_text())
    assert (tmp_path / "all" / "comparison.png").exists()

    for label, options in {"infonce": {}, "rje_form=b": {"loss": "rje", "loss_options": {"form": "b"}}}.items():
        alone = train(shapes_file, out=tmp_path / label, seed=1, device="cpu", **SMALL, **options)
        assert (
            json.loads((tmp_path / "all" / f"{label}-1" / "metrics.json").read_text())["loss"] == alone.metrics["loss"]
        )
        knn = summary["losses"][label]["knn_top1"]
        assert (knn["values"][1], knn["sd"]) == (alone.metrics["knn_top1"], statistics.stdev(knn["values"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": ["pcc", "jss"]}, "did you mean 'js'"),
        ({"losses": ["pcc", "PCC"]}, "twice"),
        ({"data": np.zeros((40, 8, 8), np.uint8)}, "needs labelled images"),
    ],
)
def test_a_mistake_shows_before_the_first_run(options, message, shapes_file, tmp_path):
    with pytest.raises(ValueError, match=message):
        compare(**{"data": shapes_file, **options}, out=tmp_path / "new", **SMALL)
    assert not (tmp_path / "new").exists()


def test_other_results_are_not_replaced(shapes_file, tmp_path):
    (tmp_path / "metrics.json").write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="not a comparison's"):
        compare(shapes_file, out=tmp_path, **SMALL)
    assert (tmp_path / "metrics.json").read_text() == '{"mine": 1}'


def test_later_runs_keep_what_was_chosen_for_the_first(shapes_file, tmp_path, monkeypatch):
    compare(shapes_file, out=tmp_path, losses=["pcc"], seeds=1, **SMALL)
    today = choices.choose_defaults
    monkeypatch.setattr(choices, "choose_defaults", lambda *given: today(*given) | {"temperature": 0.77, "lr": 0.77})
    summary = compare(shapes_file, out=tmp_path, losses=[VICRegLoss(), "js", "pcc"], seeds=1, **SMALL)
    assert list(summary["losses"]) == ["vicregloss", "js", "pcc"]
    first, later = (Run(tmp_path / name).settings for name in ("pcc-0", "js-0"))
    assert later == first | {"loss": "js"}
    assert Run(tmp_path / "vicregloss-0").settings["lr"] == first["lr"]


def test_a_stopped_overwrite_leaves_the_old_comparison_or_none_of_it(shapes_file, tmp_path, stopped):
    options = {"out": tmp_path, "losses": ["pcc", "js"], "seeds": 1, **SMALL}
    old = compare(shapes_file, **options)
    stopped(lambda: compare(shapes_file, overwrite=True, **options | {"epochs": 2}), epoch=0)
    assert compare(shapes_file, **options) == old
    stopped(lambda: compare(shapes_file, overwrite=True, **options | {"epochs": 2}), epoch=1)
    assert not list(tmp_path.rglob("metrics.json"))
    compare(shapes_file, **options | {"epochs": 2})
    assert [Run(tmp_path / name).metrics["epochs"] for name in ("pcc-0", "js-0")] == [2, 2]


def test_each_run_trains_its_own_copy_of_a_module(shapes_file, tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten())
    before = module[0].weight.clone()
    compare(shapes_file, out=tmp_path, losses=["pcc"], seeds=2, encoder=module, steps=2)
    assert torch.equal(module[0].weight, before)
