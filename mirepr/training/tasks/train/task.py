"""`train`: from images to a scored encoder."""

import os
from typing import Any

import torch

from mirepr.data import ImageData, Source, load_images
from mirepr.data.images.sources import describe_source
from mirepr.evaluation.embedding import embed_labelled, run_probes
from mirepr.models.backbones import native_image_size
from mirepr.models.encoder import Encoder, create_encoder
from mirepr.training.loop.fitting import carry_out, note
from mirepr.training.loop.processes import Ranks, joined_ranks
from mirepr.training.loop.run_folder import Run
from mirepr.training.settings import Runtime, Settings, split_options
from mirepr.training.tasks.train.module import ContrastiveModule
from mirepr.training.tasks.train.views import ViewBatches

_CURVES = {"loss": "loss", "mi": "MI on a training batch (nats)", "lr": "learning rate"}


def train(data: Source = None, *, out: str | os.PathLike[str], overwrite: bool = False, **options: Any) -> Run:
    """Train an encoder without labels, and score it if there are labels.

    Called again with the same data and settings, it resumes the run, or returns it if it is finished.
    Under torchrun, only rank 0 writes and scores, and the others return when training ends.

    Args:
        data: Anything that `mirepr.data.load_images` reads. The default is the built-in shapes.
        out: The run's folder.
        overwrite: Whether to replace a run that is already there.
        options: The fields of `Settings` and `Runtime`.
    """
    (settings, runtime), run = split_options(Settings, options), Run(out)
    with joined_ranks(runtime.device) as ranks:
        images = read_images(data, settings)
        train_on(images, describe_source(data), run, settings, runtime, ranks, overwrite=overwrite)
    return run


def train_on(
    images: ImageData,
    source: str | None,
    run: Run,
    settings: Settings,
    runtime: Runtime,
    ranks: Ranks,
    *,
    overwrite: bool,
) -> None:
    # Everything that can reject a setting comes before the folder is touched.
    encoder = _initial_encoder(images, settings)
    module = ContrastiveModule(encoder, ViewBatches(images, settings, ranks, runtime.workers), settings)
    if settings.view_size and encoder.backbone.pretrained_cfg.get("fixed_input_size"):
        raise ValueError(f"{settings.encoder} takes images of one size only, so it cannot have a view_size")
    if runtime.compile:
        module.network.compile()

    def finish() -> dict[str, Any]:
        encoder.save(run.encoder_file)
        note("scoring the encoder" if images.can_be_probed else "there are no labels to score it by", runtime, ranks)
        scores = _score(encoder, images, settings, runtime, ranks) if images.can_be_probed else {}
        test_images = len(images.test.labelled()) if images.test else 0
        return {**scores, "train_images": len(images.train), "test_images": test_images}

    stored = {**settings.as_json(), "data_fingerprint": images.fingerprint()}
    summary = images.describe()
    carry_out(
        run, module, runtime, ranks, stored, finish, summary=summary, curves=_CURVES, overwrite=overwrite, data=source
    )


def read_images(data: Source, settings: Settings) -> ImageData:
    size = settings.image_size
    if size is None and settings.pretrained:
        size = native_image_size(settings.encoder)
    images = load_images(data, image_size=size)
    if settings.validation is None:
        return images.with_test_split()
    images = images.with_validation_split(settings.validation)
    if not images.can_be_probed:
        raise ValueError("a validation split needs labelled images of two or more classes")
    return images


def _initial_encoder(images: ImageData, settings: Settings) -> Encoder:
    torch.manual_seed(settings.seed)
    return create_encoder(
        settings.encoder,
        image_size=images.image_size,
        in_channels=images.channels,
        pretrained=settings.pretrained,
        normalize=True,
        projection_dim=settings.projection_dim if settings.keep_head else None,
        **settings.encoder_options,
    )


def _score(encoder: Encoder, images: ImageData, settings: Settings, runtime: Runtime, ranks: Ranks) -> dict[str, float]:
    def probed(model: Encoder) -> dict[str, float]:
        model.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return run_probes(*embed_labelled(model, images, runtime.workers), seed=settings.seed)

    scores = probed(encoder)
    if settings.baseline:
        scores |= {f"untrained_{name}": value for name, value in probed(_initial_encoder(images, settings)).items()}
    return scores
