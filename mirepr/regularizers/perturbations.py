"""Small changes to an input that a representation should follow smoothly."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class PixelNoise:
    """Adds Gaussian noise whose standard deviation is `std`, as Poole et al. (2019) do. It takes data of any shape.

    >>> PixelNoise(0.2)(torch.zeros(8, 5)).shape
    torch.Size([8, 5])
    """

    std: float = 0.1

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.std * torch.randn_like(x)


@dataclass(frozen=True)
class AffineWarp:
    """A random affine map of each image about its subject, then pixel noise. Each setting is an SD.

    The subject is the centroid of whatever differs from the image's median. A warp is a prior: what it
    changes much is costly to represent, so the default favours position and size over orientation.

    Args:
        shift: As a share of half the image's side.
        rotation: In radians.
        stretch: Of each entry of the linear map.
        noise: On pixels from 0 to 1.

    >>> AffineWarp(rotation=0.1)(torch.rand(8, 1, 16, 16)).shape
    torch.Size([8, 1, 16, 16])
    """

    shift: float = 0.06
    rotation: float = 0.5
    stretch: float = 0.01
    noise: float = 0.1

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or not images.is_floating_point():
            raise ValueError(
                f"a warp takes floats of shape (N, C, H, W), got {images.dtype} of shape {tuple(images.shape)}; "
                "PixelNoise takes any shape"
            )
        if self.shift or self.rotation or self.stretch:
            with torch.autocast(images.device.type, enabled=False):
                images = self._warped(images.to(torch.promote_types(images.dtype, torch.float32))).to(images.dtype)
        return PixelNoise(self.noise)(images)

    def _warped(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        draws = torch.randn(count, 7, dtype=images.dtype, device=images.device)
        cos, sin = (self.rotation * draws[:, 0]).cos(), (self.rotation * draws[:, 0]).sin()
        turn = torch.stack([cos, -sin * height / width, sin * width / height, cos], dim=1).view(count, 2, 2)
        linear = turn + self.stretch * draws[:, 1:5].view(count, 2, 2) @ turn
        return warp_about_subject(images, linear, self.shift * draws[:, 5:])


def warp_about_subject(images: Tensor, linear: Tensor, shift: Tensor) -> Tensor:
    """Each image under a 2 × 2 map about its subject's centroid, then a shift. Its median fills the gaps."""
    background = images.flatten(2).median(2).values[:, :, None, None]
    subject = images - background
    mass = subject.detach().abs().sum(1) + 1e-12
    profiles = mass.sum(1), mass.sum(2)
    centre = torch.stack([p @ _pixel_centres(p) / p.sum(1) for p in profiles], dim=1)[:, :, None]
    offset = centre - linear @ centre + shift[:, :, None]
    grid = F.affine_grid(torch.cat([linear, offset], dim=2), list(images.shape), align_corners=False)
    return F.grid_sample(subject, grid, align_corners=False) + background


def _pixel_centres(profile: Tensor) -> Tensor:
    size = profile.shape[1]
    return (2 * torch.arange(size, dtype=profile.dtype, device=profile.device) + 1) / size - 1
