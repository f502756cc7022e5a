"""Image encoders on timm backbones, and their files."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from mirepr.models.backbones import build_backbone
from mirepr.models.storage import load_module, save_module

SMALL_IMAGE_SIZE = 64


class Encoder(nn.Module):
    """Maps images of shape (N, in_channels, image_size, image_size) to (N, num_features).

    Attributes:
        backbone: The timm model.
        head: The projection head that follows it, or an identity.
        normalize: Whether float images are pixels from 0 to 1, which the encoder normalises. If not,
            they are passed on as they are. uint8 images are always pixels.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Any, recipe: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone
        self.recipe = recipe
        self.in_channels: int = recipe["in_channels"]
        self.image_size: int = recipe["image_size"] or backbone.pretrained_cfg["input_size"][-1]
        self.normalize: bool = recipe["normalize"]
        for name in ("mean", "std"):
            values = torch.tensor(backbone.pretrained_cfg[name], dtype=torch.float32)
            by_channel = values if len(values) == self.in_channels else values.mean().repeat(self.in_channels)
            self.register_buffer(name, by_channel[:, None, None])
        width, projection_dim = self._measure_width(), recipe["projection_dim"]
        self.head = projection_head(width, projection_dim) if projection_dim else nn.Identity()
        self.num_features: int = projection_dim or width

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != self.in_channels:
            raise ValueError(f"the encoder takes shape (N, {self.in_channels}, H, W), got {tuple(images.shape)}")
        if images.dtype == torch.uint8:
            images = self.normalized(images / 255)
        elif self.normalize:
            images = self.normalized(images)
        return self.head(self.backbone(images))

    def normalized(self, pixels: Tensor) -> Tensor:
        """Pixels from 0 to 1 as the backbone takes them."""
        return ((pixels - self.mean) / self.std).to(self.mean.dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `load_encoder` rebuilds this encoder from."""
        save_module(self, "encoder", self.recipe, path)

    def _measure_width(self) -> int:
        # timm's own num_features leaves out a head's hidden layer, as MobileNets have.
        blank = torch.zeros(1, self.in_channels, self.image_size, self.image_size)
        try:
            with torch.no_grad():
                return self.backbone.eval()(blank).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"{self.recipe['name']} cannot take images of {self.image_size} px: {error}") from error
        finally:
            self.backbone.train()


def projection_head(features: int, projection_dim: int) -> nn.Module:
    from lightly.models.modules import SimCLRProjectionHead

    return SimCLRProjectionHead(features, min(max(features, 256), 2048), projection_dim)


def create_encoder(
    name: str = "resnet18",
    *,
    image_size: int | None = None,
    in_channels: int = 3,
    pretrained: bool = False,
    small_stem: bool | None = None,
    normalize: bool = False,
    projection_dim: int | None = None,
    **options: Any,
) -> Encoder:
    """Any timm model as an encoder, or "convnet", a small one that suits a CPU.

    Args:
        image_size: The side of the input. The default is the model's own.
        pretrained: Whether to download the model's weights.
        small_stem: Whether the first layers keep more resolution. By default they do up to 64 px, unless
            pretrained weights expect the stock stem.
        normalize: Whether float inputs are pixels from 0 to 1. By default they are normalised already,
            as timm's and lightly's transforms make them.
        projection_dim: If set, the encoder ends in SimCLR's projection head, of this width.
        options: Passed to `timm.create_model`.

    >>> encoder = create_encoder("mobilenetv4_conv_small", image_size=32)
    >>> encoder.num_features, encoder(torch.rand(2, 3, 32, 32)).shape
    (1280, torch.Size([2, 1280]))
    """
    if in_channels < 1 or (image_size is not None and image_size < 1):
        raise ValueError(f"image_size and in_channels must be at least 1, got {image_size} and {in_channels}")
    if small_stem is None:
        small_stem = not pretrained and image_size is not None and image_size <= SMALL_IMAGE_SIZE
    recipe = {
        "name": name,
        "image_size": image_size,
        "in_channels": in_channels,
        "small_stem": small_stem,
        "pretrained": pretrained,
        "normalize": normalize,
        "projection_dim": projection_dim,
        "options": options,
    }
    return Encoder(build_backbone(recipe, download=pretrained), recipe)


def load_encoder(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Encoder:
    """The encoder of a run folder or a safetensors file, in eval mode.

    One that `train` made takes pixels, as uint8 or as floats from 0 to 1.
    """

    def build(recipe: dict[str, Any]) -> Encoder:
        # The weights are in this file, so timm has no need to open the ones that it started from.
        recipe["options"].pop("checkpoint_path", None)
        return Encoder(build_backbone(recipe, download=False), recipe)

    return load_module(path, "encoder", build).to(device)
