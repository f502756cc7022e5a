"""What an encoder's features of one view of an image tell about another view. It needs no labels."""

import numpy as np
import torch
from torch import Tensor

from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.split import Split
from mirepr.losses import InfoNCELoss
from mirepr.models.encoder import Encoder
from mirepr.models.modules import evaluating

_MOST_IMAGES = 500
_PIXELS_PER_BATCH = 2**17
_TEMPERATURES = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def features_of_views(encoder: Encoder, images: Split, views: int = 2) -> Tensor:
    """Of shape (views, images, features), before any whitening. Every run gets the same kind, so scores compare."""
    sample = images.select(np.sort(np.random.default_rng(0).permutation(len(images))[:_MOST_IMAGES]))
    size, generator = encoder.image_size, torch.Generator().manual_seed(0)
    augment, parts = BatchAugment(size), []
    with evaluating(encoder):
        for pixels in sample.batches(size, max(8, _PIXELS_PER_BATCH // size**2), channels=encoder.in_channels):
            draws = torch.rand(views, len(pixels), augment.draws_per_image, generator=generator)
            parts.append(torch.stack([encoder.from_pixels(augment(pixels, x).to(encoder.mean.device)) for x in draws]))
    return torch.cat(parts, dim=1).float().cpu()


def mi_of_views(features: Tensor) -> float:
    """InfoNCE's bound between the first two views, in nats, at its best temperature."""
    if features.shape[1] < 2:
        return 0.0
    x, y = features[:2] - features.mean((0, 1))
    return max(0.0, *(InfoNCELoss(temperature).estimate(x, y).mi for temperature in _TEMPERATURES))
