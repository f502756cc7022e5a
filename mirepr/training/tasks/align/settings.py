"""What `align` and `audit` can be told."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from mirepr.objectives.registry import LOSS_NAMES
from mirepr.training.schema import About, TaskSettings, runtime

IMAGE_ENCODER = "facebook/dinov2-small"
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TOWER_DIM = 128
# What takes the place of the towers' defaults when the encoders are trained.
FINE_TUNING = {
    "loss": "infonce",
    "epochs": 10,
    "patience": 2,
    "temperature": None,
    "lr": 2e-5,
    "weight_decay": 0.05,
    "batch_size": 64,
}

_input = partial(About, is_stored=False, on_command_line="no")
_model = partial(About, group="Model")
_raw = partial(About, group="Images and captions")
_more = partial(About, on_command_line="set")


def holds_images(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    return Path(source).expanduser().is_dir() or Path(source).suffix.lower() == ".zip"


def _tuned(text: str, name: str) -> str:
    return f"{text} For fine-tuning the default is {FINE_TUNING[name]}."


@dataclass(frozen=True, kw_only=True)
class TowerSettings(TaskSettings):
    a: Annotated[
        Any,
        _input("One side's features, as an array, a tensor, a data frame or a file. Or a folder or zip of images."),
    ] = field(kw_only=False)
    b: Annotated[
        Any,
        _input(
            "The other side's features. Rows pair up by a key that both sides have, or else in order. For images, "
            "their captions: COCO's JSON, a Karpathy split, or a table of file and caption.",
            when_none="the captions that lie with the images",
        ),
    ] = field(default=None, kw_only=False)
    ids: Annotated[
        Any,
        _input(
            "A value for each pair, or a column of the captions. Pairs with equal ids are never each other's "
            "negatives, stay in one split, and count as matches.",
            when_none="the tables' key, or the image",
        ),
    ] = None
    labels: Annotated[
        Any, _input("A class for each pair, or a column of the captions. Retrieval is then also scored by class.")
    ] = None
    image_encoder: Annotated[
        str | os.PathLike[str] | None,
        _raw(
            "The model that embeds the images: a name on the Hugging Face hub or in timm, or a run of train.",
            when_none=IMAGE_ENCODER,
        ),
    ] = None
    text_encoder: Annotated[
        str | os.PathLike[str] | None,
        _raw("The model that embeds the captions.", when_none=f"the image encoder's own, or else {TEXT_ENCODER}"),
    ] = None
    column: Annotated[
        str | None, _raw("The column that holds the captions.", when_none="one that is named like caption or text")
    ] = None
    encoding: Annotated[
        str | None, _input("The encoding of a file of captions, such as cp1251.", when_none="UTF-8 or Windows-1252")
    ] = None
    loss: Annotated[str, _model(_tuned(f"The loss: {', '.join(LOSS_NAMES)}.", "loss"))] = "pcc"
    epochs: Annotated[
        int, _model(_tuned("The most epochs to train for. Validation usually stops it sooner.", "epochs"), least=1)
    ] = 100
    supervised: Annotated[bool, _model("Train on the labels, so that any two rows of a class are a match.")] = False
    blend: Annotated[
        bool, _model("Let validation mix the trained towers with linear and kernel CCA.", earlier=False)
    ] = True
    hubness: Annotated[
        float,
        _more("How far to mark down rows that score well against everything. 0 is off.", least=0, most=1, earlier=0.0),
    ] = 0.5
    dim: Annotated[
        int | None, _more("The width of the shared space. None takes what the blend needs.", least=1, most=2**14)
    ] = None
    temperature: Annotated[
        float | None,
        _more("The loss scores a pair by its cosine over this. For fine-tuning the default is fitted.", above=0),
    ] = 0.2
    loss_options: Annotated[dict[str, Any], _more("Further arguments for the loss.")] = field(default_factory=dict)
    hidden: Annotated[int, _more("The width of each tower's hidden layers.", least=1, most=2**14)] = 512
    depth: Annotated[int, _more("The number of hidden layers in each tower. 0 is linear.", least=0, most=64)] = 2
    dropout: Annotated[float, _more("The share of hidden units that each step drops.", least=0, below=1)] = 0.0
    noise: Annotated[float, _more("The SD of the noise that training adds to standardised features.", least=0)] = 0.2
    patience: Annotated[
        int, _more(_tuned("Stop after this many epochs with no gain on validation.", "patience"), least=1)
    ] = 6
    batch_size: Annotated[
        int, _more(_tuned("The number of pairs in each step, over all processes.", "batch_size"), least=2)
    ] = 128
    lr: Annotated[float, _more(_tuned("The learning rate.", "lr"), least=0)] = 2e-3
    weight_decay: Annotated[float, _more(_tuned("The weight decay.", "weight_decay"), least=0)] = 2.0
    validation: Annotated[
        float, _more("The share of the training pairs that is held out to stop, blend and calibrate.", above=0, below=1)
    ] = 0.1
    precision: Annotated[
        str, runtime("The arithmetic of training: auto, 32, bf16 or 16.", choices=("auto", "32", "bf16", "16"))
    ] = "32"


@dataclass(frozen=True, kw_only=True)
class AlignSettings(TowerSettings):
    out: Annotated[str | os.PathLike[str], About("The folder for the run.", is_stored=False)]
    test: Annotated[
        Any,
        About(
            "The pairs that are held out for the scores: a share, 0 for none, or a slice such as ::4. "
            "Python also takes a mask or indices.",
            when_none="the captions' own test split, or else 0.2",
        ),
    ] = None
    fine_tune: Annotated[bool, _raw("Train both encoders end to end. This also runs under torchrun.")] = False
    chunk_size: Annotated[
        int, runtime("Fine-tuning holds the activations of this many images or captions at a time.", least=1)
    ] = 32


@dataclass(frozen=True, kw_only=True)
class AuditSettings(TowerSettings):
    out: Annotated[
        str | os.PathLike[str] | None,
        About("A folder for every pair's score, with which a stopped audit resumes.", is_stored=False),
    ] = None
    patience: Annotated[int, _more("Stop each model after this many epochs with no gain on validation.", least=1)] = 2
    folds: Annotated[int, About("How many models to train, each with a part held out.", least=2, most=100)] = 5
