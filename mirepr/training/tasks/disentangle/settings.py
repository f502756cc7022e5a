"""What `disentangle` can be told."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from mirepr.training.schema import About, TaskSettings

DEFAULTS: dict[str, dict[str, Any]] = {
    "sparse": {"latents": 12, "epochs": 8, "tc_weight": 0.3, "lr": 5e-3, "ramp": 0.5, "noise": 0.05},
    "paper": {"latents": 6, "epochs": 10, "tc_weight": 0.6, "lr": 3e-3, "ramp": 0.2, "noise": 0.1},
}
SPARSE_ONLY = {"changes", "latent_cost"}
PAPER_ONLY = {"smoothness_weight", "tc_budget", "smoothness_budget", "lower_bound", "shift", "rotation", "stretch"}


def _by_method(name: str) -> str:
    return f"{DEFAULTS['sparse'][name]}, or {DEFAULTS['paper'][name]} for the paper's method"


_neighbours = partial(About, group="Neighbours")
_model = partial(About, group="Model")
_more = partial(About, on_command_line="set")


@dataclass(frozen=True, kw_only=True)
class DisentangleSettings(TaskSettings):
    data: Annotated[
        Any,
        About(
            "The name dsprites, a file in its format, any images that train reads, or a table of features.",
            when_none="sprites that mirepr draws",
            is_stored=False,
        ),
    ] = field(default=None, kw_only=False)
    out: Annotated[str | os.PathLike[str], About("The folder for the run.", is_stored=False)]
    factors: Annotated[
        Any, About("Each image's true factors, as a file or an array. They only score the latents.", is_stored=False)
    ] = None

    pairs: Annotated[
        Any,
        _neighbours(
            "Neighbours that differ in few ways: a file or array with two row numbers or file names to a line.",
            when_none="the data's array named pairs, if it has one",
            is_stored=False,
        ),
    ] = None
    ordered: Annotated[bool, _neighbours("The data is frames in order, so each is a neighbour of the next.")] = False
    changes: Annotated[
        Any,
        _neighbours(
            "The changes that make neighbours when you have none, such as shift,zoom. "
            "Python also takes functions from a batch to a randomly changed batch.",
            when_none="shift, turn, zoom and, for colour, hue",
        ),
    ] = None

    method: Annotated[
        str | None,
        _model(
            "sparse learns from neighbours that differ in few ways. paper is the form of Poole et al.",
            when_none="sparse, unless a setting or the data needs paper",
            choices=("sparse", "paper"),
            earlier="paper",
        ),
    ] = None
    encoder: Annotated[
        str | None, _model("The name of a timm model to train.", when_none="a small net of mirepr's")
    ] = None
    pretrained: Annotated[bool, _model("Start the timm model from its published weights.")] = False
    latents: Annotated[
        int | None,
        _model(
            "The most latents that the encoder may use. It switches off the rest.",
            when_none=_by_method("latents"),
            least=2,
            most=256,
        ),
    ] = None
    epochs: Annotated[
        int | None,
        _model("How many epochs to train for, each of steps_per_epoch steps.", when_none=_by_method("epochs"), least=1),
    ] = None
    tc_weight: Annotated[
        float | None,
        _model(
            "The weight of the penalty on the latents' total correlation.", when_none=_by_method("tc_weight"), least=0
        ),
    ] = None

    image_size: Annotated[int, _more("The side of the encoder's input, in pixels.", least=8, most=1024)] = 32
    steps_per_epoch: Annotated[int, _more("The steps in an epoch, whatever the size of the data.", least=1)] = 250
    batch_size: Annotated[int, _more("The number of images or pairs in each step.", least=2)] = 128
    lr: Annotated[float | None, _more("The learning rate at its peak.", when_none=_by_method("lr"), least=0)] = None
    ramp: Annotated[
        float | None,
        _more(
            "The share of the steps over which the penalties come in.", when_none=_by_method("ramp"), least=0, below=1
        ),
    ] = None
    noise: Annotated[
        float | None, _more("The SD of the noise on each input.", when_none=_by_method("noise"), least=0)
    ] = None
    latent_cost: Annotated[float, _more("What each latent in use costs. Less keeps more of them.", least=0)] = 0.05

    smoothness_weight: Annotated[float, _more("The paper's weight on change under a small warp.", least=0)] = 1.0
    tc_budget: Annotated[float | None, _more("In the paper's method, hold the TC to this many nats.", least=0)] = None
    smoothness_budget: Annotated[
        float | None, _more("In the paper's method, hold the change under a warp to this many nats.", least=0)
    ] = None
    lower_bound: Annotated[
        str, _more("The paper's bound on what the latents tell about the image: batch or js.", choices=("batch", "js"))
    ] = "batch"
    shift: Annotated[float, _more("How far the paper's warp moves an image, as a share of half its side.", least=0)] = (
        0.06
    )
    rotation: Annotated[float, _more("How far the paper's warp turns an image, in radians.", least=0)] = 0.5
    stretch: Annotated[float, _more("How far the paper's warp stretches an image.", least=0)] = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.changes, str):
            object.__setattr__(self, "changes", [name.strip() for name in self.changes.split(",")])
        elif callable(self.changes):
            object.__setattr__(self, "changes", [self.changes])
