"""`train`: from images to a scored encoder."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import nn

from mirepr.data.images.collection import ImageData
from mirepr.data.images.preprocessing import check_channels
from mirepr.data.images.sources import describe_source
from mirepr.data.images.views import ViewBatches
from mirepr.evaluation.probes.views import features_of_views, mi_of_views
from mirepr.evaluation.scoring import embed_sample, score_sample
from mirepr.messages import tell
from mirepr.models.encoder import Encoder, load_encoder
from mirepr.models.lookup import expected_input, trainable_encoder
from mirepr.training.loop.fitting import run_task, steps_within
from mirepr.training.loop.processes import Processes, joined_processes
from mirepr.training.loop.resuming import Claim
from mirepr.training.loop.run_folder import LOOP_FILES, Run
from mirepr.training.schema import takes
from mirepr.training.tasks.train.adapting import blend_with_start, copy_weights
from mirepr.training.tasks.train.choices import Plan, plan_run
from mirepr.training.tasks.train.module import ContrastiveModule
from mirepr.training.tasks.train.pictures import PICTURE_FILES, draw_map, draw_neighbours, draw_views
from mirepr.training.tasks.train.settings import TrainSettings

_CURVES = {
    "loss": "loss",
    "mi": "MI on a training batch (nats)",
    "effective_rank": "effective rank of the features",
    "view_knn": "kNN accuracy among training views",
    "lr": "learning rate",
}


@takes(TrainSettings)
def train(settings: TrainSettings) -> Run:
    """Train an image encoder by contrasting random views of each image, and score it if there are labels.

    Whatever is not given is chosen from the data and the hardware, printed, and stored in the run's folder.
    The same call resumes a run that was stopped, and returns one that is finished. Under torchrun, only the
    first process writes and scores. The method follows SimCLR (Chen et al., 2020).

    It returns the run, whose `metrics` are its scores. `load_encoder(run.folder)` gives its encoder.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     images = torch.rand(32, 3, 16, 16)
    ...     train(images, out=folder, steps=2, progress=False).settings["loss"]
    'infonce'
    """
    run = Run(settings.out)
    with joined_processes(settings.device) as processes:
        train_as_planned(plan_run(settings, run, processes), run, processes)
    return run


def train_as_planned(
    plan: Plan, run: Run, processes: Processes, on_take_over: Callable[[], None] = lambda: None
) -> TrainSettings:
    """Returns the settings that the run has. Everything that can refuse one comes before the folder is touched."""
    images, encoder = plan.images, _starting_encoder(plan.settings, plan.images)
    starting_weights = None if plan.settings.trained_share == 1 else copy_weights(encoder)
    with closing(_view_batches(plan, encoder, processes)) as batches:
        settings = plan.settings.with_values({"views": batches.views})
        module = ContrastiveModule(encoder, images.train, batches, settings)
        module.total_steps = _total_steps(settings, module, processes)
        settings = settings.with_values({"steps": module.total_steps})
        if settings.compile:
            module.network.compile()

        def start() -> None:
            tell(_describe(settings, encoder, batches))
            if settings.probes and (settings.baseline or encoder.is_pretrained) and processes.is_writer:
                module.notes["starting_scores"] = _starting_scores(encoder.to(processes.device), images, settings)

        def finish() -> dict[str, Any]:
            batches.close()  # so that its workers leave the cores and the memory to the probes
            encoder.to(processes.device)
            blend = starting_weights and blend_with_start(encoder, starting_weights, images.train, settings)
            scores = _save_and_score(encoder, images, settings, run) | (blend or {})
            draw_views(images.train, batches, run.folder / "views.png")
            return {**scores, **module.notes.get("starting_scores", {}), "steps": module.total_steps}

        claim = Claim(
            run,
            "train",
            settings,
            data_fingerprint=plan.data_fingerprint,
            files=[*LOOP_FILES, run.encoder_file.name, *PICTURE_FILES],
            data=describe_source(settings.data),
            inputs=[*images.paths, settings.encoder, settings.pretrained],
            on_take_over=on_take_over,
        )
        callbacks = settings.callbacks if isinstance(settings.callbacks, list | tuple) else [settings.callbacks]
        has_trained = run_task(
            claim,
            module,
            processes,
            start=start,
            finish=finish,
            curves=_CURVES,
            callbacks=list(filter(None, callbacks)),
            logger=settings.logger,
        )
    if isinstance(settings.encoder, nn.Module) and not has_trained:
        load_encoder(run.folder, module=settings.encoder)  # the caller's module ends as training would have left it
    return settings


def _starting_encoder(settings: Any, images: ImageData) -> Encoder:
    channels = expected_input(settings.encoder, settings.pretrained).in_channels or images.channels
    check_channels(images.channels, channels)
    torch.manual_seed(settings.seed)
    return trainable_encoder(
        settings.encoder,
        image_size=images.image_size,
        in_channels=channels,
        pixel_scale=images.scale,
        pretrained=settings.pretrained,
        projection_dim=settings.projection_dim if settings.keep_head else None,
        options=settings.encoder_options,
    )


def _view_batches(plan: Plan, encoder: Encoder, processes: Processes) -> ViewBatches:
    settings: Any = plan.settings
    batches = ViewBatches(
        plan.images.train,
        plan.transform,
        views=settings.views,
        batch_size=settings.batch_size,
        seed=settings.seed,
        rank=processes.rank,
        rank_count=processes.count,
        device=processes.device,
        workers=settings.workers,
    )
    if "views" in settings.given and batches.views != settings.views:
        raise ValueError(
            f"the transform makes {batches.views} views of each image, so views cannot be {settings.views}"
        )
    if not encoder.takes_any_size and batches.size != encoder.image_size:
        raise ValueError(
            f"{encoder.name} takes images of {encoder.image_size} px only, so views cannot have {batches.size}"
        )
    return batches


def _total_steps(settings: Any, module: ContrastiveModule, processes: Processes) -> int:
    if settings.epochs is None:
        return settings.steps or steps_within(settings.minutes, module, settings, processes)
    steps = settings.epochs * len(module.batches)
    if "steps" in settings.given and settings.steps != steps:
        raise ValueError(f"{settings.epochs} epochs are {steps:,} steps, not {settings.steps:,}: give one or the other")
    return steps


def _describe(settings: Any, encoder: Encoder, batches: ViewBatches) -> str:
    loss = settings.loss if isinstance(settings.loss, str) else type(settings.loss).__name__
    temperature = "" if settings.temperature is None else f" at temperature {settings.temperature:g}"
    options = "".join(f", {name}={value}" for name, value in settings.encoder_options.items())
    mirrored = "" if settings.flip in (None, True) else ", never mirrored"
    return (
        f"encoder {encoder.name} at {encoder.image_size} px{options}; "
        f"{batches.views} views of {batches.size} px{mirrored}; "
        f"{loss}{temperature}; {settings.optimizer} at lr {settings.lr:.3g}; "
        f"{settings.steps:,} steps of {batches.batch_size:,} images, or {settings.steps / len(batches):.3g} epochs"
    )


def _starting_scores(encoder: Encoder, images: ImageData, settings: TrainSettings) -> dict[str, Any]:
    tell("scoring the encoder before training")
    sample = embed_sample(encoder, images, whiten=settings.whiten, workers=settings.workers)
    scores = score_sample(sample, seed=settings.seed)
    scores["views_mi"] = mi_of_views(features_of_views(encoder, sample.test or sample.train))
    encoder.set_whitening(None)
    return {f"untrained_{name}": value for name, value in scores.items() if not name.startswith("probe_")}


def _save_and_score(encoder: Encoder, images: ImageData, settings: TrainSettings, run: Run) -> dict[str, Any]:
    tell("scoring the encoder" if images.can_be_probed else "there are no labels to score the encoder by")
    sample = embed_sample(encoder, images, whiten=settings.whiten, probes=settings.probes, workers=settings.workers)
    encoder.save(run.encoder_file)
    scores = score_sample(sample, seed=settings.seed)
    shown, features = sample.test or sample.train, sample.test_features if sample.test else sample.train_features
    assert features is not None
    draw_neighbours(shown, features, run.folder / "neighbours.png")
    draw_map(shown, features, images.classes, run.folder / "map.png")
    return {
        **scores,
        "views_mi": mi_of_views(features_of_views(encoder, shown)),
        "train_images": len(images.train),
        "test_images": len(images.test.labelled()) if images.test else 0,
    }
