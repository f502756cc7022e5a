"""A run of `align` as a model: its two encoders, each followed by its tower."""

from pathlib import Path

import torch

from mirepr.models.pretrained.model import Model


def load_aligned(path: Path, device: torch.device) -> Model:
    raise ValueError(f"{path} aligns features, and cannot read images or text: use `mirepr retrieve --model`")
