"""A plain convnet for CPUs. timm's smallest models spend their time on depth that short runs cannot use."""

from collections.abc import Sequence

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import ConvNormAct
from torch import nn

CONVNET = "convnet"


class ConvNet(nn.Sequential):
    """3 × 3 convolutions, each with BatchNorm and ReLU, then an average. It takes timm's arguments."""

    def __init__(
        self,
        in_chans: int = 3,
        num_classes: int = 0,
        channels: Sequence[int] = (32, 64, 64, 128, 256),
        strides: Sequence[int] = (2, 2, 1, 2, 1),
    ) -> None:
        if len(channels) != len(strides):
            raise ValueError(f"convnet needs a stride for each of its channels, got {strides} and {channels}")
        layers = zip((in_chans, *channels), channels, strides, strict=False)
        blocks = [ConvNormAct(before, after, 3, stride=stride) for before, after, stride in layers]
        super().__init__(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.pretrained_cfg = {"input_size": (3, 32, 32), "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
