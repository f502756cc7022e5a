"""What `train` and `compare` can be told."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from mirepr.objectives.registry import LOSS_NAMES
from mirepr.training.schema import About, TaskSettings, runtime

COMPARED_LOSSES = ("infonce", "pcc", "drfc", "rje", "js")
_LARGEST_SIDE = 4096

_CHOSEN = "chosen for the data"
_length = partial(About, group="Length")
_loss = partial(About, group="Loss")
_encoder = partial(About, group="Encoder")
_optimizer = partial(About, group="Optimiser", when_none="chosen for the encoder")
_views = partial(About, group="Views")
_scores = partial(About, group="Scores")


@dataclass(frozen=True, kw_only=True)
class ImageTrainingSettings(TaskSettings):
    """What `train` and `compare` share. A setting that is left as None is chosen by `defaults.py`."""

    data: Annotated[
        Any,
        About(
            "The images: a folder or zip, an .npz file, a CSV or Parquet file of paths, or the name cifar10, cifar100 "
            "or mnist. Python also takes arrays, a list of paths, a torch Dataset or a Hugging Face data set.",
            when_none="the built-in shapes",
            is_stored=False,
        ),
    ] = field(default=None, kw_only=False)
    label: Annotated[
        str | None, About("The column of a table or data set that holds the labels.", when_none="one named like label")
    ] = None

    minutes: Annotated[
        float | None,
        _length("A budget of training time, in place of epochs. It becomes a number of steps, once.", above=0),
    ] = None
    epochs: Annotated[int | None, _length("How many times to pass over the data.", when_none=_CHOSEN, least=1)] = None
    steps: Annotated[int | None, _length("How many batches to train on, in place of epochs.", least=1)] = None
    batch_size: Annotated[
        int | None, _length("Images in each step, over all processes together.", when_none=_CHOSEN, least=2)
    ] = None

    temperature: Annotated[
        float | None, _loss("The loss scores two views by their cosine over this.", when_none=_CHOSEN, above=0)
    ] = None
    loss_options: Annotated[dict[str, Any], _loss("An argument for the loss, such as form=b or negatives=cross.")] = (
        field(default_factory=dict)
    )
    supervised: Annotated[bool, _loss("Use the labels: images of one class are positives for each other.")] = False
    tc_weight: Annotated[
        float, _loss("The weight of a penalty on the total correlation of the encoder's features.", least=0)
    ] = 0.0

    encoder: Annotated[
        str | os.PathLike[str] | Callable[..., Any] | None,
        _encoder(
            "A timm model's name, or a run's folder or an encoder's file to train on from. "
            "Python also takes any nn.Module, and trains it in place.",
            when_none=_CHOSEN,
        ),
    ] = None
    pretrained: Annotated[
        bool | str | os.PathLike[str],
        _encoder("Start from the named model's published weights. Python also takes the path of a weights file."),
    ] = False
    freeze_norms: Annotated[
        bool | None,
        _encoder("Keep BatchNorm's statistics as they start.", when_none="on for pretrained weights", earlier=False),
    ] = None
    trained_share: Annotated[
        float | None,
        _encoder(
            "The share of training's change to the weights that is kept. 0 keeps the starting weights.",
            when_none="1, or for pretrained weights whichever of 0, 0.5 and 1 scores best on the training images",
            least=0,
            most=1,
            earlier=1.0,
        ),
    ] = None
    encoder_options: Annotated[
        dict[str, Any], _encoder("An argument for timm's model, such as drop_path_rate=0.1.")
    ] = field(default_factory=dict)
    image_size: Annotated[
        int | None,
        _encoder("The side of the encoder's input, in pixels.", when_none=_CHOSEN, least=2, most=_LARGEST_SIDE),
    ] = None
    projection_dim: Annotated[
        int | None,
        _encoder(
            "The width of the projection head's output, which the loss sees.", when_none="128", least=1, most=2**16
        ),
    ] = None
    keep_head: Annotated[bool, _encoder("Save and score the encoder together with its projection head.")] = False
    whiten: Annotated[
        bool,
        _encoder("End the saved encoder with a whitening of its features, fitted without labels.", earlier=False),
    ] = True
    chunk_size: Annotated[
        int | None,
        _encoder("Save memory by caching gradients, with this many views in the encoder at a time.", least=2),
    ] = None

    optimizer: Annotated[str | None, _optimizer("The optimiser: muon, adamw, sgd, or another of timm's.")] = None
    lr: Annotated[float | None, _optimizer("The learning rate at its peak.", least=0)] = None
    weight_decay: Annotated[float | None, _optimizer("The weight decay. Biases and norms have none.", least=0)] = None
    optimizer_options: Annotated[
        dict[str, Any], _optimizer("An argument for the optimiser, such as momentum=0.95.", when_none=None)
    ] = field(default_factory=dict)
    warmup: Annotated[
        float | None,
        _optimizer("The share of the steps over which the rate rises. A cosine decay follows.", least=0, below=1),
    ] = None

    transform: Annotated[
        Callable[..., Any] | None,
        _views(
            "Makes the views, in place of the augmentations below: a BatchAugment, or any function from one image "
            "to a view or a list of views.",
            on_command_line="no",
        ),
    ] = None
    views: Annotated[
        int | None,
        _views(
            "Random views of each image in a step. Every two are a positive pair.", when_none=_CHOSEN, least=2, most=64
        ),
    ] = None
    view_size: Annotated[
        int | None, _views("The side of each view, in pixels.", when_none=_CHOSEN, least=1, most=_LARGEST_SIDE)
    ] = None
    min_scale: Annotated[
        float | None, _views("The smallest crop, as a share of the image's area.", when_none=_CHOSEN, above=0, most=1)
    ] = None
    color_strength: Annotated[
        float | None,
        _views("The strength of the colour jitter, where 0 is none.", when_none=_CHOSEN, least=0, most=2.5),
    ] = None
    flip: Annotated[
        bool | None, _views("Mirror half of the views, left to right.", when_none="on, except for digits and text")
    ] = None
    vertical_flip: Annotated[bool, _views("Turn half of the views upside down, as suits aerial images.")] = False
    rotation: Annotated[float, _views("Turn each view by up to this many degrees.", least=0, most=180)] = 0.0
    blur: Annotated[float, _views("The share of the views to blur.", least=0, most=1)] = 0.0

    validation: Annotated[
        float | None,
        _scores("Score on this share of the training images, and leave the test split alone.", above=0, below=1),
    ] = None
    baseline: Annotated[
        bool, _scores("Score the encoder before training too. One that starts from weights always is.")
    ] = False

    callbacks: Annotated[Any, runtime("A list of callbacks for Lightning's trainer.", on_command_line="no")] = None
    logger: Annotated[Any, runtime("A Lightning logger, or a list of them.", on_command_line="no")] = None


@dataclass(frozen=True, kw_only=True)
class TrainSettings(ImageTrainingSettings):
    out: Annotated[str | os.PathLike[str], About("The folder for the run.", is_stored=False)]
    loss: Annotated[
        str | Callable[..., Any],
        _loss(f"The loss: {', '.join(LOSS_NAMES)}. Python also takes any module from views to a scalar."),
    ] = "infonce"
    probes: Annotated[
        bool, _scores("Score the encoder with the kNN and linear probes, if there are labels.", is_stored=False)
    ] = True


@dataclass(frozen=True, kw_only=True)
class CompareSettings(ImageTrainingSettings):
    out: Annotated[str | os.PathLike[str], About("The folder for the runs, their table and its plot.", is_stored=False)]
    losses: Annotated[
        Any,
        _loss(
            'The losses to compare: names, modules, or pairs of a name and options, such as ("rje", {"form": "b"}).',
            is_stored=False,
        ),
    ] = COMPARED_LOSSES
    seeds: Annotated[
        int,
        About(
            "How many runs each loss gets. Their seeds count up from the first.", least=1, most=1000, is_stored=False
        ),
    ] = 3
