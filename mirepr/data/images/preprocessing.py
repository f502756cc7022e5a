"""Bringing images to one size and number of bands, for evaluation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

_LUMA = (0.2989, 0.587, 0.114)


class Preprocessing(NamedTuple):
    """How a timm model's images are resized and cropped, under the names of its `pretrained_cfg`.

    `mean` is the colour of the border that the crop mode "border" adds.
    """

    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)

    def resizer(self, size: int | tuple[int, int]) -> Callable[[np.ndarray], np.ndarray]:
        """timm's own steps, as a function of one image's pixels."""
        from timm.data.transforms_factory import transforms_imagenet_eval

        def steps(mean: Any) -> Callable[[Image.Image], Image.Image]:
            transform = transforms_imagenet_eval(size, **(self._asdict() | {"mean": mean}), normalize=False)
            transform.transforms.pop()  # which makes a tensor
            return transform

        grey = [float(np.mean(self.mean))]
        of_colour, of_band = steps(self.mean if len(self.mean) == 3 else grey * 3), steps(grey)
        return lambda pixels: _through_pillow(pixels, of_colour, of_band)


def fit_square(pixels: np.ndarray, side: int) -> np.ndarray:
    """A picture's central square."""

    def fit(image: Image.Image) -> Image.Image:
        return ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)

    return pixels if pixels.shape[1:] == (side, side) else _through_pillow(pixels, fit, fit)


def _through_pillow(pixels: np.ndarray, of_colour: Callable[..., Any], of_band: Callable[..., Any]) -> np.ndarray:
    if pixels.dtype != np.uint8:
        return np.stack([of_band(Image.fromarray(band * 255)) for band in pixels]).clip(0, 255) / np.float32(255)
    if len(pixels) == 3:
        return np.asarray(of_colour(as_picture(pixels))).transpose(2, 0, 1)
    return np.stack([of_band(Image.fromarray(band)) for band in pixels])


def as_picture(pixels: np.ndarray) -> Image.Image:
    """Grey or RGB. Of over three bands it shows the first three, and of two the first."""
    if pixels.dtype != np.uint8:
        pixels = (pixels[:3] * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[:3].transpose(1, 2, 0) if len(pixels) >= 3 else pixels[0])


def as_tensor(pixels: np.ndarray) -> Tensor:
    """Shares memory even with a read-only array, of which `torch.from_numpy` would warn. It must not be written to."""
    if min(pixels.strides) <= 0:
        pixels = pixels.copy()
    if not pixels.flags.writeable:
        address, _ = pixels.__array_interface__["data"]
        pixels = np.asarray(_Writable(pixels, pixels.__array_interface__ | {"data": (address, False)}))
    return torch.from_numpy(pixels)


class _Writable:
    def __init__(self, owner: np.ndarray, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def as_floats(pixels: Tensor) -> Tensor:
    return pixels if pixels.is_floating_point() else pixels / 255


def central_squares(images: Tensor, size: int) -> Tensor:
    """Of floats of shape (N, C, H, W)."""
    height, width = images.shape[2:]
    side = min(height, width)
    squares = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    return squares if side == size else F.interpolate(squares, size, mode="bilinear", antialias=True)


def check_channels(found: int, wanted: int) -> None:
    if found not in (1, wanted) and (found, wanted) != (3, 1):
        raise ValueError(f"the encoder takes images of {wanted} bands, and these have {found}")


def with_channels(images: Tensor, channels: int) -> Tensor:
    """Grey is repeated for each band, and colour becomes grey by its luma."""
    if (images.shape[1], channels) == (3, 1):
        red, green, blue = images.split(1, dim=1)
        return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue
    return images.expand(-1, channels, -1, -1)
