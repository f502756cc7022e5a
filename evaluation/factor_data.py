"""Images with known factors, alone or with true neighbours: dSprites, dSprites in colour, and simple 3-D scenes."""

import colorsys
import functools
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

from mirepr.data import load_factored

COUNT = 20_000
HUES = 8


def colours(saturation, value):
    return torch.tensor([colorsys.hsv_to_rgb(hue / HUES, saturation, value) for hue in range(HUES)])


@functools.cache
def sprite_grid(path):
    """The real sprites at 32 px, indexed by their five factors. The file must hold a full grid of them."""
    data = load_factored(path)
    sizes = data.factors.max(0) + 1
    if len(data.images) != sizes.prod():
        raise ValueError(f"{path} does not hold every combination of its factors")
    return data.images[np.lexsort(data.factors.T[::-1])].unflatten(0, sizes.tolist()), data.factor_names


def sprites(path):
    grid, names = sprite_grid(path)
    return names, grid.shape[:5], lambda factors: grid[tuple(factors.T)] / 255


def coloured(path):
    """Each sprite in one of eight hues, on a ground of one of eight darker ones."""
    names, sizes, draw_white = sprites(path)

    def draw(factors):
        mask = draw_white(factors[:, :5])
        sprite, ground = colours(0.8, 1)[factors[:, 5]], colours(0.7, 0.45)[factors[:, 6]]
        return mask * sprite[:, :, None, None] + (1 - mask) * ground[:, :, None, None]

    return [*names, "sprite hue", "ground hue"], (*sizes, HUES, HUES), draw


def scenes(_=None):
    """A lit cube, sphere or cylinder on a floor before two walls, seen from a camera that circles it."""
    sizes = (3, 6, 10)
    layers = torch.stack([_render(*each) for each in itertools.product(*map(range, sizes))]).unflatten(0, sizes)
    paints = colours(0.9, 1), colours(0.6, 0.9), colours(0.6, 0.9)

    def draw(factors):
        paint = torch.stack([each[hue] for each, hue in zip(paints, factors[:, 3:].T, strict=True)], dim=1)
        return torch.einsum("nlhw,nlc->nchw", layers[tuple(factors[:, :3].T)], paint)

    return ["shape", "size", "viewpoint", "object hue", "floor hue", "wall hue"], (*sizes, HUES, HUES, HUES), draw


def _render(shape, size, viewpoint, side=64):
    """How brightly each pixel shows the object, the floor and the walls, by marching rays to the nearest surface."""
    radius, angle = 0.6 + 0.1 * size, math.radians(15 + 60 * viewpoint / 9)

    def distances(points):
        local = points - torch.tensor([0, radius, 0])
        cube, sphere = local.abs().amax(-1), local.norm(dim=-1)
        cylinder = torch.maximum(local[..., ::2].norm(dim=-1), local[..., 1].abs())
        walls = points[..., ::2].amin(-1) + 3
        return torch.stack([(cube, sphere, cylinder)[shape] - radius, points[..., 1], walls], dim=-1)

    eye = torch.tensor([5.5 * math.sin(angle), 2.2, 5.5 * math.cos(angle)])
    ahead = F.normalize(torch.tensor([0, 0.9, 0]) - eye, dim=0)
    right = F.normalize(torch.linalg.cross(ahead, torch.tensor([0.0, 1, 0])), dim=0)
    offsets = torch.linspace(-0.42, 0.42, side)
    rays = F.normalize(
        ahead + offsets[:, None] * right + offsets[:, None, None] * torch.linalg.cross(ahead, right), dim=-1
    )
    points = eye.expand_as(rays)
    for _ in range(60):
        points = points + rays * distances(points).amin(-1, keepdim=True)
    nearest, surface = distances(points).min(-1)
    slopes = torch.stack([distances(points + 0.01 * axis).amin(-1) - nearest for axis in torch.eye(3)], dim=-1)
    light = F.normalize(slopes, dim=-1) @ F.normalize(torch.tensor([0.35, 0.75, 0.6]), dim=0)
    return F.avg_pool2d(F.one_hot(surface, 3).permute(2, 0, 1) * (0.35 + 0.65 * light.clamp_min(0)), 2)


DATA_SETS = {"dsprites": sprites, "coloured": coloured, "scenes": scenes}


def draw_data(name, path, *, with_neighbours, count=COUNT):
    """What `disentangle` takes. A true neighbour has one or two of the factors drawn again."""
    names, sizes, draw = DATA_SETS[name](path)
    random, pairs = np.random.default_rng(0), {}
    factors = random.integers(sizes, size=(count, len(sizes)))
    if with_neighbours:
        is_changed = random.random(factors.shape).argsort(1) < random.integers(1, 3, size=(count, 1))
        factors = np.concatenate([factors, np.where(is_changed, random.integers(sizes, size=factors.shape), factors)])
        pairs = {"pairs": np.arange(2 * count).reshape(2, count).T}
    images = torch.cat([draw(part).mul(255).round().byte() for part in torch.from_numpy(factors).split(2000)])
    return {"images": images.numpy(), "factors": factors, "factor_names": np.array(names), **pairs}
