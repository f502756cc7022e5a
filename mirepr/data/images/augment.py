"""SimCLR's augmentations on a whole batch at once, with each image's own random parameters."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LUMA = (0.299, 0.587, 0.114)
_CROP_TRIES = 6


@dataclass(frozen=True)
class BatchAugment:
    """A random resized crop, flip, colour jitter and greyscale.

    The crop is two small matrix products per image, and all the colour changes are one 3 × 3 matrix.

    Args:
        size: The side of the output.
        min_scale: The smallest crop, as a share of the image's area.
        color_strength: Brightness, contrast and saturation vary by ±0.8 times this, and hue by ±0.2 times.
        color_probability: Of the jitter.
        gray_probability: Of greyscale.
        flip_probability: Of mirroring left and right.

    >>> images = torch.randint(0, 256, (8, 3, 40, 40), dtype=torch.uint8)
    >>> BatchAugment(32)(images).shape
    torch.Size([8, 3, 32, 32])
    """

    size: int
    min_scale: float = 0.2
    color_strength: float = 0.5
    color_probability: float = 0.8
    gray_probability: float = 0.2
    flip_probability: float = 0.5

    draws_per_image = 2 * _CROP_TRIES + 9

    def __post_init__(self) -> None:
        if not 0 < self.min_scale <= 1:
            raise ValueError(f"min_scale must be above 0 and at most 1, got {self.min_scale}")
        if not 0 <= self.color_strength <= 2.5:
            raise ValueError(f"color_strength must be from 0 to 2.5, got {self.color_strength}")

    def __call__(self, images: Tensor, draws: Tensor | None = None) -> Tensor:
        """One view of each image, as floats from 0 to 1.

        Args:
            images: Of shape (N, C, H, W), as uint8 or as floats from 0 to 1.
            draws: The uniform random numbers to use, of shape (N, draws_per_image).
        """
        if images.ndim != 4:
            raise ValueError(f"images must have shape (N, C, H, W), got {tuple(images.shape)}")
        if draws is None:
            draws = torch.rand(len(images), self.draws_per_image, device=images.device)
        with torch.autocast(images.device.type, enabled=False):
            crops = self._crop(images.float(), draws[:, 6:])
            return self._recolor(crops, draws[:, :6], white=1 if images.is_floating_point() else 255)

    def _crop(self, images: Tensor, draws: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        left, top, flip = draws[:, :3].unbind(1)
        area_draws, aspect_draws = draws[:, 3:].chunk(2, dim=1)
        area = (self.min_scale + (1 - self.min_scale) * area_draws) * (height * width)
        aspect = ((2 * aspect_draws - 1) * math.log(4 / 3)).exp()
        widths, heights = (area * aspect).sqrt(), (area / aspect).sqrt()
        # The first try that fits, as in torchvision; failing that, the first cut down to fit.
        chosen = ((widths <= width) & (heights <= height)).byte().argmax(1, keepdim=True)
        crop_width = widths.gather(1, chosen)[:, 0].clamp_max(width)
        crop_height = heights.gather(1, chosen)[:, 0].clamp_max(height)

        mirrored = flip < self.flip_probability
        start = left * (width - crop_width) + mirrored * crop_width
        across = _resampling(start, crop_width.where(~mirrored, -crop_width), width, self.size)
        down = _resampling(top * (height - crop_height), crop_height, height, self.size)
        rows = images.reshape(count, channels * height, width) @ across.mT
        return down[:, None] @ rows.view(count, channels, height, self.size)

    def _recolor(self, images: Tensor, draws: Tensor, white: float) -> Tensor:
        count, channels = images.shape[:2]
        draws = draws[:, :, None, None]
        change = (2 * draws[:, :4] - 1) * (draws[:, 4:5] < self.color_probability) * self.color_strength
        brightness, contrast, saturation = (1 + 0.8 * change[:, :3]).clamp_min(0).unbind(1)
        identity = torch.eye(channels, device=images.device)
        if channels == 3:
            luma = sum(weight * row for weight, row in zip(_LUMA, identity, strict=True)) * torch.ones_like(identity)
            # A hue shift turns colours about the grey axis, and keeps their luma.
            angle = 2 * math.pi * 0.2 * change[:, 3]
            quarter_turn = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)
            turn = angle.cos() * identity + angle.sin() * quarter_turn
            chroma = (identity - luma) @ turn * (saturation * (draws[:, 5] >= self.gray_probability))
            matrix = luma + chroma
        else:
            luma, matrix = torch.full_like(identity, 1 / channels), identity
        pixels = images.flatten(2)
        mean = (luma * pixels.mean(2)[:, None]).sum(2, keepdim=True)
        gain = brightness / white
        recolored = torch.baddbmm(mean * (1 - contrast) * gain, matrix * (contrast * gain), pixels)
        return recolored.clamp_(0, 1).view(count, channels, self.size, self.size)


def _resampling(start: Tensor, extent: Tensor, length: int, size: int) -> Tensor:
    """Weights of shape (N, size, length) that resize each span bilinearly, without aliasing."""
    step = (extent / size)[:, None, None]
    positions = torch.arange(max(size, length), device=start.device) + 0.5
    centres = start[:, None, None] + step * positions[:size, None]
    weights = (centres - positions[:length]).abs_().div_(-step.abs().clamp_min(1)).add_(1).clamp_min_(0)
    return weights.div_(weights.sum(2, keepdim=True))
