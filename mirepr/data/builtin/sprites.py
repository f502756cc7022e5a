"""Sprites that the library draws itself. They have dSprites' five factors, and are not dSprites."""

import math

import numpy as np
import torch

SIDE = 32
SIZES = {"shape": 3, "scale": 6, "orientation": 40, "x": 32, "y": 32}


def draw_sprites(count: int = 20_000) -> dict[str, np.ndarray]:
    """Squares, ellipses and triangles, the same on every call, as "images", "factors" and "factor_names"."""
    factors = np.random.default_rng(0).integers(list(SIZES.values()), size=(count, len(SIZES)))
    shape, scale, angle, x, y = torch.from_numpy(factors).float().T[:, :, None, None]
    radius, angle = 5 * (0.5 + scale / 10), angle * (2 * math.pi / SIZES["orientation"])
    pixels = torch.arange(SIDE) + 0.5
    across, down = (pixels - 8 - 16 * x / 31) / radius, (pixels[:, None] - 8 - 16 * y / 31) / radius
    u, v = across * angle.cos() - down * angle.sin(), across * angle.sin() + down * angle.cos()
    square, ellipse = torch.maximum(u.abs(), v.abs()) - 1, ((u / 1.3).hypot(v / 0.75) - 1) * 0.9
    triangle = torch.maximum(v, u.abs() * math.sqrt(3) / 2 - v / 2) - 0.65
    distance = torch.where(shape == 0, square, torch.where(shape == 1, ellipse, triangle))
    images = ((0.5 - distance * radius).clamp(0, 1) * 255).round().byte()
    return {"images": images.numpy(), "factors": factors, "factor_names": np.array(list(SIZES))}
