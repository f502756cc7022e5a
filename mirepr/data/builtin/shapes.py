"""The built-in data: ten kinds of shape that the library draws itself.

Colour, place, size and angle are random, and dominate the pixels. So an untrained encoder does poorly,
and one that has learned to ignore them does well.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

SIDE = 24


def _box(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(x.abs(), y.abs())


def _wave(x: Tensor, period: float) -> Tensor:
    return (x * (2 * math.pi / period)).cos() * period / (2 * math.pi)


# Each gives about the distance to its shape's edge, negative inside, for a shape of radius 1.
_SHAPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "checks": lambda x, y: torch.maximum(_box(x, y) - 1, 8 * _wave(x + 0.25, 1) * _wave(y + 0.25, 1)),
    "cross": lambda x, y: torch.maximum(_box(x, y) - 1, torch.minimum(x.abs(), y.abs()) - 0.22),
    "disc": lambda x, y: x.hypot(y) - 0.95,
    "dots": lambda x, y: (x.abs() - 0.6).hypot(y.abs() - 0.6) - 0.33,
    "frame": lambda x, y: (_box(x, y) - 0.8).abs() - 0.15,
    "ring": lambda x, y: (x.hypot(y) - 0.8).abs() - 0.18,
    "saltire": lambda x, y: torch.maximum(x.hypot(y) - 1.2, (x.abs() - y.abs()).abs() / 1.41 - 0.18),
    "stripes": lambda x, y: torch.maximum(_box(x, y) - 1, -_wave(y, 0.8)),
    "bars": lambda x, y: torch.maximum(_box(x, y) - 1, -_wave(x, 0.8)),
    "triangle": lambda x, y: torch.maximum(y - 0.8, (1.8 * x.abs() - y - 1) / 2.06),
}


def draw_shapes(train: int = 4000, test: int = 1000) -> dict[str, np.ndarray]:
    """The same images on every call, as arrays named x_train, y_train, x_test and y_test."""
    count = train + test
    generator = torch.Generator().manual_seed(0)

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return torch.empty(count, channels, 1, 1).uniform_(low, high, generator=generator)

    pixels = torch.arange(SIDE) - (SIDE - 1) / 2
    across, down = pixels - uniform(-3, 3), pixels[:, None] - uniform(-3, 3)
    radius, angle = uniform(6, 9), uniform(-0.25, 0.25)
    x = (across * angle.cos() + down * angle.sin()) / radius
    y = (down * angle.cos() - across * angle.sin()) / radius
    distance = torch.empty_like(x)
    for index, shape in enumerate(_SHAPES.values()):
        rows = slice(index, None, len(_SHAPES))
        distance[rows] = shape(x[rows], y[rows])

    coverage = (0.5 - distance * radius).clamp(0, 1)
    clean = torch.lerp(uniform(0, 0.55, 3), uniform(0.45, 1, 3), coverage)
    images = (clean + 0.04 * torch.randn(clean.shape, generator=generator)).clamp(0, 1).numpy()
    labels = np.resize(list(_SHAPES), count)
    return {"x_train": images[:train], "y_train": labels[:train], "x_test": images[train:], "y_test": labels[train:]}
