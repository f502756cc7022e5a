"""The recipe: what `train` chooses for each setting that the user left open."""

from dataclasses import dataclass
from typing import Any

from mirepr.training.tasks.train.settings import TrainSettings

# The learning rate at a batch of 128, its power of the batch size, and the weight decay.
_OPTIMIZERS = {"adamw": (2e-3, 0, 0.05), "muon": (2e-2, 0, 0.05), "sgd": (0.06, 1, 5e-4)}


@dataclass(frozen=True)
class Facts:
    """What is known before training.

    Attributes:
        images: How many there are to train on.
        image_size: The side that was asked for, or that the starting weights expect, or else the images' own up to 224.
        is_text: Whether the images are known to be digits or text.
        starts_from_weights: Whether the encoder is pretrained, an earlier run's, or the caller's own module.
    """

    images: int
    image_size: int
    channels: int
    is_text: bool
    starts_from_weights: bool
    device: str
    threads: int
    precision: str


def choose_defaults(settings: TrainSettings, facts: Facts) -> dict[str, Any]:
    """A value for each setting. `train` takes those that the user did not give, and merges the dicts."""
    batch_size = min(settings.batch_size or 128, facts.images)
    optimizer = (settings.optimizer or ("adamw" if facts.starts_from_weights else "muon")).lower()
    if optimizer not in _OPTIMIZERS and settings.lr is None:
        raise ValueError(f"the {optimizer} optimizer has no default learning rate here, so it needs lr")
    lr, power, weight_decay = _OPTIMIZERS.get(optimizer, (0.0, 0, 0.0))
    return {
        "encoder": "resnet18" if settings.pretrained or facts.device != "cpu" else "convnet",
        "image_size": facts.image_size,
        "views": 2,
        "view_size": facts.image_size,
        "min_scale": 0.2,
        "color_strength": 0.5,
        "flip": not facts.is_text,
        "temperature": 0.2,
        "projection_dim": 128,
        "batch_size": batch_size,
        "optimizer": optimizer,
        "lr": lr * (batch_size / 128) ** power,
        "weight_decay": weight_decay,
        "warmup": 0.05,
        "epochs": 10,
    }
