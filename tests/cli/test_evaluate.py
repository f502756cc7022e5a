import json
from pathlib import Path

import numpy as np
import pytest
from shell import mirepr, results

from mirepr import train
from mirepr.provenance import Maker

RELEASED = Path(__file__).parents[1] / "released" / "encoders"


@pytest.fixture(scope="module")
def run(shapes_file, tmp_path_factory):
    small = {"channels": (8, 16), "strides": (2, 2)}
    return train(shapes_file, out=tmp_path_factory.mktemp("run"), encoder="convnet", encoder_options=small, steps=2)


def test_probe_gives_the_runs_scores_from_its_folder_or_its_embeddings(run, tmp_path):
    file = tmp_path / "new" / "features.npz"
    summary = results("embed", run.folder, "--out", file)
    assert (summary["train_images"], summary["test_images"], summary["features"]) == (96, 40, 16)
    names = ["knn_top1", "knn_top5", "linear_top1", "linear_interval", "knn_balanced_top1", "majority_share"]
    for source, more in ((run.folder, ["backbone_knn_top1", "effective_rank"]), (run.encoder_file, []), (file, [])):
        scores = results("probe", source)
        assert [scores[name] for name in names + more] == [run.metrics[name] for name in names + more]
    assert results("probe", run.folder, "--no-whiten")["knn_top1"] == run.metrics["backbone_knn_top1"]
    assert Maker.from_json(np.load(file)["made_by"]).source == str(run.folder)


def test_a_folder_and_its_embeddings_are_split_alike(run, photo_folder, tmp_path):
    results("embed", run.folder, "--data", photo_folder, "--out", tmp_path / "features.npz", "--device", "cpu")
    from_file, direct = (
        results("probe", tmp_path / "features.npz"),
        results("probe", run.folder, "--data", photo_folder),
    )
    assert from_file["knn_per_class"] == direct["knn_per_class"]
    assert from_file["linear_per_class"] == direct["linear_per_class"]


def test_probe_prints_each_class_and_each_interval(run):
    lines = [line.split() for line in mirepr("probe", run.folder, "--shots", 2).stdout.splitlines()]
    assert lines[0] == ["class", "kNN", "linear"]
    assert ["probe_train_images", "20"] in lines
    assert any(line[:1] == ["linear_interval"] and line[2] == "to" for line in lines)


def test_released_embeddings_get_their_released_scores():
    scores = results("probe", RELEASED / "embeddings.npz")
    assert (scores["knn_top1"], scores["linear_top1"], list(scores["knn_per_class"])) == (1, 1, ["ant", "bee", "cow"])


def test_probe_takes_a_timm_model_by_its_name_on_the_hub(shapes_file):
    arguments = ["probe", "timm/resnet18.a1_in1k", "--data", shapes_file, "--image-size", 64]
    assert results(*arguments)["linear_top1"] > results(*arguments, "--no-pretrained")["linear_top1"] + 0.2


@pytest.mark.parametrize("names_it", [False, True])
def test_embed_never_writes_over_its_data(names_it, run, shapes_file):
    before = shapes_file.read_bytes()
    done = mirepr("embed", run.folder, *["--data", shapes_file] * names_it, "--out", shapes_file, "--overwrite")
    assert "would destroy the input" in done.stderr
    assert shapes_file.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embed", "convnet", "--no-pretrained", "--out", "taken.npz"], "--overwrite"),
        (["embed", "convnet", "--no-pretrained", "--out", "new.csv"], "must end in .npz"),
        (["embed", "convnet", "--out", "new.npz"], "no pretrained weights"),
        (["embed", "resnet18", "--out", "new.npz", "--image-size", 100_000], "at most 4,096"),
        (["embed", "resnet18", "--out", "new.npz", "--weights", "taken.npz"], "taken.npz is damaged"),
        (["embed", "local-dir:other", "--out", "new.npz"], "cannot load local-dir:other"),
        (["embed", "local-dir:absent", "--out", "new.npz"], "cannot get the configuration"),
        (["probe", "./runs/absent"], "no encoder at runs/absent"),
        (["probe", "taken.npz"], "cannot read taken.npz"),
        (["probe", "taken.npz", "--data", "shapes"], "takes no data"),
        (["export", "taken.npz", "--out", "new"], "is not an encoder"),
        (["export", "other", "--format", "tflite"], '"timm" or "onnx"'),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("taken.npz").write_text("mine")
    Path("other").mkdir()
    Path("other/config.json").write_text(json.dumps({"model_type": "dinov2"}))
    done = mirepr(*arguments)
    assert (done.exit_code, done.stdout) == (1, "")
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert done.stderr.count("\n") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "taken.npz"]
    assert Path("taken.npz").read_text() == "mine"
