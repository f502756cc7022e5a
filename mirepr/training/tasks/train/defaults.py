"""The recipe: what `train` chooses for each setting that the user left open. docs/results.md gives the reasons."""

import math
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from mirepr.models.convnet import CONVNET, QUICKNET
from mirepr.training.tasks.train.settings import TrainSettings

_Choice = TypeVar("_Choice")

# The learning rate at a batch of 128, its power of the batch size, and the weight decay.
_OPTIMIZERS = {"adamw": (2e-3, 0, 0.05), "muon": (2.5e-2, 0, 0.05), "sgd": (0.06, 1, 5e-4)}
# The share of that rate for published weights, and for an earlier run's or a module's, which may know little.
_PRETRAINED_RATE, _CONTINUED_RATE = 0.04, 0.3

_TAKES_ANY_SIZE = re.compile(rf"{QUICKNET}|{CONVNET}|(resnet|resnext|convnext|efficientnet|mobilenet)[\w.]*")

# Work is counted in images that quicknet sees at its smallest: four views of 16 px.
_SMALLEST_SIDE, _LARGEST_CPU_SIDE, _PIXELS_PER_WORK = 32, 64, 4 * 16**2
_WORK_PER_CORE_MINUTE, _FLOAT32_SPEED, _CORES_PER_GPU = 50_000, 0.4, 60
_MOST_DEFAULT_WORK, _MOST_DEFAULT_EPOCHS = 450_000, 200
# By the least number of images that the run sees. A short run needs steps more than it needs negatives.
_BATCH_SIZES = {5_000_000: 256, 150_000: 128, 20_000: 64, 0: 32}
# The channels and the width, by the least work that repays them.
_QUICKNETS = {
    500_000: ([96, 96, 192, 192, 256], 512),
    150_000: ([64, 64, 128, 128, 192], 384),
    0: ([64, 64, 128, 128, 192], 256),
}


@dataclass(frozen=True)
class Facts:
    """What is known before training.

    Attributes:
        images: How many there are to train on.
        image_size: The side that was asked for, or that the starting weights expect, or else the images' own up to 224.
        is_text: Whether the images are known to be digits or text.
        starts_from_weights: Whether the encoder is pretrained, an earlier run's, or the caller's own module.
    """

    images: int
    image_size: int
    channels: int
    is_text: bool
    starts_from_weights: bool
    device: str
    threads: int
    precision: str


def choose_defaults(settings: TrainSettings, facts: Facts) -> dict[str, Any]:
    """A value for each setting. `train` takes those that the user did not give, and merges the dicts."""
    work = _work(settings, facts)
    chosen = _encoder_and_views(settings, facts, work)
    pixels_per_image = chosen["views"] * chosen["view_size"] ** 2
    is_counted = settings.epochs or settings.steps
    images_seen = work if is_counted else work * _PIXELS_PER_WORK / pixels_per_image
    batch_size = min(settings.batch_size or _for_amount(_BATCH_SIZES, images_seen), facts.images)
    return {
        **chosen,
        "freeze_norms": bool(settings.pretrained),
        # None lets the labels choose. A head that is kept would not fit a backbone that had been moved back.
        "trained_share": None if settings.pretrained and not settings.keep_head else 1.0,
        "min_scale": 0.15,
        "color_strength": 0.5,
        "flip": not facts.is_text,
        "temperature": 0.13,
        "projection_dim": 128,
        "batch_size": batch_size,
        **_optimizer(settings, facts, batch_size),
        **_length(images_seen, facts.images, batch_size),
    }


def _for_amount(table: dict[int, _Choice], amount: float) -> _Choice:
    return next(choice for least, choice in table.items() if amount >= least)


def _work(settings: TrainSettings, facts: Facts) -> float:
    """What the budget allows or, with no budget, what the data deserves."""
    is_cpu = facts.device == "cpu"
    if settings.minutes:
        # Small steps gain less and less from each further core.
        cores = min(facts.threads, 2 * math.sqrt(facts.threads)) if is_cpu else _CORES_PER_GPU
        speed = _FLOAT32_SPEED if facts.precision == "32" else 1
        return settings.minutes * cores * speed * _WORK_PER_CORE_MINUTE
    if settings.epochs:
        return settings.epochs * facts.images
    if settings.steps:
        return settings.steps * (settings.batch_size or 64)
    pixels = facts.images * min(facts.image_size, _LARGEST_CPU_SIDE) ** 2
    return min(1.6 * pixels**0.7, _MOST_DEFAULT_WORK) * (1 if is_cpu else _CORES_PER_GPU / 2)


def _encoder_and_views(settings: TrainSettings, facts: Facts, work: float) -> dict[str, Any]:
    suits_resnet = settings.pretrained or (facts.device != "cpu" and facts.image_size > _LARGEST_CPU_SIDE)
    encoder = settings.encoder or ("resnet18" if suits_resnet else QUICKNET)
    chosen: dict[str, Any] = {"encoder": encoder, "image_size": facts.image_size}
    if encoder == QUICKNET and not facts.starts_from_weights:
        side = settings.image_size or _SMALLEST_SIDE
        chosen |= {"image_size": side, "encoder_options": _quicknet_options(settings, side, work)}
    views, view_size = _views(encoder, chosen["image_size"], is_pretrained=bool(settings.pretrained))
    return {**chosen, "views": settings.views or views, "view_size": settings.view_size or view_size}


def _views(encoder: Any, side: int, *, is_pretrained: bool) -> tuple[int, int]:
    """Their number and size. Small views teach most for their cost, but some models take one size only."""
    if not (isinstance(encoder, str) and _TAKES_ANY_SIZE.fullmatch(encoder)):
        return 2, side
    # A stock stem leaves nothing of a view that is much smaller than 64 px.
    views, least_side = (2, 64) if is_pretrained else (4, 16)
    return views, min(side, max(side // 2, least_side))


def _quicknet_options(settings: TrainSettings, side: int, work: float) -> dict[str, Any]:
    channels, width = _for_amount(_QUICKNETS, work)
    if settings.encoder_options.keys() & {"channels", "strides"}:
        return {"width": width}
    halvings = max(0, int(math.log2(side / _SMALLEST_SIDE)))
    return {"channels": [32] * halvings + channels, "strides": [2] * halvings + [2, 1, 2, 1, 1], "width": width}


def _optimizer(settings: TrainSettings, facts: Facts, batch_size: int) -> dict[str, Any]:
    name = (settings.optimizer or "muon").lower()
    if name not in _OPTIMIZERS and settings.lr is None:
        raise ValueError(f"the {name} optimizer has no default learning rate here, so it needs lr")
    lr, power, weight_decay = _OPTIMIZERS.get(name, (0.0, 0, 0.0))
    if facts.starts_from_weights:
        lr *= _PRETRAINED_RATE if settings.pretrained else _CONTINUED_RATE
    return {
        "optimizer": name,
        "lr": lr * (batch_size / 128) ** power,
        "weight_decay": weight_decay,
        "optimizer_options": {"momentum": 0.9} if name == "muon" else {},
        "warmup": 0.05,
    }


def _length(images_seen: float, images: int, batch_size: int) -> dict[str, int]:
    """Whole epochs, unless even one would take far too long."""
    steps, steps_per_epoch = images_seen / batch_size, images // batch_size
    if images > _MOST_DEFAULT_WORK and steps < steps_per_epoch:
        return {"steps": math.ceil(steps)}
    return {"epochs": min(math.ceil(steps / steps_per_epoch), _MOST_DEFAULT_EPOCHS)}
