import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import fields

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from shell import mirepr, results
from typer.main import get_command

from mirepr import load_encoder
from mirepr.cli import app
from mirepr.data.images.files import ImageFile
from mirepr.training.settings import Runtime, Settings

SMALL = ["--encoder", "convnet", "--encoder-option", "channels=8,16", "--encoder-option", "strides=2,2"]
ALONE = [sys.executable, "-m", "mirepr"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
    "-m",
    "mirepr",
]


@pytest.fixture(scope="module")
def run(shapes_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = ["--loss", "rje", "--loss-option", "form=b", "--epochs", 2, "--batch-size", 32]
    printed = results("train", "--data", shapes_file, "--out", folder, *SMALL, *options)
    assert printed == json.loads((folder / "metrics.json").read_text())
    return folder


def test_probe_gives_the_runs_scores_from_its_folder_or_its_embeddings(run, shapes_file, tmp_path):
    metrics = json.loads((run / "metrics.json").read_text())
    summary = results("embed", run, "--data", shapes_file, "--out", tmp_path / "new" / "features.npz")
    assert (summary["train_images"], summary["test_images"], summary["features"]) == (96, 40, 16)
    for scores in (results("probe", run), results("probe", tmp_path / "new" / "features.npz")):
        assert scores == {name: metrics[name] for name in ("knn_top1", "knn_top5", "linear_top1", "linear_top5")}


def test_embed_keeps_each_row_with_its_file(run, photo_folder, tmp_path):
    results("embed", run, "--data", photo_folder, "--out", tmp_path / "features.npz", "--device", "cpu")
    saved = np.load(tmp_path / "features.npz")
    name = saved["names_train"][7]
    pixels = torch.tensor(ImageFile(name, str(photo_folder)).read_square(24))[None]
    np.testing.assert_allclose(saved["x_train"][7], load_encoder(run)(pixels)[0].detach(), atol=1e-5)
    assert saved["classes"][saved["y_train"][7]] == name.split("/")[0]
    assert results("probe", tmp_path / "features.npz") == results("probe", run, "--data", photo_folder)


def test_probe_takes_a_timm_model(shapes_file):
    arguments = ["probe", "resnet18.a1_in1k", "--data", shapes_file, "--image-size", 96]
    assert results(*arguments)["linear_top1"] > results(*arguments, "--no-pretrained")["linear_top1"] + 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--out", "new", "--data", "absent"], "absent is not a file"),
        (["train", "--out", "new", "--data", "[red]\x1b[2J"], r"[red]\x1b[2J is not a file"),
        (["train", "--out", "new", *SMALL, "--loss", "pc"], "did you mean 'pcc'"),
        (["train", "--out", "new", *SMALL, "--loss-option", "depth=3"], "'depth'"),
        (["train", "--out", "new", "--loss-option", "b"], "NAME=VALUE"),
        (["train", "--out", "new", "--device", "tpu"], "'tpu' is not available"),
        (["train", "--out", "taken.npz", *SMALL], "is a file"),
        (["embed", "convnet", "--no-pretrained", "--out", "taken.npz"], "--overwrite"),
        (["retrieve", "absent.csv", "taken.npz"], "cannot read absent.csv"),
        (["align", "taken.npz", "taken.npz", "--out", "new"], "cannot read taken.npz"),
        (["audit", "absent.safetensors", "taken.npz"], "cannot read absent.safetensors"),
        (["probe", "runs/absent"], "no encoder at runs/absent"),
        (["probe", "taken.npz"], "cannot read taken.npz"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.npz").write_text("mine")
    done = mirepr(*arguments)
    assert (done.exit_code, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"taken.npz": "mine"}


def test_train_offers_every_setting_at_its_default():
    offered = {option.name: option.default for option in get_command(app).commands["train"].params}
    for field in (*fields(Settings), *fields(Runtime)):
        if field.name.endswith("_options"):
            assert field.name[:-1] in offered
        else:
            assert offered[field.name] == field.default


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *ALONE[1:], "train", "--help"], capture_output=True, text=True
    )
    assert "Train an encoder" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("launcher", [ALONE, TORCHRUN], ids=["alone", "torchrun"])
def test_a_killed_run_resumes_to_the_same_weights(launcher, shapes_file, tmp_path):
    def command(name):
        options = ["--loss", "pcc", "--epochs", "25", "--batch-size", "25", "--device", "cpu", "--json"]
        return [*launcher, "train", "--data", shapes_file, "--out", tmp_path / name, *SMALL, *options]

    def finish(name):
        done = subprocess.run(command(name), capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr[-3000:]
        metrics = json.loads(done.stdout)  # so one rank printed
        assert (metrics["train_images"], metrics["test_images"], metrics["epochs"]) == (96, 40, 25)
        return done.stderr, load_file(tmp_path / name / "encoder.safetensors")

    process = psutil.Popen(command("killed"), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (tmp_path / "killed" / "last.ckpt").exists():
        assert process.poll() is None
        time.sleep(0.01)
    family = [process, *process.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    psutil.wait_procs(family, timeout=3)
    assert not (tmp_path / "killed" / "encoder.safetensors").exists()

    (messages, resumed), (_, whole) = finish("killed"), finish("whole")
    assert "resuming" in messages
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
