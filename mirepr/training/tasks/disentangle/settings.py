"""What `disentangle` can be told."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from mirepr.training.schema import About, TaskSettings

_model = partial(About, group="Model")
_more = partial(About, on_command_line="set")


@dataclass(frozen=True, kw_only=True)
class DisentangleSettings(TaskSettings):
    data: Annotated[
        Any,
        About(
            "The images: the name dsprites, a file in its format, or anything that train reads.",
            when_none="sprites that mirepr draws",
            is_stored=False,
        ),
    ] = field(default=None, kw_only=False)
    out: Annotated[str | os.PathLike[str], About("The folder for the run.", is_stored=False)]
    factors: Annotated[
        Any, About("Each image's true factors, as a file or an array. They only score the latents.", is_stored=False)
    ] = None
    latents: Annotated[
        int, _model("The most latents that the encoder may use. It switches off the rest.", least=2, most=1024)
    ] = 6
    epochs: Annotated[int, _model("How many epochs to train for, each of steps_per_epoch steps.", least=1)] = 10
    tc_weight: Annotated[float, _model("The weight of the penalty on the latents' total correlation.", least=0)] = 0.6
    image_size: Annotated[int, _more("The side of the encoder's input, in pixels.", least=8, most=1024)] = 32
    steps_per_epoch: Annotated[int, _more("The steps in an epoch, whatever the size of the data.", least=1)] = 250
    batch_size: Annotated[int, _more("The number of images in each step.", least=2)] = 128
    lr: Annotated[float, _more("The learning rate at its peak.", least=0)] = 3e-3
    smoothness_weight: Annotated[float, _more("The weight of the penalty on change under a small warp.", least=0)] = 1.0
    tc_budget: Annotated[float | None, _more("Adapt tc_weight to hold the TC to this many nats.", least=0)] = None
    smoothness_budget: Annotated[
        float | None, _more("Adapt smoothness_weight to hold its penalty to this many nats.", least=0)
    ] = None
    lower_bound: Annotated[
        str, _more("The bound on what the latents tell about the image: batch or js.", choices=("batch", "js"))
    ] = "batch"
    ramp: Annotated[float, _more("The share of the steps over which the TC term comes in.", least=0, below=1)] = 0.2
    shift: Annotated[float, _more("How far the warp moves an image.", least=0)] = 0.06
    rotation: Annotated[float, _more("How far the warp turns an image, in radians.", least=0)] = 0.5
    stretch: Annotated[float, _more("How far the warp stretches an image.", least=0)] = 0.01
    noise: Annotated[float, _more("The SD of the noise that the warp adds to pixels.", least=0)] = 0.1
