"""Running an encoder over images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from mirepr.data import Split
from mirepr.hardware import PRECISIONS, choose_precision
from mirepr.messages import progress_bar
from mirepr.models.encoder import Encoder
from mirepr.models.modules import evaluating
from mirepr.models.whitening import Whitening

_PIXELS_PER_BATCH = 2**17
_VALUES_PER_TURN = 2**25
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
        batch_size = max(8, _PIXELS_PER_BATCH * (1 if device.type == "cpu" else 16) // size**2)
    features, done = torch.empty(len(images), encoder.num_features, dtype=torch.float32, device="cpu"), 0
    with evaluating(encoder), progress_bar(len(images), "embedding", "images") as bar:
        for pixels in _batches(encoder, images, batch_size, workers):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                batch = encoder.from_pixels(pixels)
            features[done : done + len(batch)] = batch
            done += len(batch)
            bar.update(len(batch))
    if not (is_finite := features.sum(1).isfinite()).all():
        name = images.names[int(is_finite.byte().argmin())]
        raise ValueError(f"{encoder.name} gives NaN or infinity for the image {name}, so its weights may be broken")
    return features.numpy()


def _batches(encoder: Encoder, images: Split, batch_size: int, workers: int | None) -> Iterator[Tensor]:
    device, size = encoder.mean.device, encoder.image_size
    options: dict[str, Any] = {"channels": encoder.in_channels, "preprocessing": encoder.preprocessing}
    if device.type != "cpu":
        yield from images.batches(size, batch_size, device, **options, workers=workers)
        return
    # A thread that reads ahead would stall every one of the model's, so the two take turns at all the cores.
    step = batch_size * max(1, _VALUES_PER_TURN // (batch_size * encoder.in_channels * size**2))
    for start in range(0, len(images), step):
        yield from list(images.select(slice(start, start + step)).batches(size, batch_size, **options, workers=workers))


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
