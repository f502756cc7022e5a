import pytest
import torch

from mirepr import create_encoder
from mirepr.models.convnet import LayoutPool, QuickNet


def test_the_pool_gives_means_and_contrasts():
    maps = torch.rand(2, 3, 4, 8)

    def half_the_difference(first, second):
        return 0.3 * (first.mean((2, 3)) - second.mean((2, 3))) / 2

    expected = [
        maps.mean((2, 3)),
        half_the_difference(maps[:, :, :2], maps[:, :, 2:]),
        half_the_difference(maps[:, :, [0, 3]], maps[:, :, 1:3]),
        half_the_difference(maps[..., [0, 1, 6, 7]], maps[..., 2:6]),
    ]
    torch.testing.assert_close(LayoutPool(0.3)(maps), torch.cat(expected, dim=1))
    torch.testing.assert_close(LayoutPool(0)(maps), expected[0])


@pytest.mark.parametrize("side", [1, 2, 3, 6, 7])
def test_mirroring_the_maps_changes_no_feature(side):
    maps = torch.rand(2, 3, side, side)
    torch.testing.assert_close(LayoutPool(0.3)(maps), LayoutPool(0.3)(maps.flip(3)))


@pytest.mark.parametrize("bands", [1, 3, 13])
def test_the_stem_loses_nothing_and_never_learns(bands):
    net, patches = QuickNet(bands), torch.randn(5, bands, 2, 2)
    stem, relu = list(net)[:2]
    positive, negative = relu(stem(patches)).flatten(1).chunk(2, dim=1)
    recovered = torch.linalg.solve(stem.weight[: 4 * bands].flatten(1), (positive - negative).T).T
    torch.testing.assert_close(recovered, patches.flatten(1), atol=1e-4, rtol=0)
    net(torch.rand(2, bands, 8, 8)).sum().backward()
    assert [name for name, x in net.named_parameters() if x.grad is None] == ["0.weight"]


def test_the_head_ignores_the_layout():
    encoder = create_encoder("quicknet", projection_dim=8, width=16).eval()
    features = torch.rand(3, 64)
    moved = torch.cat([features[:, :16], torch.rand(3, 48)], dim=1)
    assert torch.equal(encoder.head(features), encoder.head(moved))
    assert encoder(torch.rand(3, 3, 32, 32)).shape == (3, 8)


@pytest.mark.parametrize("name", ["convnet", "quicknet"])
def test_each_layer_needs_a_stride(name):
    with pytest.raises(ValueError, match="a stride for each"):
        create_encoder(name, channels=[8, 8])
