import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny_models import tiny_clip, tiny_text_model, tiny_vit

import mirepr
from mirepr.evaluation import retrieval

QUICK = {"epochs": 1, "hidden": 16, "device": "cpu", "progress": False}
TUNING = {"fine_tune": True, "epochs": 2, "batch_size": 24, "blend": False, "validation": 0.25}
LETTERS = "abc", "ghi", "uvwxyz"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Plain colours with two captions each, which spell out the levels of red, green and blue."""
    root, rows = tmp_path_factory.mktemp("captioned"), []
    (root / "images").mkdir()
    for index, levels in enumerate(np.random.default_rng(0).permutation(list(np.ndindex(3, 3, 6)))):
        Image.new("RGB", (16, 16), tuple(levels * (120, 120, 50))).save(root / "images" / f"{index}.png")
        words = [letters[level] for letters, level in zip(LETTERS, levels, strict=True)]
        rows += [(f"{index}.png", " ".join(order), words[0]) for order in (words, words[::-1])]
    pd.DataFrame(rows, columns=["file", "caption", "red"]).to_csv(root / "captions.csv", index=False)
    tiny_vit(root / "vit"), tiny_text_model(root / "bert"), tiny_clip(root / "clip")
    return root


def call(task, files, **options):
    encoders = {"image_encoder": files / "vit", "text_encoder": files / "bert"}
    return task(files / "images", options.pop("captions", files / "captions.csv"), **encoders | QUICK | options)


def rescored(run, files):
    """The test pairs' MRR through the run as a model of images and text."""
    model, pairs = mirepr.load_model(run, "cpu"), pd.read_csv(run.folder / "pairs.csv").query("split == 'test'")
    names = pairs["file"].unique()
    images = model.embed_images([files / "images" / name for name in names])
    return retrieval(images, model.embed_texts(pairs["caption"]), names, pairs["file"]).mrr


def test_frozen_encoders_are_aligned_and_serve_as_one_model(files, tmp_path):
    own = shutil.copytree(files, tmp_path / "own")
    run = call(mirepr.align, own, out=tmp_path / "run", labels="red")
    assert (run.metrics["queries"], run.metrics["reverse"]["queries"]) == (11, 22)
    assert run.metrics["by_label"]["mrr"] >= run.metrics["mrr"] == pytest.approx(rescored(run, own))
    assert run.metrics["mrr"] > 0.7
    assert mirepr.evaluation.score_captions(run, own / "images", own / "captions.csv").queries == 11  # the unseen
    assert mirepr.align(own / "images", own / "captions.csv", out=run.folder, labels="red").metrics == run.metrics

    Image.new("RGB", (16, 16), (1, 2, 3)).save(own / "images" / "0.png")
    with pytest.raises(FileExistsError, match="data that has changed"):
        call(mirepr.align, own, out=run.folder, labels="red")
    tiny_vit(own / "vit", seed=1)
    with pytest.raises(ValueError, match="aligned on other features"):
        mirepr.load_model(run)


def test_the_captions_own_splits_are_used_and_copies_share_an_id(files, tmp_path):
    own = shutil.copytree(files, tmp_path / "own")
    shutil.copy(own / "images" / "0.png", own / "images" / "1.png")
    captions = pd.read_csv(own / "captions.csv").assign(split=np.repeat(["train", "val", "test"], [80, 10, 18]))
    run = call(mirepr.align, own, captions=captions, out=tmp_path / "run", blend=False)
    assert pd.read_csv(run.folder / "pairs.csv")["split"].str[:3].equals(captions["split"].str[:3])
    with pytest.raises(ValueError, match=r"id '0\.png' has rows both"):
        call(mirepr.align, own, out=tmp_path / "other", test=np.r_[2:12])


def test_an_audit_names_the_file_with_the_wrong_caption(files):
    captions = pd.read_csv(files / "captions.csv")
    row = int(np.flatnonzero(captions["caption"] == "a g u")[0])
    captions.loc[row, "caption"] = "c i z"
    (worst,) = call(mirepr.audit, files, captions=captions, folds=2).worst(1)
    assert (worst["file"], worst["caption"]) == (captions["file"][row], "c i z")


def test_a_model_of_the_wrong_kind_is_refused(files, tmp_path):
    with pytest.raises(ValueError, match="embeds text and not images"):
        call(mirepr.align, files, out=tmp_path, image_encoder=files / "bert")


@pytest.fixture(scope="module")
def tuned(files):
    return call(mirepr.align, files, out=files / "tuned", **TUNING)


def trained_weights(run):
    state = torch.load(run / "last.ckpt", weights_only=True)["state_dict"]
    return {name: x for name, x in state.items() if name.startswith("trained.")}


def changed_shares(run, files, *names):
    """For each side, the share of its encoder's tensors that the run saved with new values."""
    saved, shares = load_file(run.folder / "encoders.safetensors"), []
    for side, (name, modality) in enumerate(zip(names, ("image", "text"), strict=True)):
        first = mirepr.load_model(files / name, "cpu").branch(modality).module.state_dict()
        shares.append(np.mean([not torch.equal(x, saved[f"{side}.{key}"]) for key, x in first.items()]))
    return shares


def test_fine_tuning_that_does_harm_is_not_kept(files, tmp_path):
    run = call(mirepr.align, files, out=tmp_path, **TUNING | {"lr": 0.1})
    assert run.metrics["best_epoch"] == 0
    assert changed_shares(run, files, "vit", "bert") == [0, 0]
    assert run.metrics["mrr"] == pytest.approx(run.metrics["frozen"]["mrr"], abs=0.05)


def test_fine_tuning_resumes_to_the_same_weights(files, tuned, tmp_path, stopped):
    stopped(lambda: call(mirepr.align, files, out=tmp_path, **TUNING))
    mirepr.align(files / "images", files / "captions.csv", out=tmp_path, device="cpu")
    torch.testing.assert_close(trained_weights(tmp_path), trained_weights(tuned.folder), rtol=0, atol=0)


def test_two_processes_with_the_gradient_cache_train_as_one_does(files, tuned, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["align", files / "images", files / "captions.csv", "--out", tmp_path, "--config", tuned.settings_file]
    options = ["--chunk-size", "5", "--device", "cpu", "--json"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "mirepr", *command, *options], capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert json.loads(done.stdout)["best_epoch"] == tuned.metrics["best_epoch"]
    ours, alone = (pd.read_csv(folder / "log.csv")["validation_mi"] for folder in (tmp_path, tuned.folder))
    np.testing.assert_allclose(ours, alone, atol=5e-3)


@pytest.mark.parametrize(
    ("names", "options"),
    [(("vit", "bert"), {}), (("clip", None), {"loss": "pcc", "labels": "red", "supervised": True, "blend": True})],
)
def test_fine_tuning_learns_and_the_run_is_a_model(names, options, files, tmp_path, monkeypatch):
    # From random heads, since the fitted ones leave nothing to learn about plain colours.
    monkeypatch.setattr("mirepr.training.tasks.align.fine_tuning._Network.set_heads", lambda *_: None)
    encoders = {"image_encoder": files / names[0], "text_encoder": names[1] and files / names[1]}
    run = call(mirepr.align, files, out=tmp_path, **TUNING | {"lr": 0.01, "epochs": 8} | encoders | options)
    assert run.metrics["best_epoch"] > 0
    assert min(changed_shares(run, files, names[0], names[1] or names[0])) > 0.8
    assert run.metrics["mrr"] == pytest.approx(rescored(run, files))
