"""SimCLR's augmentations on a whole batch at once, with each image's own random parameters."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_LUMA = (0.299, 0.587, 0.114)
_CROP_TRIES = 6
# The columns of an image's random numbers. The last ones are drawn only if they are used.
_COLOR, _PLACE, _FLIP = slice(0, 6), slice(6, 8), 8
_AREAS, _ASPECTS = slice(9, 9 + _CROP_TRIES), slice(9 + _CROP_TRIES, 9 + 2 * _CROP_TRIES)
_VERTICAL_FLIP, _ANGLE, _BLUR, _SIGMA = range(_ASPECTS.stop, _ASPECTS.stop + 4)
_SIGMAS = (0.1, 2.0)
_BLUR_REACH = 3  # deviations
# From this side on, a CPU blurs one image at a time, which then stays in its cache.
_BLURRED_ALONE = 64


@dataclass(frozen=True)
class BatchAugment:
    """SimCLR's random crop, flips, rotation, colour jitter, greyscale and blur (Chen et al. 2020), for whole batches.

    The crop is two small matrix products per image, and all the colour changes are one matrix. Images may have any
    number of bands. Those that do not have three get the changes of brightness and contrast alone.

    Args:
        size: The side of the output.
        min_scale: The smallest crop, as a share of the image's area.
        color_strength: Brightness, contrast and saturation vary by ±0.8 times this, and hue by ±0.2 times.
        color_probability: The share of views whose colours are changed.
        gray_probability: The share of views that become grey.
        flip_probability: The share of views that are mirrored left and right.
        vertical_flip_probability: The share of views that are mirrored top and bottom.
        rotation: Each view is turned by up to this many degrees either way. Its corners are filled by reflection.
        blur_probability: The share of views that get a Gaussian blur, with a deviation of 0.1 to 2 pixels.

    >>> images = torch.randint(0, 256, (8, 3, 40, 40), dtype=torch.uint8)
    >>> BatchAugment(32, rotation=15)(images).shape
    torch.Size([8, 3, 32, 32])
    """

    size: int
    min_scale: float = 0.2
    color_strength: float = 0.5
    color_probability: float = 0.8
    gray_probability: float = 0.2
    flip_probability: float = 0.5
    vertical_flip_probability: float = 0.0
    rotation: float = 0.0
    blur_probability: float = 0.0

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"size must be at least 1, got {self.size}")
        if not 0 < self.min_scale <= 1:
            raise ValueError(f"min_scale must be above 0 and at most 1, got {self.min_scale}")
        largest = {name: 1.0 for name in vars(self) if name.endswith("probability")}
        for name, bound in (largest | {"color_strength": 2.5, "rotation": 180}).items():
            if not 0 <= getattr(self, name) <= bound:
                raise ValueError(f"{name} must be from 0 to {bound:g}, got {getattr(self, name)}")

    @property
    def draws_per_image(self) -> int:
        return _SIGMA + 1 if self.vertical_flip_probability or self.rotation or self.blur_probability else _ASPECTS.stop

    def __call__(self, images: Tensor, draws: Tensor | None = None) -> Tensor:
        """One view of each image, as floats from 0 to 1.

        Args:
            images: Of shape (N, C, H, W), as uint8 or as floats from 0 to 1.
            draws: The uniform random numbers to use, of shape (N, draws_per_image).
        """
        if images.ndim != 4:
            raise ValueError(f"images must have shape (N, C, H, W), got {tuple(images.shape)}")
        if images.dtype != torch.uint8 and not images.is_floating_point():
            raise ValueError(f"images must be uint8, or floats from 0 to 1, got {images.dtype}")
        if draws is None:
            draws = torch.rand(len(images), self.draws_per_image, device=images.device)
        with torch.autocast(images.device.type, enabled=False):
            crops = self._crop(images.float(), draws)
        return self.finish(crops, draws, white=1 if images.is_floating_point() else 255)

    def boxes(self, draws: Tensor, height: int | Tensor, width: int | Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Where each crop starts and how far it runs, down and then across. A flipped one runs backwards.

        `height` and `width` are those of all the images, or columns with those of each.
        """
        area = (self.min_scale + (1 - self.min_scale) * draws[:, _AREAS]) * (height * width)
        aspect = ((2 * draws[:, _ASPECTS] - 1) * math.log(4 / 3)).exp()
        widths, heights = (area * aspect).sqrt(), (area / aspect).sqrt()
        # The first try that fits, as in torchvision; failing that, the first cut down to fit.
        chosen = ((widths <= width) & (heights <= height)).byte().argmax(1, keepdim=True)
        left, top = draws[:, _PLACE].split(1, dim=1)

        def span(place: Tensor, extents: Tensor, length: int | Tensor, is_flipped: Tensor) -> tuple[Tensor, Tensor]:
            extent = extents.gather(1, chosen).clamp_max(length)
            start = place * (length - extent) + is_flipped * extent
            return start[:, 0], extent.where(~is_flipped, -extent)[:, 0]

        is_mirrored = draws[:, _FLIP, None] < self.flip_probability
        is_upturned = torch.zeros_like(is_mirrored)
        if self.vertical_flip_probability:
            is_upturned = draws[:, _VERTICAL_FLIP, None] < self.vertical_flip_probability
        return (*span(top, heights, height, is_upturned), *span(left, widths, width, is_mirrored))

    def finish(self, crops: Tensor, draws: Tensor, white: float, out: Tensor | None = None) -> Tensor:
        """The steps that follow the crop and the flips, on values from 0 to `white`. The result may go in `out`."""
        with torch.autocast(crops.device.type, enabled=False):
            views = self._rotate(crops.float(), draws) if self.rotation else crops.float()
            views = self._recolor(views, draws[:, _COLOR], white, out)
            return self._blur(views, draws) if self.blur_probability else views

    def _crop(self, images: Tensor, draws: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        top, crop_height, left, crop_width = self.boxes(draws, height, width)
        across = _resampling(left, crop_width, width, self.size)
        down = _resampling(top, crop_height, height, self.size)
        rows = images.reshape(count, channels * height, width) @ across.mT
        return down[:, None] @ rows.view(count, channels, height, self.size)

    def _rotate(self, images: Tensor, draws: Tensor) -> Tensor:
        angle = (2 * draws[:, _ANGLE] - 1) * math.radians(self.rotation)
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        turns = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(turns, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    def _blur(self, images: Tensor, draws: Tensor) -> Tensor:
        sigmas = _SIGMAS[0] + (_SIGMAS[1] - _SIGMAS[0]) * draws[:, _SIGMA, None]
        largest = min(math.ceil(_BLUR_REACH * _SIGMAS[1]), self.size - 1)
        radii = (_BLUR_REACH * sigmas).round().clamp_max(largest) * (draws[:, _BLUR, None] < self.blur_probability)
        offsets = torch.arange(-largest, largest + 1, device=images.device)
        kernels = (-0.5 * (offsets / sigmas) ** 2).masked_fill(offsets.abs() > radii, -math.inf).softmax(1)
        if images.is_cpu and self.size >= _BLURRED_ALONE:
            for row, radius in enumerate(radii[:, 0].int().tolist()):
                if radius:
                    _convolve_in_place(images[row, None], kernels[row, None, largest - radius : largest + radius + 1])
        else:
            _convolve_in_place(images, kernels)
        return images.clamp_(0, 1)

    def _recolor(self, images: Tensor, draws: Tensor, white: float, out: Tensor | None) -> Tensor:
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
        offset, flat_out = mean * (1 - contrast) * gain, None if out is None else out.flatten(2)
        recolored = torch.baddbmm(offset, matrix * (contrast * gain), pixels, out=flat_out)
        return recolored.clamp_(0, 1).view(count, channels, self.size, self.size)


def _resampling(start: Tensor, extent: Tensor, length: int, size: int) -> Tensor:
    """Weights of shape (N, size, length) that resize each span bilinearly, without aliasing."""
    step = (extent / size)[:, None, None]
    positions = torch.arange(max(size, length), device=start.device) + 0.5
    centres = start[:, None, None] + step * positions[:size, None]
    weights = (centres - positions[:length]).abs_().div_(-step.abs().clamp_min(1)).add_(1).clamp_min_(0)
    return weights.div_(weights.sum(2, keepdim=True))


def _convolve_in_place(images: Tensor, kernels: Tensor) -> None:
    """Across and then down, with a kernel for each image. On a CPU, sums of shifts beat a grouped convolution."""
    size, radius = images.shape[-1], kernels.shape[1] // 2
    first, *others = kernels.T[:, :, None, None, None]
    padded = F.pad(images, [radius] * 4, mode="reflect")
    across = padded.new_empty(*padded.shape[:3], size)
    sideways, downwards = padded.unfold(3, size, 1).unbind(3), across.unfold(2, size, 1).mT.unbind(2)
    for shifts, out in ((sideways, across), (downwards, images)):
        torch.mul(shifts[0], first, out=out)
        for shifted, weight in zip(shifts[1:], others, strict=True):
            out.addcmul_(shifted, weight)
