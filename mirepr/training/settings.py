"""What a training run can be told."""

import difflib
import json
import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

COMPARED_LOSSES = ("infonce", "pcc", "drfc", "rje", "js")


@dataclass(frozen=True)
class _Stored:
    def as_json(self) -> dict[str, Any]:
        try:
            return json.loads(json.dumps(asdict(self)))
        except TypeError as error:
            raise ValueError(f"settings are stored with the run, so they must be plain values: {error}") from error

    def _check_whole(self, **least: int) -> None:
        for name, smallest in least.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < smallest):
                raise ValueError(f"{name} must be a whole number of at least {smallest}, got {value!r}")

    def _check_below(self, **limits: float) -> None:
        for name, limit in limits.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 <= value < limit):
                raise ValueError(f"{name} must be at least 0 and below {limit}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Settings(_Stored):
    """What decides the result of `train`. A run resumes only with the same.

    Attributes:
        loss: A name from `list_losses`. `temperature` and `loss_options` go to `create_loss`.
        encoder: A timm model. `pretrained` and `encoder_options` go to `create_encoder`.
        image_size: The encoder's input. The default is the images' own size, up to 224, or the size that
            pretrained weights expect.
        views: Random views of each image in a step. Every two of them are a positive pair.
        view_size: Their side, if not `image_size`. Crops cover part of an image, so half its side loses little.
        tc_weight: Of `TotalCorrelationLoss` on the encoder's features.
        projection_dim: The width of the head's output, which the loss sees.
        keep_head: Whether the encoder that is saved and scored includes the head. After a short run its output
            suits nearest neighbours better than the backbone's does.
        batch_size: Images per step, over all ranks together.
        chunk_size: If set, gradients are cached, and this many images go through the encoder at a time.
        optimizer: A name from `timm.optim.list_optimizers`. `optimizer_options` go to its constructor.
        lr: The peak learning rate. "adamw" defaults to 0.002, "muon" to 0.02, and "sgd" to 0.06 for each 128 images.
        weight_decay: "adamw" and "muon" default to 0.05, and "sgd" to 0.0005. Biases and norms have none.
        warmup: The share of the steps over which the rate rises. A cosine decay follows.
        min_scale: The smallest crop's share of the area: 0.2 for images in memory, 0.08 from disk.
        color_strength: Of the colour jitter: 0.5 for images in memory, 1 from disk.
        flip: Whether views may be mirrored. Turn it off for digits and text.
        validation: If set, the probes score this share of the training images, and not the test split.
        baseline: Whether to score the untrained encoder too.
    """

    loss: str = "infonce"
    temperature: float | None = None
    loss_options: dict[str, Any] = field(default_factory=dict)
    encoder: str = "resnet18"
    pretrained: bool = False
    encoder_options: dict[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    views: int = 2
    view_size: int | None = None
    tc_weight: float = 0.0
    projection_dim: int = 128
    keep_head: bool = False
    epochs: int = 100
    batch_size: int = 256
    chunk_size: int | None = None
    optimizer: str = "adamw"
    lr: float | None = None
    weight_decay: float | None = None
    optimizer_options: dict[str, Any] = field(default_factory=dict)
    warmup: float = 0.05
    min_scale: float | None = None
    color_strength: float | None = None
    flip: bool = True
    validation: float | None = None
    baseline: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_whole(epochs=1, batch_size=2, chunk_size=2, projection_dim=1, views=2, view_size=1, seed=0)
        self._check_below(lr=math.inf, weight_decay=math.inf, tc_weight=math.inf, warmup=1)


@dataclass(frozen=True, kw_only=True)
class AlignSettings(_Stored):
    """What decides the result of `align` and `audit`.

    Attributes:
        loss: A name from `list_losses`. `temperature` and `loss_options` go to `create_loss`.
        hidden: The width of each tower's `depth` hidden layers. A depth of 0 makes the towers linear.
        dim: The width of the shared space.
        noise: The SD of the noise that training adds to standardised features.
        epochs: The most to train for. An epoch passes over small data several times, to reach 32 steps.
        patience: Training stops after this many epochs with no gain on validation, and keeps the best.
        validation: The share of the training rows that decide when to stop, and calibrate the PMI.
    """

    loss: str = "pcc"
    temperature: float | None = 0.2
    loss_options: dict[str, Any] = field(default_factory=dict)
    hidden: int = 512
    depth: int = 2
    dim: int = 128
    dropout: float = 0.0
    noise: float = 0.2
    epochs: int = 100
    patience: int = 6
    batch_size: int = 128
    lr: float = 2e-3
    weight_decay: float = 2.0
    validation: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_whole(hidden=1, depth=0, dim=1, epochs=1, patience=1, batch_size=2, seed=0)
        self._check_below(lr=math.inf, weight_decay=math.inf, noise=math.inf, dropout=1, validation=1)


@dataclass(frozen=True, kw_only=True)
class DisentangleSettings(_Stored):
    """What decides the result of `disentangle`.

    Attributes:
        latents: The most that the encoder may use. It switches off those that it does not need.
        tc_weight: As in `InfoMaxTCLoss`, with `smoothness_weight`, `tc_budget` and `smoothness_budget`.
        lower_bound: On I(X;Y): "batch", or "js" for `MarginalLowerBound`.
        ramp: The share of the steps over which the TC term is brought in.
        shift: As in `AffineWarp`, with `rotation`, `stretch` and `noise`.
    """

    latents: int = 6
    image_size: int = 32
    epochs: int = 10
    steps_per_epoch: int = 250
    batch_size: int = 128
    lr: float = 3e-3
    tc_weight: float = 0.6
    smoothness_weight: float = 1.0
    tc_budget: float | None = None
    smoothness_budget: float | None = None
    lower_bound: str = "batch"
    ramp: float = 0.2
    shift: float = 0.06
    rotation: float = 0.5
    stretch: float = 0.01
    noise: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_whole(latents=2, image_size=8, epochs=1, steps_per_epoch=1, batch_size=2, seed=0)
        weights = ("lr", "tc_weight", "smoothness_weight", "tc_budget", "smoothness_budget")
        self._check_below(ramp=1, **dict.fromkeys((*weights, "shift", "rotation", "stretch", "noise"), math.inf))
        if self.lower_bound not in ("batch", "js"):
            raise ValueError(f'lower_bound must be "batch" or "js", got {self.lower_bound!r}')


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How a run is carried out. These may change when it resumes.

    Attributes:
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        precision: "auto", "32", "bf16" or "16", for the encoder. The loss always has float32.
        compile: Whether `train` uses torch.compile, which takes about a minute and pays on long runs.
        workers: Processes that read images from disk. The default is one per core, up to 16.
        tensorboard: Whether to write TensorBoard logs too.
        progress: Whether to show a progress bar and notes.
    """

    device: str = "auto"
    precision: str = "auto"
    compile: bool = False
    workers: int | None = None
    tensorboard: bool = False
    progress: bool = True


_Kind = TypeVar("_Kind", bound=_Stored)


def split_options(kind: type[_Kind], options: dict[str, Any]) -> tuple[_Kind, Runtime]:
    runtime = {each.name for each in fields(Runtime)}
    known = [*runtime, *(each.name for each in fields(kind))]
    for name in options.keys() - known:
        nearest = difflib.get_close_matches(name, known, n=1)
        raise TypeError(f"there is no setting {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ""))
    settings = kind(**{name: value for name, value in options.items() if name not in runtime})
    return settings, Runtime(**{name: value for name, value in options.items() if name in runtime})
