"""Running an encoder over images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms.functional import rgb_to_grayscale

from mirepr.data import ImageData, Split, load_images
from mirepr.data.images.collection import LARGEST_DEFAULT_SIZE
from mirepr.data.images.loading import square_batches
from mirepr.evaluation.probes.knn import knn_probe
from mirepr.evaluation.probes.linear import linear_probe
from mirepr.models.encoder import Encoder

_PIXELS_PER_BATCH = 2**18


def embed(encoder: nn.Module, images: Any, *, batch_size: int | None = None, workers: int | None = None) -> np.ndarray:
    """The encoder's float32 features of each image, in order, computed where the encoder is.

    `images` is an array, a `Split`, or anything else that `load_images` reads and that has no test split.
    Any module will do; one that is not an `Encoder` is given pixels from 0 to 1. The encoder's state and
    modes are left as they were.
    """
    ours = encoder if isinstance(encoder, Encoder) else None
    source = ImageData(images, None, [], _own_size(images)) if isinstance(images, Split) else images
    data = load_images(source, image_size=ours.image_size if ours else None)
    if data.test is not None:
        raise ValueError("this data has two splits: pass load_images(...).train or .test")
    size = data.image_size
    weight = next(encoder.parameters(), torch.empty(0))
    batch_size = batch_size or max(16, _PIXELS_PER_BATCH * (1 if weight.is_cpu else 8) // size**2)

    features = []
    with _evaluating(encoder), torch.no_grad():
        for pixels in square_batches(data.train.images, size, batch_size, weight.device, workers):
            if ours:
                pixels = pixels.expand(-1, ours.in_channels, -1, -1) if pixels.shape[1] == 1 else pixels
                pixels = rgb_to_grayscale(pixels) if (pixels.shape[1], ours.in_channels) == (3, 1) else pixels
                pixels = pixels if ours.normalize else ours.normalized(pixels)
            features.append(encoder(pixels.to(weight.dtype)).flatten(1).float().cpu())
    return torch.cat(features).numpy()


def _own_size(split: Split) -> int:
    return min(split.images.shape[2:]) if isinstance(split.images, Tensor) else LARGEST_DEFAULT_SIZE


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def embed_labelled(encoder: nn.Module, data: ImageData, workers: int | None = None) -> list[np.ndarray]:
    """The four arrays that a probe takes."""
    if data.test is None or not data.can_be_probed:
        raise ValueError("probes need labelled images of two or more classes, such as a folder for each class")
    splits = (data.train.labelled(), data.test.labelled())
    return [array for split in splits for array in (embed(encoder, split, workers=workers), split.labels)]


def run_probes(*arrays: np.ndarray, seed: int = 0, k: int = 200) -> dict[str, float]:
    """Both probes' accuracies, under the names that metrics.json gives them."""
    knn, linear = knn_probe(*arrays, k=k), linear_probe(*arrays, seed=seed)
    return {"knn_top1": knn.top1, "knn_top5": knn.top5, "linear_top1": linear.top1, "linear_top5": linear.top5}
