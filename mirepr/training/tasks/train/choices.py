"""From what the caller said to everything that a run needs: its data, its transform and every setting."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mirepr.data.images.augment import BatchAugment
from mirepr.data.images.collection import ImageData
from mirepr.data.images.scanning import ranks_share_reading
from mirepr.data.images.sources import load_images
from mirepr.hardware import choose_precision
from mirepr.models.lookup import expected_input, is_saved_encoder
from mirepr.training.loop.processes import Processes
from mirepr.training.loop.resuming import resumed_settings
from mirepr.training.loop.run_folder import Run
from mirepr.training.tasks.train.defaults import Facts, choose_defaults
from mirepr.training.tasks.train.settings import TrainSettings
from mirepr.training.tasks.train.version_1 import as_first_released

_AUGMENTATIONS = ("view_size", "min_scale", "color_strength", "flip", "vertical_flip", "rotation", "blur")
_LENGTHS = ("minutes", "epochs", "steps")


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    images: ImageData
    data_fingerprint: str
    transform: Any


def plan_run(settings: TrainSettings, run: Run, processes: Processes) -> Plan:
    """A resumed run has the values that it stored. A new one has the recipe's, wherever the caller gave none."""
    _refuse_contradictions(settings)
    settings, earlier = resumed_settings(run, "train", _with_absolute_paths(settings))
    if earlier and settings.data is None:
        settings = settings.with_values({"data": run.data_source})
    if callable(settings.encoder) and not isinstance(settings.encoder, nn.Module):
        raise TypeError(f"encoder must be a name, a path or an instance of nn.Module, got {settings.encoder!r}")
    expected = expected_input(settings.encoder or "resnet18", settings.pretrained)
    image_size = settings.image_size or expected.image_size
    if earlier and earlier.format_version == 1:
        return Plan(*as_first_released(settings, image_size))

    with ranks_share_reading():
        reading: dict[str, Any] = {"scale": expected.pixel_scale, "label": settings.label, "workers": settings.workers}
        images = load_images(settings.data, image_size=image_size, **reading)
    images = images.for_scoring(settings.validation)
    if settings.supervised and not images.train.is_labelled:
        raise ValueError("supervised training needs labelled images, such as a folder for each class")
    if earlier is None:
        settings = _with_defaults(settings, images, processes)
        images = load_images(images, image_size=settings.image_size)
    return Plan(settings, images, images.fingerprint(), settings.transform or _augmentation(settings))


def _refuse_contradictions(settings: TrainSettings) -> None:
    if {"minutes", "epochs"} <= settings.given:
        raise ValueError("give a length in minutes or in epochs, not both")
    if settings.transform is not None and (both := sorted(settings.given.intersection(_AUGMENTATIONS))):
        raise ValueError(f"transform makes the views, so it cannot be combined with {both[0]}")


def _with_absolute_paths(settings: TrainSettings) -> TrainSettings:
    """So that the run names the same starting weights from any working folder."""
    paths: dict[str, Any] = {} if isinstance(settings.pretrained, bool) else {"pretrained": settings.pretrained}
    if isinstance(settings.encoder, str | os.PathLike) and is_saved_encoder(settings.encoder):
        paths["encoder"] = settings.encoder
    return settings.with_values({name: str(Path(path).expanduser().resolve()) for name, path in paths.items()})


def _with_defaults(settings: TrainSettings, images: ImageData, processes: Processes) -> TrainSettings:
    encoder = settings.encoder
    facts = Facts(
        images=len(images.train),
        image_size=images.image_size,
        channels=images.channels,
        is_text=images.is_text,
        starts_from_weights=bool(settings.pretrained or callable(encoder) or (encoder and is_saved_encoder(encoder))),
        device=processes.device.type,
        threads=torch.get_num_threads(),
        precision=choose_precision(settings.precision, processes.device),
    )
    unwanted = set(settings.given)
    if settings.given.intersection(_LENGTHS):
        unwanted.update(_LENGTHS)
    if settings.transform is not None:
        unwanted.update(_AUGMENTATIONS)
    if callable(settings.loss) or "critic" in settings.loss_options:
        unwanted.add("temperature")
    chosen = {}
    for name, value in processes.from_writer(choose_defaults(settings, facts)).items():
        if isinstance(value, dict):
            chosen[name] = value | getattr(settings, name)
        elif name not in unwanted:
            chosen[name] = value
    return settings.with_values(chosen)


def _augmentation(settings: Any) -> BatchAugment:
    return BatchAugment(
        settings.view_size,
        min_scale=settings.min_scale,
        color_strength=settings.color_strength,
        flip_probability=0.5 * settings.flip,
        vertical_flip_probability=0.5 * settings.vertical_flip,
        rotation=settings.rotation,
        blur_probability=settings.blur,
    )
