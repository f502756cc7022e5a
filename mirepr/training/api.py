"""`train`: from images to a scored encoder."""

import os
import sys
from contextlib import nullcontext
from dataclasses import asdict, fields
from typing import Any

import torch

from mirepr import __version__
from mirepr.data import ImageData, Source, load_images
from mirepr.data.sources import describe_source
from mirepr.evaluation.embedding import embed_labelled, run_probes
from mirepr.evaluation.plots import plot_curves
from mirepr.files import write_json
from mirepr.hardware import choose_precision
from mirepr.models import Encoder, create_encoder
from mirepr.models.backbones import native_image_size
from mirepr.training.contrastive import ContrastiveModule
from mirepr.training.fitting import create_trainer, fit
from mirepr.training.ranks import Ranks, joined_ranks
from mirepr.training.run_folder import Run
from mirepr.training.settings import Runtime, Settings
from mirepr.training.views import ViewBatches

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
    runtime = Runtime(**{f.name: options.pop(f.name) for f in fields(Runtime) if f.name in options})
    settings, run = Settings(**options), Run(out)
    with joined_ranks(runtime.device) as ranks, torch.random.fork_rng([ranks.device] * (ranks.device.type == "cuda")):

        def note(text: str) -> None:
            if runtime.progress and ranks.is_writer:
                print(text, file=sys.stderr)

        # Everything that can reject a setting comes before the folder is touched.
        trainer = create_trainer(run, settings.epochs, runtime, ranks)
        images = _read_images(data, settings)
        encoder = _initial_encoder(images, settings)
        module = ContrastiveModule(encoder, ViewBatches(images, settings, ranks, runtime.workers), settings)
        stored = {**settings.as_json(), "data_fingerprint": images.fingerprint()}
        notes = {"data": describe_source(data), "runtime": asdict(runtime), "mirepr": __version__}

        with run.claimed(stored, notes, overwrite=overwrite) if ranks.is_writer else nullcontext():
            is_finished, resume = ranks.from_writer((run.is_finished, run.checkpoint_file.exists()))
            if is_finished:
                note(f"{run.folder} is already finished")
                return run
            if resume and not run.checkpoint_file.exists():
                raise FileNotFoundError(f"rank {ranks.own} cannot see {run.checkpoint_file}: use a shared folder")
            precision = choose_precision(runtime.precision, ranks.device)
            note(f"{images.describe()}; {settings.encoder} on {ranks.device} at precision {precision}")
            if resume:
                note(f"resuming from {run.checkpoint_file}")
            if runtime.compile:
                module.network.compile()
            fit(trainer, module, run, resume=resume)
            if ranks.is_writer:
                encoder.save(run.encoder_file)
                run.write_log(module.history)
                plot_curves(module.history, _CURVES, f"{settings.encoder}, {settings.loss}", run.curves_file)
                note("scoring the encoder" if images.can_be_probed else "there are no labels to score it by")
                scores = _score(encoder, images, settings, runtime, ranks) if images.can_be_probed else {}
                write_json(run.metrics_file, {**scores, **_summary(module.history, images)})
    return run


def _read_images(data: Source, settings: Settings) -> ImageData:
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


def _summary(history: list[dict[str, float]], images: ImageData) -> dict[str, float]:
    return {
        "loss": history[-1]["loss"],
        "epochs": len(history),
        "train_seconds": sum(row["seconds"] for row in history),
        "train_images": len(images.train),
        "test_images": len(images.test.labelled()) if images.test else 0,
    }
