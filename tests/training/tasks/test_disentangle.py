import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from shell import mirepr, results

from mirepr import disentangle, embed, load_encoder
from mirepr.data.builtin.sprites import draw_sprites
from mirepr.evaluation import mig
from mirepr.training.tasks.disentangle.task import InfoMaxModule

SHORT = {"epochs": 3, "steps_per_epoch": 4, "batch_size": 16, "device": "cpu", "progress": False}


def test_the_command_learns_position_and_scale_and_saves_what_it_scored(tmp_path):
    sprites = draw_sprites(1500)
    sprites["factors"], sprites["factor_names"] = sprites["factors"][:, [1, 3, 4]], np.array(["scale", "x", "y"])
    np.savez(tmp_path / "sprites.npz", **sprites)
    options = ["--epochs", 2, "--set", "batch_size=48", "--set", "lr=0.01"]
    metrics = results("disentangle", "--data", tmp_path / "sprites.npz", "--out", tmp_path / "run", *options)
    assert len({best["latent"] for best in metrics["best_latents"].values()}) == 3
    assert min(metrics["mig"], metrics["dci"], metrics["factorvae_score"]) > 0.25
    assert metrics["sap"] > 0.02
    latents = embed(load_encoder(tmp_path / "run"), sprites["images"])
    assert mig(latents, sprites["factors"]).score == pytest.approx(metrics["mig"], abs=1e-3)
    assert {"selectivity.png", "information.png", "curves.png"} <= {path.name for path in (tmp_path / "run").iterdir()}
    assert (
        "other settings" in mirepr("disentangle", "--data", tmp_path / "sprites.npz", "--out", tmp_path / "run").stderr
    )


def test_a_stopped_run_resumes_to_the_same_weights_and_needs_no_factors(tmp_path, monkeypatch):
    images, options = draw_sprites(60)["images"], SHORT | {"tc_budget": 0.1, "lower_bound": "js"}
    whole = disentangle(images, out=tmp_path / "whole", **options)
    assert "mig" not in whole.metrics
    monkeypatch.setattr("mirepr.training.loop.checkpoints._CHECKPOINT_TIME_SHARE", 1e9)
    batch_loss = InfoMaxModule.batch_loss

    def stopping(self, batch, index):
        if self.step_number(index) == 6:
            raise OSError("stopped")
        return batch_loss(self, batch, index)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="stopped"):
        patch.setattr(InfoMaxModule, "batch_loss", stopping)
        disentangle(images, out=tmp_path / "resumed", **options)
    assert (tmp_path / "resumed" / "last.ckpt").exists()
    resumed = disentangle(images, out=tmp_path / "resumed", **options)
    torch.testing.assert_close(load_file(resumed.encoder_file), load_file(whole.encoder_file), rtol=0, atol=0)


def test_wrong_factors_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="a row for each of the 60 images"):
        disentangle(draw_sprites(60)["images"], factors=np.arange(59), out=tmp_path / "run", **SHORT)
    assert not (tmp_path / "run").exists()
