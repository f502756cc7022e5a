"""Running an encoder over images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import rgb_to_grayscale

from mirepr.data import ImageData, Split, load_images
from mirepr.data.images.collection import LARGEST_DEFAULT_SIZE
from mirepr.data.images.loading import square_batches
from mirepr.evaluation.probes.knn import knn_probe
from mirepr.evaluation.probes.linear import linear_probe
from mirepr.hardware import PRECISIONS, choose_precision
from mirepr.messages import progress_bar
from mirepr.models.encoder import Encoder, create_encoder
from mirepr.models.modules import evaluating
from mirepr.models.whitening import Whitening

_PIXELS_PER_BATCH = 2**18
_ROWS_AT_ONCE = 8192
# Less work than this takes seconds in float32, which gives the same features on every machine.
_FLOPS_WORTH_HALVING = 2e12


def embed_images(
    encoder: Encoder, images: Split, *, batch_size: int | None = None, workers: int | None = None, precision: str = "32"
) -> np.ndarray:
    """Each image's float32 features before any whitening, computed where the encoder is. It is left as it was."""
    device, size = encoder.mean.device, encoder.image_size
    dtype = PRECISIONS[choose_precision(precision, device)]
    if batch_size is None:
        batch_size = max(16, _PIXELS_PER_BATCH * (1 if device.type == "cpu" else 8) // size**2)
    features, done = torch.empty(len(images), encoder.num_features, dtype=torch.float32, device="cpu"), 0
    with evaluating(encoder), progress_bar(len(images), "embedding", "images") as bar:
        for pixels in square_batches(images.images, size, batch_size, device, workers):
            pixels = pixels.expand(-1, encoder.in_channels, -1, -1) if pixels.shape[1] == 1 else pixels
            pixels = rgb_to_grayscale(pixels) if (pixels.shape[1], encoder.in_channels) == (3, 1) else pixels
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                batch = encoder.from_pixels(pixels)
            features[done : done + len(batch)] = batch
            done += len(batch)
            bar.update(len(batch))
    return features.numpy()


def whitened(features: np.ndarray, whitening: Whitening | None) -> np.ndarray:
    """New features, or the same array if there is no whitening."""
    if whitening is None:
        return features
    result = np.empty(features.shape, dtype=np.float32)
    for start in range(0, len(features), _ROWS_AT_ONCE):
        rows = torch.tensor(features[start : start + _ROWS_AT_ONCE], device=whitening.mean.device)
        result[start : start + _ROWS_AT_ONCE] = whitening(rows).float().cpu().numpy()
    return result


def flops_per_image(encoder: Encoder) -> int:
    blank = encoder.mean.new_zeros(1, encoder.in_channels, encoder.image_size, encoder.image_size)
    with evaluating(encoder), FlopCounterMode(display=False) as counter:
        encoder.features(blank)
    return counter.get_total_flops()


def scoring_precision(encoder: Encoder, flops: float) -> str:
    """bfloat16 for a long job on hardware that has it. Scores move by far less than their intervals."""
    has_bfloat16 = choose_precision("auto", encoder.mean.device) == "bf16"
    return "bf16" if has_bfloat16 and flops > _FLOPS_WORTH_HALVING else "32"


def embed(encoder: nn.Module, images: Any, *, batch_size: int | None = None, workers: int | None = None) -> np.ndarray:
    """The encoder's float32 features of each image, in order, computed where the encoder is."""
    source = ImageData(images, None, [], _own_size(images)) if isinstance(images, Split) else images
    data = load_images(source, image_size=encoder.image_size if isinstance(encoder, Encoder) else None)
    if data.test is not None:
        raise ValueError("this data has two splits: pass load_images(...).train or .test")
    if not isinstance(encoder, Encoder):
        encoder = create_encoder(encoder, image_size=data.image_size, in_channels=data.channels)
    return whitened(embed_images(encoder, data.train, batch_size=batch_size, workers=workers), encoder.whitening)


def _own_size(split: Split) -> int:
    return min(split.images.shape[2:]) if isinstance(split.images, Tensor) else LARGEST_DEFAULT_SIZE


def embed_labelled(encoder: nn.Module, data: ImageData, workers: int | None = None) -> list[np.ndarray]:
    """The four arrays that a probe takes."""
    if data.test is None or not data.can_be_probed:
        raise ValueError("probes need labelled images of two or more classes, such as a folder for each class")
    splits = (data.train.labelled(), data.test.labelled())
    return [array for split in splits for array in (embed(encoder, split, workers=workers), split.labels)]


def run_probes(*arrays: np.ndarray, seed: int = 0, k: int | None = None) -> dict[str, float]:
    """Both probes' accuracies, under the names that metrics.json gives them."""
    knn, linear = knn_probe(*arrays, k=k), linear_probe(*arrays, seed=seed)
    return {"knn_top1": knn.top1, "knn_top5": knn.top5, "linear_top1": linear.top1, "linear_top5": linear.top5}
