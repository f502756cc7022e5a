"""Whether an exported model is still the encoder."""

from collections.abc import Callable

import torch
from torch import Tensor

from mirepr.models.encoder import Encoder

_TOLERANCE = 1e-3


def example_pixels(encoder: Encoder, count: int) -> Tensor:
    """Seeded images that differ in colour and contrast, so that their features differ too."""
    generator = torch.Generator().manual_seed(count)
    noise = torch.rand(count, encoder.in_channels, encoder.image_size, encoder.image_size, generator=generator)
    colours, contrasts = torch.rand(2, count, encoder.in_channels, 1, 1, generator=generator)
    return colours.lerp(noise, contrasts)


@torch.no_grad()
def gives_same_features(encoder: Encoder, exported: Callable[[Tensor], Tensor]) -> bool:
    """`exported` takes pixels from 0 to 1."""
    pixels = example_pixels(encoder, 3)
    expected, found = encoder.embed_pixels(pixels), exported(pixels)
    return found.shape == expected.shape and bool((found - expected).norm() <= _TOLERANCE * expected.norm())
