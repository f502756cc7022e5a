import copy

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from tiny_models import tiny_clip, tiny_text_model
from torch import nn
from torch.utils.data import TensorDataset

from mirepr import create_encoder, embed, load_encoder, load_model, probe
from mirepr.data import load_images
from mirepr.evaluation import knn_probe, scoring
from mirepr.models.whitening import Whitening
from mirepr.provenance import Maker
from mirepr.training.tasks.embed.embedder import Embedder


def small(**options):
    return create_encoder("convnet", **{"image_size": 16, "channels": (8, 12), "strides": (2, 2)} | options)


def noise(count, size=16, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def space_of(path):
    return Maker.from_json(np.load(path)["made_by"]).space


@pytest.mark.parametrize("normalize", [False, True])
def test_embedding_leaves_the_encoder_as_it_was(normalize, device):
    encoder = small(normalize=normalize).to(device)
    encoder.backbone[0].eval()
    state, modes = copy.deepcopy(encoder.state_dict()), [module.training for module in encoder.modules()]
    images, random_state = torch.randint(256, (7, 3, 16, 16), dtype=torch.uint8), torch.get_rng_state()
    features = embed(encoder, images, batch_size=3)
    embed("convnet", images, pretrained=False)
    torch.testing.assert_close(encoder.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in encoder.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    np.testing.assert_allclose(features, encoder.eval()(images.to(device)).numpy(force=True), atol=1e-4)


@pytest.mark.parametrize(("taken", "given"), [(1, 3), (3, 1)])
def test_images_are_fitted_to_the_encoder(taken, given):
    encoder = small(in_channels=taken).eval()
    expected = encoder(torch.full((1, taken, 16, 16), 200, dtype=torch.uint8)).detach()
    np.testing.assert_allclose(embed(encoder, np.full((1, given, 40, 50), 200, np.uint8)), expected, atol=1e-3)


def test_any_module_is_given_plain_pixels():
    images = noise(4, size=5)
    expected = images.transpose(0, 3, 1, 2).reshape(4, -1) / 255
    np.testing.assert_allclose(embed(nn.Identity(), load_images(images).train), expected, atol=1e-6)


def test_a_module_that_squeezes_its_output_embeds_a_last_batch_of_one():
    class Squeezing(nn.Module):
        def forward(self, images):
            return images.mean((2, 3), keepdim=True).squeeze()

    np.testing.assert_allclose(embed(Squeezing(), noise(5), batch_size=4), noise(5).mean((1, 2)) / 255, atol=1e-6)


def test_every_form_of_the_same_images_gives_the_same_rows(tmp_path):
    encoder, images = small(), noise(6)
    files = [tmp_path / f"{9 - row}.png" for row in range(6)]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image).save(file)
    pd.DataFrame({"path": [file.name for file in files], "label": list("ababab")}).to_csv(
        tmp_path / "list.csv", index=False
    )
    dataset = TensorDataset(torch.from_numpy(images).permute(0, 3, 1, 2), torch.arange(6) % 2)
    expected = embed(encoder, images)
    for data in (files, tmp_path / "list.csv", dataset, {"x_train": images[:4], "x_test": images[4:]}):
        np.testing.assert_allclose(embed(encoder, data), expected, atol=1e-6)
    for one in (images[2], files[2], Image.open(files[2])):
        np.testing.assert_allclose(embed(encoder, one), expected[2:3], atol=1e-6)

    embed(encoder, tmp_path / "list.csv", out=tmp_path / "rows.npz")
    saved = np.load(tmp_path / "rows.npz")
    assert saved["names_train"].tolist() == [file.name for file in files]
    assert "".join(saved["classes"][saved["y_train"]]) == "ababab"


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_a_pretrained_timm_model_gets_its_own_preprocessing(crop_mode, photo_folder, tmp_path):
    crop = {"crop_mode": crop_mode, "crop_pct": 0.8, "interpolation": "bicubic", "input_size": (3, 72, 72)}
    model = timm.create_model("test_efficientnet", num_classes=0, pretrained_cfg_overlay=crop).eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(photo_folder.rglob("*.jpg"))[:4]
    expected = model(torch.stack([transform(Image.open(file)) for file in files])).detach().numpy()
    create_encoder(f"local-dir:{tmp_path}", pretrained=True).save(tmp_path / "encoder.safetensors")
    for encoder in (f"local-dir:{tmp_path}", tmp_path / "encoder.safetensors"):
        np.testing.assert_allclose(embed(encoder, files), expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_allclose(embed(model, files, image_size=72), expected, atol=1e-4 * np.abs(expected).max())


def test_deep_images_are_read_on_the_scale_that_the_encoder_stored(tmp_path):
    small(in_channels=1, normalize=True, pixel_scale=(0, 4095)).save(tmp_path / "encoder.safetensors")
    dim = np.random.default_rng(0).integers(900, size=(5, 16, 16), dtype=np.uint16)
    expected = load_encoder(tmp_path)(torch.from_numpy(dim / np.float32(4095))[:, None]).detach()
    np.testing.assert_allclose(embed(tmp_path, dim), expected, atol=1e-6)


def test_files_record_the_weights_and_the_preprocessing(tmp_path):
    def space(encoder, data=None, **options):
        embed(encoder, noise(9) if data is None else data, out=tmp_path / "rows.npz", overwrite=True, **options)
        return space_of(tmp_path / "rows.npz")

    encoder = small()
    encoder.save(tmp_path / "encoder.safetensors")
    assert space(encoder) == space(tmp_path, noise(3, seed=1)) == load_model(encoder).maker.space
    named = [space("convnet", pretrained=False, **options) for options in ({}, {"seed": 1}, {"image_size": 16})]
    whitened = [space(encoder, whiten=True), space(encoder, noise(9, seed=1), whiten=True)]
    assert len({space(encoder), space(small()), *named, *whitened}) == 7
    assert space(encoder, noise(1, seed=2), whiten_on=noise(9)) == whitened[0]


def test_a_whitening_is_fitted_on_the_training_rows_alone(shapes_file):
    encoder, data = small(), load_images(shapes_file)
    train, test = embed(encoder, data.train), embed(encoder, data.test)
    whitening = Whitening(12).fit(train)
    expected = whitening(torch.from_numpy(np.concatenate([train, test]))).numpy()
    np.testing.assert_allclose(embed(encoder, data, whiten=True), expected, atol=1e-4)
    assert encoder.whitening is None

    scores = probe(encoder, data, whiten=True)
    assert scores["knn_top1"] == knn_probe(expected[:96], data.train.labels, expected[96:], data.test.labels).top1
    assert scores["backbone_knn_top1"] == knn_probe(train, data.train.labels, test, data.test.labels).top1
    encoder.set_whitening(whitening)
    assert probe(encoder, data) == probe(encoder, data, whiten=True) == scores
    np.testing.assert_array_equal(embed(encoder, data.train, whiten=False), train)


def test_of_two_calls_with_one_output_the_first_to_finish_keeps_it(tmp_path, monkeypatch):
    out, original, rival = tmp_path / "rows.npz", Embedder.embed, small()

    def overtaken(*arguments):
        monkeypatch.setattr(Embedder, "embed", original)
        embed(rival, noise(3), out=out)
        return original(*arguments)

    monkeypatch.setattr(Embedder, "embed", overtaken)
    with pytest.raises(OSError, match="exists"):
        embed(small(), noise(5), out=out)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.npz"]
    assert space_of(out) == rival.maker().space


def test_broken_weights_are_not_written(tmp_path):
    encoder = small()
    encoder.backbone[0].conv.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN or infinity for the image 0"):
        embed(encoder, noise(2), out=tmp_path / "rows.npz")
    assert not any(tmp_path.iterdir())


def test_copies_in_a_file_stay_on_one_side_even_if_rounding_parts_them(tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(100, 200)).repeat(3, 0), random.integers(2, size=100).repeat(3)
    np.savez(tmp_path / "rows.npz", x_train=x + 1e-6 * random.normal(size=x.shape), y_train=y)
    scores = probe(tmp_path / "rows.npz")
    assert scores["linear_top1"] < 0.75
    assert scores["probe_test_images"] == 60
    np.savez(tmp_path / "leaky.npz", X_train=x[::3], y_train=y[::3], X_test=x[1:30:3], y_test=y[1:30:3])
    with pytest.warns(UserWarning, match="10 of the 10 test rows are copies"):
        probe(tmp_path / "leaky.npz")


def test_anyones_file_may_hold_unlabelled_rows_or_measurements(tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 4))
    np.savez(
        tmp_path / "few.npz", x_train=x + 9 * np.sign(x[:, :1]), y_train=np.where(np.arange(600) < 60, x[:, 0] > 0, -1)
    )
    scores = probe(tmp_path / "few.npz", whiten=True)
    assert (scores["linear_top1"], scores["probe_train_images"], len(scores["knn_per_class"])) == (1, 48, 2)
    np.savez(tmp_path / "sums.npz", x_train=x, y_train=x.sum(1))
    assert probe(tmp_path / "sums.npz")["linear_r2"] > 0.999


def test_a_run_scores_a_stated_sample_with_every_class(monkeypatch, caplog):
    labels = np.repeat([0, 1, 2, -1], [300, 98, 2, 50])
    data = load_images(
        {"x_train": noise(450, 4), "y_train": labels, "x_test": noise(90, 4, 1), "y_test": labels[250:340]}
    )
    encoder = small(image_size=4)
    whole = scoring.embed_sample(encoder, data, whiten=True)
    assert (len(whole.train), len(whole.test), scoring.score_sample(whole)["probe_train_images"]) == (450, 90, 400)
    np.testing.assert_allclose(whole.test_features, embed(encoder, data.test), atol=1e-4)

    monkeypatch.setattr(scoring, "_LEAST_IMAGES", 1)
    monkeypatch.setattr(scoring, "_MOST_FLOPS_ON_CPU", 60 * scoring.flops_per_image(encoder))
    sample = scoring.embed_sample(encoder, data, whiten=False)
    assert (np.bincount(sample.train.labels).tolist(), len(sample.test)) == ([37, 12, 1], 10)
    assert "50 of the 400 labelled training images and 10 of the 90" in caplog.text
    assert list(scoring.score_sample(scoring.embed_sample(encoder, data, whiten=True, probes=False))) == [
        "effective_rank"
    ]


def test_features_too_wide_to_whiten_do_not_cost_a_run_its_scores():
    encoder = create_encoder(nn.Flatten(), image_size=64)
    sample = scoring.embed_sample(encoder, load_images(noise(4, size=64)), whiten=True)
    assert (encoder.whitening, sample.train_features.shape) == (None, (4, 3 * 64 * 64))


def test_a_text_model_embeds_lists_lines_and_tables(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder, texts = tiny_text_model(tmp_path / "model"), ["a red circle", "a blue square, small", "a dog"] * 2
    expected = SentenceTransformer(str(folder)).encode(texts)
    (tmp_path / "lines.txt").write_text("\n".join(texts))
    table = pd.DataFrame({"file": [f"00{row}" for row in range(6)], "Words": texts, "label": list("xyzxyz")})
    table.to_csv(tmp_path / "table.csv", index=False)
    for data in (texts, table["Words"], tmp_path / "lines.txt"):
        np.testing.assert_allclose(embed(folder, data), expected, atol=1e-5)
    np.testing.assert_allclose(embed(folder, "a dog"), expected[2:3], atol=1e-5)
    np.testing.assert_allclose(
        embed(folder, tmp_path / "table.csv", text="words", out=tmp_path / "a.npz"), expected, atol=1e-5
    )
    saved = np.load(tmp_path / "a.npz")
    assert (saved["names_train"].tolist(), saved["y_train"].tolist()) == (table["file"].tolist(), [0, 1, 2] * 2)
    with pytest.raises(ValueError, match="--text"):
        embed(folder, table)
    with pytest.raises(ValueError, match="embeds text"):
        embed(folder, tmp_path)
    with pytest.raises(ValueError, match="takes images, and the data holds texts"):
        embed(small(), texts)


def test_a_clip_model_embeds_images_and_texts_in_one_space(photo_folder, tmp_path):
    folder = tiny_clip(tmp_path / "model")
    model, files, texts = load_model(folder), sorted(map(str, photo_folder.rglob("*.jpg")))[:3], ["a dog", "a circle"]
    np.testing.assert_allclose(embed(folder, files, out=tmp_path / "a.npz"), model.embed_images(files), atol=1e-5)
    np.testing.assert_allclose(embed(model, texts, out=tmp_path / "b.npz"), model.embed_texts(texts), atol=1e-5)
    assert space_of(tmp_path / "a.npz") == space_of(tmp_path / "b.npz")
    assert "backbone_knn_top1" in probe(model, photo_folder, whiten=True)
