import contextlib
import inspect
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from shell import mirepr, results
from typer.main import get_command

from mirepr import train
from mirepr.cli import app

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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "absent"], "absent is not a file"),
        (["--data", "[red]\x1b[2J"], r"[red]\x1b[2J is not a file"),
        ([*SMALL, "--loss", "pc"], "did you mean 'pcc'"),
        ([*SMALL, "--loss-option", "depth=3"], "'depth'"),
        ([*SMALL, "--optimizer-option", "depth=3"], "'depth'"),
        (["--loss-option", "b"], "NAME=VALUE"),
        (["--device", "tpu"], "'tpu' is not available"),
        (["--image-size", 100_000], "at most 4,096"),
        (["--views", 100_000], "at most 64"),
        (["--lr", "nan"], "lr must be at least 0"),
        (["--epochs", 1, "--minutes", 1], "not both"),
        (["--config", "absent.yaml"], "cannot read absent.yaml"),
        (["--out", "taken.npz", *SMALL], "is a file"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(arguments, message, shapes_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "taken.npz").write_text("mine")
    done = mirepr("train", "--out", "new", "--data", shapes_file, "--no-progress", *arguments)
    assert (done.exit_code, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"taken.npz": "mine"}


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (lambda *_: len(None), 70, "internal error: TypeError"),
        (lambda *_: np.zeros(2) + np.zeros(3), 70, "This is a bug in mirepr"),
        (lambda *_: np.empty(2**50), 1, "error: there is not enough memory"),
        (lambda *_: torch.empty(2**50), 1, "error: there is not enough memory"),
    ],
)
def test_a_bug_and_a_lack_of_memory_are_told_from_a_mistake(failure, status, message, tmp_path, monkeypatch):
    monkeypatch.setattr("mirepr.training.tasks.train.task.plan_run", failure)
    done = mirepr("train", "--out", tmp_path)
    assert (done.exit_code, done.stderr.count("\n")) == (status, 1)
    assert message in done.stderr


def test_the_flags_are_the_arguments_of_the_python_call():
    offered = {option.name: option.default for option in get_command(app).commands["train"].params}
    arguments = dict(inspect.signature(train).parameters)
    for name in ("transform", "callbacks", "logger", "out"):
        del arguments[name]
    for name, argument in arguments.items():
        assert f"    {name}: " in train.__doc__
        if name.endswith("_options"):
            assert name[:-1] in offered
        else:
            assert offered[name] == argument.default


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.yaml", "loss: rje\nloss-options: {form: b}\nlr: 1e-3\nprecision: 32\nepochs: 9\nout: run"),
        ("run.toml", 'loss = "rje"\nloss_options.form = "b"\nlr = 1e-3\nepochs = 9\nout = "run"'),
        ("run.JSON", '\ufeff{"loss": "rje", "loss_options": {"form": "b"}, "lr": 0.001, "epochs": 9, "out": "run"}'),
    ],
    ids=["yaml", "toml", "json"],
)
def test_settings_come_from_a_file_and_flags_win(name, text, shapes_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(text, encoding="utf-8")
    printed = results("train", "--config", name, "--data", shapes_file, "--epochs", 1, "--no-probes", *SMALL)
    assert printed == json.loads((tmp_path / "run" / "metrics.json").read_text())
    stored = json.loads((tmp_path / "run" / "settings.json").read_text())["settings"]
    assert [stored[key] for key in ("loss", "loss_options", "lr", "epochs")] == ["rje", {"form": "b"}, 0.001, 1]


def test_a_runs_settings_repeat_it(shapes_file, tmp_path):
    first = results("train", "--data", shapes_file, "--out", tmp_path / "a", "--epochs", 1, *SMALL)
    second = results("train", "--config", tmp_path / "a" / "settings.json", "--out", tmp_path / "b")
    assert (second["loss"], second["knn_top1"]) == (first["loss"], first["knn_top1"])


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *ALONE[1:], "train", "--help"], capture_output=True, text=True
    )
    assert "Train an encoder" in done.stdout
    assert not re.search(r"\| +(torch|numpy|pandas)$", done.stderr, re.MULTILINE)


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
