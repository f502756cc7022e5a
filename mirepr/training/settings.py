"""What a training run can be told."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What decides a run's result. A run resumes only with the same.

    Attributes:
        loss: A name from `list_losses`. `temperature` and `loss_options` go to `create_loss`.
        encoder: A timm model. `pretrained` and `encoder_options` go to `create_encoder`.
        image_size: The encoder's input. The default is the images' own size, up to 224, or the size that
            pretrained weights expect.
        projection_dim: The width of the head's output, which the loss sees.
        batch_size: Images per step, over all ranks together. Each gives two views.
        chunk_size: If set, gradients are cached, and this many images go through the encoder at a time.
        optimizer: A name from `timm.optim.list_optimizers`. `optimizer_options` go to its constructor.
        lr: The peak learning rate. "adamw" defaults to 0.002, and "sgd" to 0.06 for each 128 images.
        weight_decay: "adamw" defaults to 0.05, and "sgd" to 0.0005. Biases and norms have none.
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
    projection_dim: int = 128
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
        least = {"epochs": 1, "batch_size": 2, "chunk_size": 2, "projection_dim": 1, "seed": 0}
        for name, smallest in least.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < smallest):
                raise ValueError(f"{name} must be a whole number of at least {smallest}, got {value!r}")
        for name in ("lr", "weight_decay"):
            if getattr(self, name) is not None and not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {getattr(self, name)}")
        if not 0 <= self.warmup <= 1:
            raise ValueError(f"warmup is a share of the steps, from 0 to 1, got {self.warmup}")

    def as_json(self) -> dict[str, Any]:
        try:
            return json.loads(json.dumps(asdict(self)))
        except TypeError as error:
            raise ValueError(f"settings are stored with the run, so they must be plain values: {error}") from error


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """How a run is carried out. These may change when it resumes.

    Attributes:
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        precision: "auto", "32", "bf16" or "16", for the encoder. The loss always has float32.
        compile: Whether to use torch.compile, which takes about a minute and pays on long runs.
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
