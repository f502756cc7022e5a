import itertools
from dataclasses import replace

import pytest
import torch

from mirepr.models.convnet import QuickNet
from mirepr.training.tasks.train.defaults import Facts, choose_defaults
from mirepr.training.tasks.train.settings import TrainSettings

CIFAR = Facts(50_000, 32, 3, is_text=False, starts_from_weights=False, device="cpu", threads=2, precision="bf16")


def chosen(given=None, **facts):
    return choose_defaults(TrainSettings(out="unused", **given or {}), replace(CIFAR, **facts))


def images_seen(images, **facts):
    found = chosen(images=images, **facts)
    steps = found.get("steps") or found["epochs"] * (images // found["batch_size"])
    return steps * found["batch_size"]


def test_every_choice_is_within_its_bounds():
    givens = [{}, {"minutes": 0.01}, {"epochs": 500}, {"encoder": "vit_tiny_patch16_224"}, {"pretrained": True}]
    for given, images, size, device in itertools.product(givens, [2, 100, 10**7], [2, 28, 224], ["cpu", "cuda"]):
        facts = {"images": images, "image_size": size, "device": device, "starts_from_weights": "pretrained" in given}
        settings = TrainSettings(out="unused", **chosen(given, **facts))
        assert settings.batch_size <= images and settings.view_size <= settings.image_size


def test_the_length_grows_with_the_data_up_to_a_limit():
    assert images_seen(100, image_size=16) < 3200 < images_seen(4000, image_size=24) < 64_000 < images_seen(50_000)
    assert images_seen(10**7, image_size=224) < 2 * images_seen(50_000)


def test_the_default_does_not_depend_on_the_processor():
    assert chosen(threads=64, precision="32") == chosen()


def test_a_larger_budget_gets_a_wider_net():
    widths = [chosen({"minutes": minutes})["encoder_options"]["width"] for minutes in (1, 3, 15)]
    assert widths[0] < widths[1] < widths[2]


@pytest.mark.parametrize("side", [32, 64, 128])
def test_larger_images_end_in_maps_of_one_size(side):
    layers = list(QuickNet(**chosen({"image_size": side}, image_size=side)["encoder_options"]))
    assert torch.nn.Sequential(*layers[:-1])(torch.rand(2, 3, side, side)).shape[2:] == (8, 8)


def test_a_callers_layers_are_not_mixed_with_ours():
    given = {"image_size": 64, "encoder_options": {"channels": [8] * 5}}
    assert "strides" not in chosen(given, image_size=64)["encoder_options"]


def test_text_is_not_mirrored():
    assert chosen()["flip"] and not chosen(is_text=True)["flip"]


def test_a_model_that_may_take_one_size_gets_whole_views():
    assert chosen({"encoder": "vit_tiny_patch16_224"}, image_size=96)["view_size"] == 96


def test_an_optimiser_that_we_do_not_know_needs_a_rate():
    with pytest.raises(ValueError, match="needs lr"):
        chosen({"optimizer": "lamb"})
