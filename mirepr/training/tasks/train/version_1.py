"""What the null settings of a run in format version 1 stood for."""

from typing import Any

from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.collection import ImageData
from mirepr.data.images.released import released_augment, released_data
from mirepr.training.tasks.train.settings import TrainSettings

# The learning rate at a batch of 128, its power of the batch size, and the weight decay.
_OPTIMIZERS = {"adamw": (2e-3, 0, 0.05), "muon": (2e-2, 0, 0.05), "sgd": (0.06, 1, 5e-4)}


def as_first_released(settings: TrainSettings, image_size: int | None) -> tuple[TrainSettings, ImageData, str, Any]:
    """The settings with their nulls filled in, and the data, its fingerprint and the transform that the run had."""
    images, fingerprint = released_data(settings.data, image_size, settings.validation)
    transform = released_augment(
        images, settings.view_size, settings.min_scale, settings.color_strength, bool(settings.flip)
    )
    is_in_memory = isinstance(transform, BatchAugment)
    lr, power, weight_decay = _OPTIMIZERS.get(str(settings.optimizer).lower(), (0.0, 0, 0.0))
    then = {
        "temperature": 0.5 if str(settings.loss).lower() in ("infonce", "cpc", "ntxent") else 0.2,
        "lr": lr * (min(settings.batch_size or 0, len(images.train)) / 128) ** power,
        "weight_decay": weight_decay,
        "image_size": images.image_size,
        "view_size": images.image_size,
        "min_scale": 0.2 if is_in_memory else 0.08,
        "color_strength": 0.5 if is_in_memory else 1.0,
    }
    nulls = {name: value for name, value in then.items() if getattr(settings, name) is None}
    return settings.with_values(nulls), images, fingerprint, transform
