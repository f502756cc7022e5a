"""mirepr train"""

import os
from typing import Annotated, Any

import typer

from mirepr.cli.console import (
    LOSS_NAMES,
    Data,
    Device,
    Json,
    Out,
    Overwrite,
    Progress,
    Seed,
    Workers,
    in_panel,
    parse_options,
    show,
    working,
)
from mirepr.training.settings import Runtime, Settings


def _pairs(panel: str, example: str) -> Any:
    return typer.Option(help=f"Such as {example}. May be repeated.", rich_help_panel=panel, metavar="NAME=VALUE")


def train(
    context: typer.Context,
    out: Out,
    data: Data = None,
    epochs: Annotated[int, typer.Option(help="Passes over the data.")] = Settings.epochs,
    batch_size: Annotated[int, typer.Option(help="Images per step, over all processes.")] = Settings.batch_size,
    loss: Annotated[str, in_panel("Loss", LOSS_NAMES)] = Settings.loss,
    temperature: Annotated[float | None, in_panel("Loss", "T in cos / T.", "the loss's own")] = None,
    loss_option: Annotated[list[str] | None, _pairs("Loss", "form=b or negatives=cross")] = None,
    encoder: Annotated[str, in_panel("Encoder", "Any timm model, or convnet, which suits a CPU.")] = Settings.encoder,
    pretrained: Annotated[bool, in_panel("Encoder", "Start from its published weights.")] = Settings.pretrained,
    encoder_option: Annotated[list[str] | None, _pairs("Encoder", "drop_path_rate=0.1")] = None,
    image_size: Annotated[int | None, in_panel("Encoder", "Its input's side.", "the images', up to 224")] = None,
    projection_dim: Annotated[int, in_panel("Encoder", "The width that the loss sees.")] = Settings.projection_dim,
    keep_head: Annotated[bool, in_panel("Encoder", "Save and score it with its head.")] = Settings.keep_head,
    tc_weight: Annotated[float, in_panel("Encoder", "Of its features' total correlation.")] = Settings.tc_weight,
    chunk_size: Annotated[int | None, in_panel("Encoder", "Cache gradients, encoding this many at a time.")] = None,
    optimizer: Annotated[str, in_panel("Optimiser", "adamw, muon, sgd, or another of timm's.")] = Settings.optimizer,
    lr: Annotated[float | None, in_panel("Optimiser", "The peak learning rate.", "by optimiser")] = None,
    weight_decay: Annotated[float | None, in_panel("Optimiser", "Not on biases or norms.", "by optimiser")] = None,
    optimizer_option: Annotated[list[str] | None, _pairs("Optimiser", "momentum=0.95")] = None,
    warmup: Annotated[float, in_panel("Optimiser", "The share of steps before the cosine decay.")] = Settings.warmup,
    views: Annotated[int, in_panel("Views", "Of each image in a step.")] = Settings.views,
    view_size: Annotated[int | None, in_panel("Views", "Their side.", "the encoder's input's")] = None,
    min_scale: Annotated[float | None, in_panel("Views", "The smallest crop's share of the area.", "by size")] = None,
    color_strength: Annotated[float | None, in_panel("Views", "Of the colour jitter.", "by size")] = None,
    flip: Annotated[bool, in_panel("Views", "Mirror half of them.")] = Settings.flip,
    validation: Annotated[float | None, in_panel("Scores", "Score on this share of the training set.")] = None,
    baseline: Annotated[bool, in_panel("Scores", "Score the untrained encoder too.")] = Settings.baseline,
    seed: Seed = Settings.seed,
    device: Device = Runtime.device,
    precision: Annotated[str, typer.Option(help="auto, 32, bf16 or 16.")] = Runtime.precision,
    compile: Annotated[bool, typer.Option(help="Use torch.compile, for long runs.")] = Runtime.compile,
    workers: Workers = None,
    tensorboard: Annotated[bool, typer.Option(help="Write TensorBoard logs too.")] = Runtime.tensorboard,
    progress: Progress = Runtime.progress,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train an encoder on images, and score it. The same command resumes a run that was stopped."""
    with working():
        options = read_settings({name: value for name, value in context.params.items() if name != "json"})
        from mirepr.training.tasks.train import task as pretraining

        run = pretraining.train(**options)
    if os.environ.get("RANK", "0") == "0":
        show(run.metrics if json else {**run.metrics, "folder": run.folder}, json)


def read_settings(given: dict[str, Any]) -> dict[str, Any]:
    """The command's options as `mirepr.train` takes them."""
    repeated = {f"{name}s": parse_options(pairs) for name, pairs in given.items() if name.endswith("_option")}
    return {name: value for name, value in given.items() if not name.endswith("_option")} | repeated
