import json
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from shell import mirepr as command
from shell import results
from torch import nn

from mirepr import create_encoder, embed, export, train
from mirepr.models.whitening import Whitening

NARROW = {"layers": (1, 1, 1, 1), "channels": (64, 8, 12, 16)}
EXPRESSIBLE = {
    "quicknet": ("quicknet", {"channels": (8, 8, 12), "strides": (2, 1, 2)}),
    "quicknet with a middle row": (
        "quicknet",
        {"channels": (8, 6), "strides": (2, 2), "image_size": 28, "in_channels": 1},
    ),
    "quicknet and its head": (
        "quicknet",
        {"channels": (8, 8), "strides": (1, 2), "image_size": 12, "projection_dim": 5},
    ),
    "convnet": ("convnet", {"channels": (8, 16), "strides": (2, 2)}),
    "odd size and a head": (
        "convnet",
        {"channels": (5, 7, 9), "strides": (1, 1, 2), "image_size": 15, "projection_dim": 12},
    ),
    "stock resnet": ("resnet18", {"image_size": 72, **NARROW}),
    "grey resnet": ("resnet18", {"image_size": 72, "in_channels": 1, **NARROW}),
    "small stem": ("resnet18", {"image_size": 16, **NARROW}),
    "bottlenecks": ("resnet26", {"image_size": 13, "layers": (1, 1, 1, 1), "channels": (4, 4, 4, 4)}),
    "vit": ("test_vit", {"image_size": 32}),
    "efficientnet": ("test_efficientnet", {"image_size": 72}),
}


def as_if_trained(name, whiten=True, **options):
    encoder = create_encoder(name, normalize=True, **options)
    for module in encoder.modules():
        if isinstance(module, nn.BatchNorm2d):  # ResNets start with their branches switched off
            nn.init.uniform_(module.weight, 0.5, 1.5)
    pixels = torch.rand(24, encoder.in_channels, encoder.image_size, encoder.image_size)
    with torch.no_grad():
        encoder(pixels)
        if whiten:
            encoder.set_whitening(Whitening(encoder.num_features).fit(encoder.eval()(pixels)))
    return encoder


def through_timm(folder, pictures):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([transform(picture) for picture in pictures])).detach().numpy()


def assert_same_features(found, expected):
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("case", EXPRESSIBLE)
def test_timm_gives_the_same_features_with_its_own_preprocessing(case, whiten, tmp_path):
    name, options = EXPRESSIBLE[case]
    encoder = as_if_trained(name, whiten, **options)
    size = encoder.image_size
    pixels = np.random.default_rng(0).integers(256, size=(5, size, size, encoder.in_channels), dtype=np.uint8)
    assert export(encoder, tmp_path / "out", format="timm") == tmp_path / "out"
    pictures = [Image.fromarray(image.squeeze()) for image in pixels]
    assert_same_features(through_timm(tmp_path / "out", pictures), embed(encoder, pixels))
    assert encoder.training != whiten


def test_a_model_that_timm_has_keeps_its_name_and_its_cropping(photo_folder, tmp_path):
    source = timm.create_model("test_resnet", num_classes=0)
    encoder = create_encoder(source)
    export(encoder, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architecture"] == "test_resnet"
    files = sorted(photo_folder.rglob("*.jpg"))[:3]
    assert_same_features(through_timm(tmp_path, map(Image.open, files)), embed(encoder, files))


def test_a_default_run_gives_the_same_features_of_photos_in_timm(photo_folder, tmp_path):
    run = train(photo_folder, out=tmp_path, steps=1, probes=False)
    files = sorted(photo_folder.rglob("*.jpg"))[:8]
    assert_same_features(through_timm(export(run), map(Image.open, files)), embed(run, files))


@pytest.mark.parametrize(
    ("name", "options", "obstacle"),
    [
        ("test_efficientnet", {"image_size": 32}, "a stem for small images"),
        ("test_vit", {"image_size": 32, "projection_dim": 8}, "a projection head"),
        (nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1)), {"image_size": 8}, "your own"),
    ],
)
def test_what_timm_cannot_express_is_refused_and_nothing_is_written(name, options, obstacle, tmp_path):
    with pytest.raises(ValueError, match=f"{obstacle}.*format onnx"):
        export(as_if_trained(name, **options), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_onnx_runtime_goes_from_pixels_to_features_at_any_batch_size(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    encoder = as_if_trained("quicknet", image_size=12, in_channels=2, channels=(4, 4), strides=(2, 1))
    encoder.save(tmp_path / "encoder.safetensors")
    path = results("export", tmp_path, "--format", "onnx")["path"]
    assert b"site-packages" not in (tmp_path / "onnx" / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(path)
    for count in (1, 7):
        pixels = torch.rand(count, 2, 12, 12)
        assert_same_features(session.run(["features"], {"pixels": pixels.numpy()})[0], encoder(pixels).detach().numpy())


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"mirepr\[onnx\]"):
        export(create_encoder("convnet"), tmp_path / "model.onnx")


def test_an_export_replaces_nothing_unasked(tmp_path):
    as_if_trained("convnet", channels=(4,), strides=(2,)).save(tmp_path / "model.safetensors")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.json").write_text("mine")
    arguments = ["export", tmp_path / "model.safetensors", "--out"]
    assert "--overwrite" in command(*arguments, tmp_path / "out").stderr
    assert "destroy the input" in command(*arguments, tmp_path, "--overwrite").stderr
    assert (tmp_path / "out" / "config.json").read_text() == "mine"
    assert results(*arguments, tmp_path / "out", "--overwrite")["format"] == "timm"
