"""The estimation benchmarks run, on inputs that are too small to say anything."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from mirepr.estimation.distributions import correlated_gaussians

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_accuracy(run, tmp_path):
    x, y = correlated_gaussians(1, 0.5).sample(3000)
    np.savez(tmp_path / "task.npz", x=x, y=y, mi=0.5)
    first = run("evaluation/mi_accuracy.py", "--beyond-normal", tmp_path)
    assert "| auto | 1 |" in first
    assert run("evaluation/mi_accuracy.py", "--beyond-normal", tmp_path) == first
    assert "| 50 rows | 10 |" in run("evaluation/mi_accuracy.py", "--unseen", "--rows", 50, "--seeds", 1)


def test_p_values(run):
    assert "| given five numbers |" in run("evaluation/mi_p_values.py", "--runs", 1)


def test_staircase(run):
    assert "infonce, calibrated" in run(
        "recipes/staircase.py", "--methods", "infonce", "--tasks", "cubic", "--steps", 2
    )


def test_speed(run):
    assert "2 columns of 5,000 rows" in run("evaluation/estimate_speed.py", "--rows", 5000, "--columns", 2)
