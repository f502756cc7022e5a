"""What `align` and `audit` can be told."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from mirepr.objectives.registry import LOSS_NAMES
from mirepr.training.schema import About, TaskSettings, runtime

_input = partial(About, is_stored=False, on_command_line="no")
_model = partial(About, group="Model")
_more = partial(About, on_command_line="set")


@dataclass(frozen=True, kw_only=True)
class TowerSettings(TaskSettings):
    a: Annotated[Any, _input("One side's features: an array, a tensor, a path or a table.")] = field(kw_only=False)
    b: Annotated[Any, _input("The other side's features.")] = field(kw_only=False)
    ids: Annotated[Any, _input("Rows with equal ids are never each other's negatives, and stay in one split.")] = None
    loss: Annotated[str, _model(f"The loss: {', '.join(LOSS_NAMES)}.")] = "pcc"
    epochs: Annotated[int, _model("The most epochs to train for. Validation usually stops it sooner.", least=1)] = 100
    temperature: Annotated[float | None, _more("The loss scores a pair by its cosine over this.", above=0)] = 0.2
    loss_options: Annotated[dict[str, Any], _more("Further arguments for the loss.")] = field(default_factory=dict)
    hidden: Annotated[int, _more("The width of each tower's hidden layers.", least=1)] = 512
    depth: Annotated[int, _more("The number of hidden layers. With none, the towers are linear.", least=0)] = 2
    dim: Annotated[int, _more("The width of the shared space.", least=1)] = 128
    dropout: Annotated[float, _more("The share of hidden units that each step drops.", least=0, below=1)] = 0.0
    noise: Annotated[float, _more("The SD of the noise that training adds to standardised features.", least=0)] = 0.2
    patience: Annotated[int, _more("Stop after this many epochs with no gain on validation.", least=1)] = 6
    batch_size: Annotated[int, _more("The number of pairs in each step.", least=2)] = 128
    lr: Annotated[float, _more("The learning rate.", least=0)] = 2e-3
    weight_decay: Annotated[float, _more("The weight decay.", least=0)] = 2.0
    validation: Annotated[
        float, _more("The share of the training rows that decide when to stop, and calibrate.", least=0, below=1)
    ] = 0.1
    precision: Annotated[
        str, runtime("The towers' arithmetic: 32, bf16 or 16.", choices=("auto", "32", "bf16", "16"))
    ] = "32"


@dataclass(frozen=True, kw_only=True)
class AlignSettings(TowerSettings):
    out: Annotated[str | os.PathLike[str], About("The folder for the run.", is_stored=False)]
    labels: Annotated[Any, _input("Classes, which training does not see. Retrieval is also scored by class.")] = None
    test: Annotated[Any, _input("A share of the rows, or the rows themselves as a mask, indices or a slice.")] = 0.2


@dataclass(frozen=True, kw_only=True)
class AuditSettings(TowerSettings):
    out: Annotated[str | os.PathLike[str] | None, About("A folder for every pair's score.", is_stored=False)] = None
    folds: Annotated[int, About("How many models to train, each with a part held out.", least=2, most=100)] = 5
