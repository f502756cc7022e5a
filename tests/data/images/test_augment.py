import pytest
import torch
import torchvision.transforms.v2.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from mirepr.data import BatchAugment


def draws(count, brightness=0.5, contrast=0.5, saturation=0.5, hue=0.5, gray=False, flip=False):
    """Draws that leave a square image whole, and as it is unless told otherwise."""
    colour, place = [brightness, contrast, saturation, hue, 0, float(not gray)], [0, 0, float(not flip)]
    return torch.tensor(colour + place + [1] * 6 + [0.5] * 6).repeat(count, 1)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, lambda x: x),
        ({"flip": True}, TF.horizontal_flip),
        ({"brightness": 1}, lambda x: TF.adjust_brightness(x, 1.4)),
        ({"contrast": 0}, lambda x: TF.adjust_contrast(x, 0.6)),
        ({"saturation": 1}, lambda x: TF.adjust_saturation(x, 1.4)),
        ({"gray": True, "hue": 1}, lambda x: TF.rgb_to_grayscale(x, 3)),
    ],
)
def test_each_step_equals_torchvisions(change, expected, device):
    images = torch.rand(3, 3, 12, 12, device=device)
    found = BatchAugment(12)(images, draws(3, **change).to(device))
    torch.testing.assert_close(found, expected(images), atol=2e-4, rtol=0)


def test_hue_turns_as_far_as_torchvisions():
    pastel = torch.tensor([0.6, 0.4, 0.4]).view(1, 3, 1, 1)
    found, expected = BatchAugment(1, color_strength=5 / 3)(pastel, draws(1, hue=1)), TF.adjust_hue(pastel, 1 / 3)
    torch.testing.assert_close(found - found.mean(), expected - expected.mean())


@pytest.mark.parametrize("size", [5, 20, 33])
def test_resizing_equals_torchvisions_with_antialiasing(size):
    images = torch.rand(2, 3, 20, 20)
    torch.testing.assert_close(BatchAugment(size)(images, draws(2)), TF.resize(images, size), atol=1e-5, rtol=0)


def test_crops_are_distributed_as_torchvisions():
    ramp = torch.linspace(0, 1, 100).expand(100, 100)
    augment = BatchAugment(20, min_scale=0.1, color_probability=0, flip_probability=0)
    views = augment(torch.stack([ramp, ramp.T]).expand(1500, 2, 100, 100))
    widths, heights = ((x[:, -2] - x[:, 1]) * 99 * 20 / 17 for x in (views[:, 0, 0], views[:, 1, :, 0]))
    theirs = torch.tensor([RandomResizedCrop.get_params(ramp[None], (0.1, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    assert ks_2samp(widths * heights, theirs[:, 2] * theirs[:, 3]).pvalue > 0.01
    assert ks_2samp(widths / heights, theirs[:, 3] / theirs[:, 2]).pvalue > 0.01


def test_each_image_has_its_own_parameters():
    views = BatchAugment(8)(torch.rand(1, 3, 8, 8).expand(1000, -1, -1, -1))
    assert len(views.unique(dim=0)) == 1000
    assert ((views[:, 0] - views[:, 1]).abs().amax((1, 2)) < 1e-6).float().mean() == pytest.approx(0.2, abs=0.04)


@given(st.integers(1, 5), st.integers(1, 20), st.integers(1, 20), st.integers(1, 20), st.floats(0.01, 1))
def test_any_shape_gives_pixels_and_leaves_the_input_alone(channels, height, width, size, min_scale):
    images = torch.rand(4, channels, height, width)
    before = images.clone()
    views = BatchAugment(size, min_scale=min_scale)(images)
    assert views.shape == (4, channels, size, size)
    assert 0 <= views.min() <= views.max() <= 1
    assert torch.equal(images, before)


def more_draws(count, upturn=False, angle=0.5, sigma=None):
    more = [float(not upturn), angle, float(sigma is None), ((sigma or 0.1) - 0.1) / 1.9]
    return torch.cat([draws(count), torch.tensor(more).repeat(count, 1)], dim=1)


@pytest.mark.parametrize("bands", [1, 3, 13])
@pytest.mark.parametrize("size", [16, 70])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, lambda x: x),
        ({"upturn": True}, TF.vertical_flip),
        ({"angle": 1}, lambda x: x.rot90(1, (2, 3))),
        ({"sigma": 1}, lambda x: TF.gaussian_blur(x, 7, 1.0)),
        ({"sigma": 2}, lambda x: TF.gaussian_blur(x, 13, 2.0)),
    ],
)
def test_upturning_rotation_and_blur_equal_torchvisions(change, expected, size, bands, device):
    images = torch.rand(2, bands, size, size, device=device)
    augment = BatchAugment(size, vertical_flip_probability=0.5, rotation=90, blur_probability=0.5)
    torch.testing.assert_close(augment(images, more_draws(2, **change).to(device)), expected(images), atol=2e-4, rtol=0)


def test_a_small_turn_equals_torchvisions_away_from_the_corners():
    images = torch.rand(2, 3, 20, 20)
    found, expected = BatchAugment(20, rotation=30)(images, more_draws(2, angle=0)), TF.rotate(images, -30, 2)
    torch.testing.assert_close(found[..., 4:-4, 4:-4], expected[..., 4:-4, 4:-4], atol=2e-4, rtol=0)


def test_gradients_reach_the_images():
    images = torch.rand(2, 3, 70, 70, requires_grad=True)
    BatchAugment(70, rotation=10)(images).sum().backward()
    assert images.grad.abs().sum() > 0
