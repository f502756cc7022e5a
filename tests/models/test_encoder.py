import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from mirepr import create_encoder, embed, load_encoder
from mirepr.models.lookup import expected_input, find_encoder, trainable_encoder
from mirepr.models.whitening import Whitening

RELEASED = Path(__file__).parents[1] / "released" / "encoders"
NARROW = {"layers": (1, 1, 1, 1), "channels": (4, 4, 4, 8)}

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
    (tmp_path / "config.json").write_text('{"model_type": "dinov2"}')
    with pytest.raises(ValueError, match="is not a timm model"):
        create_encoder(f"local-dir:{tmp_path}")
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


@pytest.mark.parametrize(
    "name",
    [
        "mixer_s16_224",
        "resmlp_12_224",
        "gmlp_ti16_224",
        "crossvit_tiny_240",
        "sequencer2d_s",
        "fastvit_t8",
        "coat_lite_tiny",
        "naflexvit_base_patch16_gap",
    ],
)
def test_families_with_their_own_stems_build_for_small_images(name):
    encoder = create_encoder(name, image_size=32, **({"depth": 1} if "naflex" in name else {}))
    assert encoder(torch.rand(2, 3, 32, 32)).shape == (2, encoder.num_features)


def test_released_files_give_the_same_features():
    labels = np.arange(24) % 3
    noise = np.random.default_rng(0).integers(0, 120, (24, 10, 12, 3))
    images = (noise + 60 * np.eye(3, dtype=int)[labels][:, None, None]).astype(np.uint8)
    expected = {"convnet": np.load(RELEASED / "embeddings.npz")["x_train"], "resnet": np.load(RELEASED / "resnet.npy")}
    for name, features in expected.items():
        np.testing.assert_allclose(embed(RELEASED / f"{name}.safetensors", images), features, atol=1e-6)


def test_a_seed_gives_the_weights_that_it_gave_in_the_first_release():
    torch.manual_seed(0)
    built = [
        create_encoder("convnet", image_size=8, channels=(4, 6), strides=(2, 1)),
        torch.rand(8, 3, 8, 8),
        create_encoder("resnet18", image_size=8, layers=(1, 1, 1, 1), channels=(2, 2, 2, 3), in_channels=1),
    ]
    for name, encoder in zip(("convnet", "resnet"), built[::2], strict=True):
        released = load_encoder(RELEASED / f"{name}.safetensors")
        torch.testing.assert_close(dict(encoder.named_parameters()), dict(released.named_parameters()))


def test_the_whitening_and_the_pixel_scale_are_saved(tmp_path):
    encoder, images = (
        create_encoder("convnet", channels=(6,), strides=(2,), pixel_scale=(0, 4095)),
        torch.rand(9, 3, 8, 8),
    )
    plain_maker, plain = encoder.maker(), encoder.eval()(images).detach()
    encoder.set_whitening(Whitening(6).fit(plain))
    encoder.save(tmp_path / "encoder.safetensors")
    loaded = load_encoder(tmp_path)
    assert torch.equal(loaded(images), encoder.whitening(plain))
    assert torch.equal(loaded.features(images), plain)
    assert expected_input(tmp_path) == (32, 3, [0, 4095])
    assert loaded.maker().space == encoder.maker().space != plain_maker.space


def test_a_model_from_a_folder_loads_once_the_folder_is_gone(tmp_path):
    source = timm.create_model("test_vit", embed_dim=32, pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3)}).eval()
    timm.models.save_for_hf(source, tmp_path / "timm", model_args={"embed_dim": 32}, safe_serialization=True)
    encoder, images = create_encoder(f"local-dir:{tmp_path / 'timm'}", pretrained=True), torch.rand(2, 3, 160, 160)
    encoder.save(tmp_path / "encoder.safetensors")
    shutil.rmtree(tmp_path / "timm")
    loaded = load_encoder(tmp_path)
    assert torch.equal(loaded(images), source.forward_head(source.forward_features(images), pre_logits=True))
    assert loaded.maker().space == encoder.maker().space
    assert expected_input(tmp_path).image_size == 160


def test_pretrained_may_name_a_run(tmp_path):
    earlier, images = create_encoder("resnet18", image_size=16, **NARROW).eval(), torch.rand(2, 3, 16, 16)
    earlier.mean += 0.1
    earlier.save(tmp_path / "encoder.safetensors")
    for path in (tmp_path, str(tmp_path / "encoder.safetensors")):
        encoder = create_encoder("resnet18", pretrained=path).eval()
        assert torch.equal(encoder.from_pixels(images), earlier.from_pixels(images))
        assert encoder.is_pretrained
    with pytest.raises(ValueError, match="does not hold the weights of convnet"):
        create_encoder("convnet", pretrained=tmp_path)


@pytest.mark.parametrize("prefix", ["", "module.backbone."])
def test_pretrained_may_name_any_checkpoint_of_that_model(prefix, tmp_path):
    source, images = timm.create_model("resnet18", **NARROW).eval(), torch.rand(2, 3, 32, 32)
    torch.save({"epoch": 3, "state_dict": source.state_dict(prefix=prefix)}, tmp_path / "weights.pth")
    encoder = create_encoder("resnet18", pretrained=tmp_path / "weights.pth", **NARROW).eval()
    assert torch.equal(encoder(images), source.global_pool(source.forward_features(images)))


def test_weights_that_fit_only_in_part_are_refused(tmp_path):
    path = tmp_path / "weights.pt"
    torch.save(timm.create_model("resnet18", **NARROW | {"layers": (1, 2, 1, 1)}).state_dict(), path)
    for changes, message in [({}, "has no layer2.1"), ({"layers": (2, 2, 1, 1)}, "has no layer1.1")]:
        with pytest.raises(ValueError, match=message):
            create_encoder("resnet18", pretrained=path, **NARROW | changes)
    with pytest.raises(ValueError, match="name their timm model"):
        find_encoder(path)
    torch.save(nn.Linear(2, 2), path)
    with pytest.raises(ValueError, match="more than tensors"):
        create_encoder("resnet18", pretrained=path, **NARROW)
    with pytest.raises(FileNotFoundError, match="no file of weights"):
        create_encoder("resnet18", pretrained="absent.safetensors", **NARROW)


def test_a_module_of_ones_own_is_saved_as_weights_and_given_again(tmp_path):
    def module(width=4):
        return nn.Sequential(nn.Conv2d(1, width, 3), nn.BatchNorm2d(width), nn.AdaptiveAvgPool2d(2))

    mine, images = module().eval(), torch.rand(3, 1, 8, 8)
    create_encoder(mine, image_size=8, in_channels=1, normalize=True).save(tmp_path / "encoder.safetensors")
    assert torch.equal(load_encoder(tmp_path, module=module())(images), mine(images).flatten(1))
    with pytest.raises(ValueError, match=r"module=Sequential\("):
        load_encoder(tmp_path)
    with pytest.raises(ValueError, match="do not fit"):
        load_encoder(tmp_path, module=module(5))
    with pytest.raises(ValueError, match="cannot take 3-channel images of 8 px"):
        create_encoder(mine, image_size=8)


def test_training_on_from_a_run_keeps_its_weights_and_drops_its_whitening(tmp_path):
    earlier = create_encoder("convnet", image_size=8, channels=(6,), strides=(2,), projection_dim=4, normalize=True)
    earlier.set_whitening(Whitening(4).fit(torch.randn(20, 4)))
    earlier.eval().save(tmp_path / "encoder.safetensors")
    shape, images = {"image_size": 8, "in_channels": 3}, torch.rand(2, 3, 8, 8)
    with_head = trainable_encoder(tmp_path, **shape, projection_dim=4)
    assert with_head.training and with_head.is_pretrained and not earlier.is_pretrained
    assert torch.equal(with_head.eval()(images), earlier.features(images))
    assert trainable_encoder(tmp_path, **shape).num_features == 6
    with pytest.raises(ValueError, match="3-channel images of 8 px"):
        trainable_encoder(tmp_path, image_size=9, in_channels=3)
