"""Telling a saved encoder from a timm model's name."""

from pathlib import Path

import torch

from mirepr.hardware import choose_device
from mirepr.models.encoder import Encoder, create_encoder, load_encoder


def find_encoder(model: str, *, pretrained: bool, image_size: int | None, seed: int, device: str) -> Encoder:
    """The encoder at a path or, if there is nothing there, the timm model of that name."""
    target, path = choose_device(device), Path(model)
    looks_like_path = len(path.parts) > 1 or path.suffix == ".safetensors"
    if path.exists() or (looks_like_path and ":" not in model):
        encoder = load_encoder(path)
        if image_size not in (None, encoder.image_size):
            raise ValueError(f"{model} takes images of {encoder.image_size} px, so image_size cannot be {image_size}")
    else:
        torch.manual_seed(seed)
        encoder = create_encoder(model, image_size=image_size, pretrained=pretrained)
    return encoder.to(target, memory_format=torch.channels_last)  # type: ignore[call-overload]
