"""What `embed` and `probe` can be told."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from mirepr.training.schema import About, Settings

MODELS = (
    "A run's folder, an encoder's .safetensors file, a timm model's name, or the name of a text or CLIP model "
    "on Hugging Face or in open_clip."
)

_data = partial(About, group="Data")
_model = partial(About, group="Model")
_how = partial(About, group="How it runs")
_probes = partial(About, group="Probes")


@dataclass(frozen=True, kw_only=True)
class FeatureSettings(Settings):
    """What `embed` and `probe` share."""

    encoder: Annotated[Any, About(f"{MODELS} Python also takes any torch module.")] = field(kw_only=False)
    data: Annotated[
        Any,
        _data(
            "The images, in any form that train takes. For a text model: a .txt file with a text on each line, or a "
            "table of texts. Python also takes a list of texts.",
            when_none="a run's own data, or else the built-in shapes",
        ),
    ] = field(default=None, kw_only=False)
    text: Annotated[
        str | None, _data("The table's column of texts. With a CLIP model, naming it embeds the texts.")
    ] = None
    label: Annotated[str | None, _data("The column of classes, in a table or a Dataset.")] = None
    encoding: Annotated[str | None, _data("The encoding of a file of texts, such as cp1251.", when_none="detected")] = (
        None
    )

    whiten: Annotated[
        bool | None,
        _model(
            "Whiten the features, with a map that is fitted on this data's training rows and uses no labels. "
            "Turned off, it gives the plain features of an encoder that was saved with a whitening.",
            when_none="as the encoder was saved",
        ),
    ] = None
    pretrained: Annotated[
        bool | str | os.PathLike[str],
        _model("For a timm model: use its published weights, and not random ones. Python also takes a file's path."),
    ] = True
    image_size: Annotated[
        int | None,
        _model("For a timm model: the side of its input, in pixels.", when_none="its own", least=1, most=4096),
    ] = None
    seed: Annotated[int, About("The seed of every random choice.", least=0, below=2**32)] = 0

    progress: Annotated[bool, _how("Show a progress bar, and notes on what was found.")] = True
    device: Annotated[
        Any, _how("Where to compute: auto, cpu, cuda, cuda:1 or mps. auto takes any GPU, or wherever a module is.")
    ] = "auto"
    batch_size: Annotated[
        int | None, _how("How many images an encoder takes at once.", when_none="chosen for their size", least=1)
    ] = None
    workers: Annotated[
        int | None, _how("How many workers read images from disk.", when_none="one per core", least=0, most=1024)
    ] = None


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(FeatureSettings):
    out: Annotated[
        str | os.PathLike[str] | None,
        About("An .npz file to write, with each row's features, label and name, and what made them."),
    ] = None
    overwrite: Annotated[bool, About("Replace the output if it exists.")] = False
    id: Annotated[
        str | None,
        _data("The table's column that names each text.", when_none="one named like file or id, or row numbers"),
    ] = None
    whiten_on: Annotated[
        Any, _model("Fit the whitening on this other data, such as the gallery that these rows will be searched in.")
    ] = None
    precision: Annotated[
        str,
        _how(
            "An encoder's arithmetic: 32, bf16, 16, or auto for half precision where the hardware has it.",
            choices=("auto", "32", "bf16", "16"),
        ),
    ] = "32"


@dataclass(frozen=True, kw_only=True)
class ProbeSettings(FeatureSettings):
    k: Annotated[
        int | None,
        _probes("How many neighbours vote in the kNN probe.", when_none="200, or fewer in small data", least=1),
    ] = None
    shots: Annotated[
        int | None, _probes("Use only this many labelled training rows of each class.", when_none="all", least=1)
    ] = None
    precision: Annotated[
        str,
        _how(
            "An encoder's arithmetic: 32, bf16, 16, or auto for bfloat16 in long jobs where the hardware has it.",
            choices=("auto", "32", "bf16", "16"),
        ),
    ] = "auto"
