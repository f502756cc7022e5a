import pytest
import torch

import mirepr
from mirepr.data import load_images
from mirepr.training.tasks.train.adapting import blend_with_start, copy_weights
from mirepr.training.tasks.train.settings import TrainSettings

LAYERS = {"channels": [8, 8], "strides": [2, 2]}


def stripes(labelled=True):
    """Two classes, which differ in their first band alone."""
    labels, images = torch.arange(60) % 2, torch.rand(60, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    images[:, 0] = (images[:, 0] + 4 * labels[:, None, None]) / 5
    return load_images({"images": images, "labels": labels} if labelled else images, channels_last=False).train


def reading(band):
    layer = torch.nn.Conv2d(2, 1, 1, bias=False)
    layer.weight.data = torch.eye(2)[band].view(1, 2, 1, 1)
    return mirepr.create_encoder(layer, image_size=4, in_channels=2, normalize=True)


@pytest.mark.parametrize(("before", "after", "shares"), [(0, 1, [0]), (1, 0, [0.5, 1]), (0, 0, [0])])
def test_a_change_is_kept_only_if_it_helps(before, after, shares):
    encoder, start, end = reading(after), copy_weights(reading(before)), copy_weights(reading(after))
    share = blend_with_start(encoder, start, stripes(), TrainSettings(out="unused"))["trained_share"]
    assert share in shares
    torch.testing.assert_close(encoder.backbone.weight, (1 - share) * start["weight"] + share * end["weight"])


def test_with_no_labels_half_is_kept():
    encoder = reading(1)
    blend_with_start(encoder, copy_weights(reading(0)), stripes(labelled=False), TrainSettings(out="unused"))
    assert encoder.backbone.weight.flatten().tolist() == [0.5, 0.5]


def test_a_pretrained_run_keeps_its_statistics_and_the_share_that_was_asked_for(tmp_path):
    images, start = torch.rand(16, 3, 16, 16), mirepr.create_encoder("convnet", image_size=16, **LAYERS)
    start.save(tmp_path / "start.safetensors")
    options = {"encoder": "convnet", "pretrained": tmp_path / "start.safetensors", "steps": 3, "lr": 0.01}
    runs = [mirepr.train(images, out=tmp_path / str(x), trained_share=x, progress=False, **options) for x in (1, 0.25)]
    first, whole, part = copy_weights(start), *(copy_weights(mirepr.load_encoder(run.folder)) for run in runs)
    for name in first:
        assert torch.equal(whole[name], first[name]) == ("running" in name)
        torch.testing.assert_close(part[name], 0.75 * first[name] + 0.25 * whole[name])
