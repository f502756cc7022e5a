import json
import statistics

import numpy as np
import pytest
from shell import mirepr, results

from mirepr import compare, train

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
        alone = train(shapes_file, out=tmp_path / label, temperature=0.2, seed=1, device="cpu", **SMALL, **options)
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
