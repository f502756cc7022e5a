import json

import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from mirepr import create_encoder, load_encoder

WIDTHS = {
    "resnet18": 512,
    "resnet10t": 512,  # its conv1 is a Sequential
    "convnext_atto": 320,
    "mobilenetv4_conv_small": 1280,  # timm's num_features says 960
    "tf_efficientnet_lite0": 1280,
    "vit_tiny_patch16_224": 192,
    "convnet": 256,
}


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.parametrize(("size", "channels"), [(32, 3), (28, 1), (96, 5)])
def test_any_family_takes_any_input_and_survives_saving(name, size, channels, tmp_path):
    encoder, images = create_encoder(name, image_size=size, in_channels=channels), torch.rand(2, channels, size, size)
    features = encoder(images)
    assert features.shape == (2, encoder.num_features) == (2, WIDTHS[name])
    assert encoder.image_size == size
    features.square().sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters())
    encoder.save(tmp_path / "encoder.safetensors")
    assert torch.equal(load_encoder(tmp_path)(images), encoder.eval()(images))


@pytest.mark.parametrize(
    ("name", "small", "stock"),
    [
        ("resnet18", 16, 1),
        ("resnet10t", 16, 1),
        ("convnext_atto", 4, 1),
        ("mobilenetv4_conv_small", 4, 1),
        ("vit_tiny_patch16_224", 65, 5),
    ],
)
def test_a_small_stem_keeps_more_positions(name, small, stock):
    def positions(**options):
        backbone = create_encoder(name, image_size=32, **options).backbone
        return backbone.forward_features(torch.rand(2, 3, 32, 32))[0].numel() // backbone.num_features

    assert (positions(), positions(small_stem=False)) == (small, stock)


def test_resnet18_gets_the_usual_cifar_stem():
    assert sum(x.numel() for x in create_encoder("resnet18", image_size=32).parameters()) == 11_168_832


@pytest.mark.parametrize("small_stem", [None, True])
def test_a_pretrained_encoder_keeps_timms_weights(small_stem, tmp_path):
    encoder = create_encoder("resnet18.a1_in1k", pretrained=True, image_size=32, small_stem=small_stem).eval()
    theirs, images = (
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(),
        torch.randn(2, 3, 32, 32),
    )
    torch.testing.assert_close(encoder.backbone.state_dict(), theirs.state_dict())
    assert torch.equal(encoder(images), theirs(images)) == (not small_stem)
    encoder.save(tmp_path / "encoder.safetensors")
    assert torch.equal(load_encoder(tmp_path)(images), encoder(images))


def test_pixels_are_normalised_once():
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    encoder = create_encoder("convnet", normalize=True).eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    expected = encoder.backbone((pixels / 255 - mean) / std)
    torch.testing.assert_close([encoder(pixels), encoder(pixels / 255)], [expected, expected])


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="did you mean 'resnet18'"):
        create_encoder("resnet-18")
    with pytest.raises(ValueError, match="no pretrained weights"):
        create_encoder("convnet", pretrained=True)
    with pytest.raises(FileNotFoundError, match="no encoder"):
        load_encoder(tmp_path)
    (tmp_path / "encoder.safetensors").write_bytes(b"not weights")
    with pytest.raises(ValueError, match="damaged"):
        load_encoder(tmp_path)


def test_a_file_from_a_later_release_is_refused(tmp_path):
    path = tmp_path / "encoder.safetensors"
    create_encoder("convnet").save(path)
    with safe_open(path, "pt") as file:
        recipe = json.loads(file.metadata()["mirepr.encoder"])
    save_file(load_file(path), tmp_path / "later", {"mirepr.encoder": json.dumps(recipe | {"format_version": 2})})
    with pytest.raises(ValueError, match="upgrade mirepr"):
        load_encoder(tmp_path / "later")
