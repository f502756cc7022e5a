"""Plain convnets for CPUs. timm's smallest models spend their time on depth that short runs cannot use."""

import math
from collections.abc import Sequence

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import ConvNormAct
from torch import Tensor, nn

CONVNET, QUICKNET = "convnet", "quicknet"

# The variance of a photo's 2 × 2 patches along each cosine pattern, as a share of their mean brightness's.
_PATTERN_VARIANCES = (1, 0.035, 0.035, 0.003)
_COLOR_VARIANCE, _NOISE_VARIANCE = 0.04, 5e-4


class ConvNet(nn.Sequential):
    """3 × 3 convolutions, each with BatchNorm and ReLU, then an average. It takes timm's arguments."""

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 0,
        channels: Sequence[int] = (32, 64, 64, 128, 256),
        strides: Sequence[int] = (2, 2, 1, 2, 1),
    ) -> None:
        layers = _layer_shapes(CONVNET, in_chans, channels, strides)
        blocks = [ConvNormAct(before, after, 3, stride=stride) for before, after, stride in layers]
        super().__init__(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.pretrained_cfg = {"input_size": (3, 32, 32), "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


class QuickNet(nn.Sequential):
    """The net that learns most in minutes: a fixed stem that whitens patches, then 3 × 3 convolutions.

    Its features are each channel's mean, then three contrasts that say where in the image it responds.

    Args:
        in_chans: The number of bands.
        num_classes: Unused, as in every encoder. timm's models take it.
        channels: The width of each 3 × 3 layer. A layer that keeps its input's shape is residual.
        strides: The stride of each of those.
        width: The channels of the 1 × 1 layer that comes last. There are four features for each.
        layout_weight: The weight of the contrasts. With 0, the features are the means alone.

    >>> QuickNet()(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 1024])
    """

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 0,
        channels: Sequence[int] = (64, 64, 128, 128, 192),
        strides: Sequence[int] = (2, 1, 2, 1, 1),
        width: int = 256,
        layout_weight: float = 0.3,
    ) -> None:
        stem = _whitening_stem(in_chans)
        blocks = [_Block(*shape) for shape in _layer_shapes(QUICKNET, stem.out_channels, channels, strides)]
        widening = _Block(channels[-1], width, stride=1, kernel=1)
        super().__init__(stem, nn.ReLU(inplace=True), *blocks, widening, LayoutPool(layout_weight))
        self.width = width
        self.pretrained_cfg = {"input_size": (3, 32, 32), "mean": (0.5,), "std": (1.0,)}

    def projection_head(self, projection_dim: int) -> nn.Module:
        """SimCLR's head on the means alone, since two crops of an image do not share a layout."""
        from lightly.models.modules import SimCLRProjectionHead

        head = SimCLRProjectionHead(self.width, 2 * self.width, projection_dim)
        return nn.Sequential(_FirstColumns(self.width), head)


def _layer_shapes(
    name: str, inputs: int, channels: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int, int]]:
    if len(channels) != len(strides):
        raise ValueError(f"{name} needs a stride for each of its channels, got {strides} and {channels}")
    return list(zip((inputs, *channels), channels, strides, strict=False))


def _cosines(length: int) -> Tensor:
    """The orthonormal basis of the discrete cosine transform, a pattern to a row."""
    angles = math.pi / length * torch.outer(torch.arange(length), torch.arange(length) + 0.5)
    return nn.functional.normalize(angles.cos(), dim=1)


def _whitening_stem(bands: int) -> nn.Conv2d:
    """Gives edges and colours the variance of brightness. Each comes with both signs, so a ReLU loses nothing."""
    patterns = torch.kron(_cosines(bands), torch.kron(_cosines(2), _cosines(2)))
    band_variances = torch.tensor([1.0] + [_COLOR_VARIANCE] * (bands - 1))
    variances = torch.kron(band_variances, torch.tensor(_PATTERN_VARIANCES)) + _NOISE_VARIANCE
    filters = (patterns * variances.rsqrt()[:, None]).view(-1, bands, 2, 2)
    stem = nn.Conv2d(bands, 2 * len(filters), 2, bias=False)
    stem.weight = nn.Parameter(torch.cat([filters, -filters]), requires_grad=False)
    return stem


class _Block(nn.Sequential):
    def __init__(self, before: int, after: int, stride: int, kernel: int = 3) -> None:
        convolution, norm = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)
        super().__init__(convolution, norm, nn.ReLU(inplace=True))
        self.adds_input = before == after and stride == 1
        if self.adds_input:
            nn.init.constant_(norm.weight, 0.5)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps) if self.adds_input else super().forward(maps)


class LayoutPool(nn.Module):
    """Each channel's mean, then three contrasts: top with bottom, and the middle rows and columns with the outer.

    Mirroring the maps changes none of them. A contrast of left with right would be noise in most photos.
    """

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def patterns(self, height: int, width: int, device: torch.device) -> Tensor:
        """What each position counts for in each summary, of shape (summaries, height · width)."""
        # Twice the distance from the centre, which is a whole number.
        down = torch.arange(1 - height, height, 2, device=device)[:, None].expand(height, width)
        across = torch.arange(1 - width, width, 2, device=device).expand(height, width)
        contrasts = [-down, 2 * down.abs() - height, 2 * across.abs() - width] if self.weight else []
        patterns = [torch.ones(height, width, device=device), *(self.weight * x.sign() for x in contrasts)]
        return torch.stack(patterns).flatten(1) / (height * width)

    def forward(self, maps: Tensor) -> Tensor:
        patterns = self.patterns(maps.shape[2], maps.shape[3], maps.device).to(maps.dtype)
        return (patterns @ maps.permute(0, 2, 3, 1).flatten(1, 2)).flatten(1)


class _FirstColumns(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, features: Tensor) -> Tensor:
        return features[:, : self.count]
