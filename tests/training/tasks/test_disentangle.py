import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from shell import mirepr, results

from mirepr import disentangle, embed, load_encoder
from mirepr.data.builtin.sprites import draw_sprites
from mirepr.evaluation import mig
from mirepr.training.tasks.disentangle.neighbours import read_observations
from mirepr.training.tasks.disentangle.settings import DisentangleSettings

SHORT = {"epochs": 3, "steps_per_epoch": 4, "batch_size": 16, "device": "cpu", "progress": False}


def test_the_command_learns_position_and_scale_and_saves_what_it_scored(tmp_path):
    sprites = draw_sprites(1500)
    sprites["factors"], sprites["factor_names"] = sprites["factors"][:, [1, 3, 4]], np.array(["scale", "x", "y"])
    np.savez(tmp_path / "sprites.npz", **sprites)
    options = ["--method", "paper", "--epochs", 2, "--set", "batch_size=48", "--set", "lr=0.01"]
    metrics = results("disentangle", "--data", tmp_path / "sprites.npz", "--out", tmp_path / "run", *options)
    assert len({best["latent"] for best in metrics["best_latents"].values()}) == 3
    assert min(metrics["mig"], metrics["dci"], metrics["factorvae_score"]) > 0.25
    assert metrics["sap"] > 0.02
    latents = embed(load_encoder(tmp_path / "run"), sprites["images"])
    assert mig(latents, sprites["factors"]).score == pytest.approx(metrics["mig"], abs=1e-3)
    assert {"selectivity.png", "information.png", "latents.png"} <= {path.name for path in (tmp_path / "run").iterdir()}
    again = mirepr("disentangle", "--data", tmp_path / "sprites.npz", "--out", tmp_path / "run", "--epochs", 3)
    assert "epochs was 2, not 3" in again.stderr


def test_made_neighbours_find_what_they_change_and_say_which(tmp_path):
    sprites = draw_sprites(600)
    sprites["factors"], sprites["factor_names"] = sprites["factors"][:, 3:] // 8, ["x", "y"]
    options = {"changes": "shift", "latents": 4, "epochs": 1, "batch_size": 48, "lr": 0.01}
    metrics = disentangle(sprites, out=tmp_path, **options).metrics
    assert [best["change"] for best in metrics["best_latents"].values()] == ["across", "down"]
    assert metrics["modularity"] > 0.8
    assert metrics["mig_of_named_factors"] == pytest.approx(metrics["mig"])
    assert (metrics["neighbours"], "mig_of_other_factors" in metrics) == ("made", False)


@pytest.mark.parametrize(("count", "batch_size"), [(2, 64), (4, 32)])
def test_frames_in_order_unmix_rows_into_as_many_latents_as_there_are_factors(count, batch_size, tmp_path):
    random = np.random.default_rng(0)
    factors = np.zeros((3000, count), int)
    for row in range(1, len(factors)):
        factors[row] = np.where(np.arange(count) == random.integers(count), random.integers(5), factors[row - 1])
    rows = pd.DataFrame(100 + 30 * factors @ random.normal(size=(count, 8)), columns=list("abcdefgh"))
    run = disentangle(rows, ordered=True, factors=factors, out=tmp_path, latents=7, epochs=4, batch_size=batch_size)
    assert (run.metrics["active_latents"], run.metrics["neighbours"]) == (count, "given")
    assert min(run.metrics["mig"], run.metrics["dci"]) > 0.8
    assert mig(embed(tmp_path, rows[rows.columns[::-1]]), factors).score == pytest.approx(run.metrics["mig"], abs=1e-3)


def test_files_are_neighbours_by_their_numbers_or_by_name(tmp_path):
    for name in ("a/f9", "a/f10", "a/f8", "b/f1", "b/f2"):
        (tmp_path / "frames" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 20 * int(name[3:])).save(tmp_path / "frames" / f"{name}.png")
    (tmp_path / "pairs.csv").write_text("first,second\nf10.png,b/f1.png\nf2.png,f8.png")

    def numbers(**options):
        found = read_observations(tmp_path / "frames", DisentangleSettings(out="", **options))
        return (found.data.images[:, 0, 0, 0].numpy()[found.pairs] // 20).tolist()

    assert numbers(ordered=True) == [[8, 9], [9, 10], [1, 2]]
    assert numbers(pairs=tmp_path / "pairs.csv") == [[10, 1], [2, 8]]


def test_latents_that_keep_little_get_a_warning(tmp_path):
    noise = np.random.default_rng(0).normal(size=(400, 12))
    with pytest.warns(UserWarning, match="keep only"):
        disentangle(noise, out=tmp_path, latents=2, **SHORT)


@pytest.mark.filterwarnings("ignore:the latents keep only")
@pytest.mark.parametrize(
    "options",
    [{"tc_budget": 0.1, "lower_bound": "js"}, {"changes": ["turn", lambda x: 1 - x]}, {"encoder": "test_resnet"}],
)
def test_a_stopped_run_resumes_to_the_same_weights_and_needs_no_factors(options, tmp_path, stopped):
    images = draw_sprites(60)["images"]
    whole = disentangle(images, out=tmp_path / "whole", **SHORT, **options)
    assert "mig" not in whole.metrics
    assert (whole.folder / "latents.png").exists()
    stopped(lambda: disentangle(images, out=tmp_path / "resumed", **SHORT, **options))
    assert (tmp_path / "resumed" / "last.ckpt").exists()
    resumed = disentangle(images, out=tmp_path / "resumed", **SHORT, **options)
    torch.testing.assert_close(load_file(resumed.encoder_file), load_file(whole.encoder_file), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": [[0, 1], [2, 60]]}, "pairs has 60"),
        ({"pairs": [[0, 1], [-1, 2]]}, "pairs has -1"),
        ({"pairs": [0, 1, 2]}, "shape"),
        ({"ordered": True, "changes": "zoom"}, "one or the other"),
        ({"ordered": True, "rotation": 0}, "sparse method has no setting rotation"),
        ({"changes": "hue"}, "three bands"),
        ({"changes": "zom"}, "did you mean 'zoom'"),
    ],
)
def test_wrong_neighbours_are_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        disentangle(draw_sprites(60)["images"], out=tmp_path, **options)


def test_wrong_factors_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="a row for each of the 60 images"):
        disentangle(draw_sprites(60)["images"], factors=np.arange(59), out=tmp_path / "run", **SHORT)
    assert not (tmp_path / "run").exists()
