"""Making a neighbour of an image by one large change. Which changes there are is a prior about its factors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mirepr.names import look_up
from mirepr.regularizers.perturbations import warp_about_subject

Change = Callable[[Tensor], Tensor]

_LARGEST_SHIFT = 0.4  # of half the side
_LARGEST_LOG_ZOOM = 0.35


def _amounts(images: Tensor) -> Tensor:
    return 2 * torch.rand(len(images), dtype=images.dtype, device=images.device) - 1


def _identity(images: Tensor) -> Tensor:
    return torch.eye(2, dtype=images.dtype, device=images.device).expand(len(images), 2, 2)


def _shift(images: Tensor, axis: int) -> Tensor:
    same = _identity(images)
    return warp_about_subject(images, same, _LARGEST_SHIFT * _amounts(images)[:, None] * same[:, axis])


def across(images: Tensor) -> Tensor:
    return _shift(images, 0)


def down(images: Tensor) -> Tensor:
    return _shift(images, 1)


def turn(images: Tensor) -> Tensor:
    angle = math.pi * _amounts(images)
    linear = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)
    return warp_about_subject(images, linear, images.new_zeros(len(images), 2))


def zoom(images: Tensor) -> Tensor:
    linear = (_LARGEST_LOG_ZOOM * _amounts(images)).exp()[:, None, None] * _identity(images)
    return warp_about_subject(images, linear, images.new_zeros(len(images), 2))


def hue(images: Tensor) -> Tensor:
    """Turns the hue of one region: the pixels whose colour is like that of a random one."""
    pixels = images.flatten(2)
    # Half of the picks favour unusual colours, or a small subject would seldom be chosen.
    unusual = (pixels - pixels.median(2, keepdim=True).values).abs().sum(1).square() + 1e-6
    chances = unusual.where(_amounts(images)[:, None] > 0, 1)
    picked = pixels.gather(2, torch.multinomial(chances, 1)[:, None].expand(-1, 3, -1))
    distance = (pixels - picked).square().sum(1, keepdim=True).sqrt()
    likeness = (1.25 - 1.5 * distance / distance.amax(2, keepdim=True).clamp(0.05, 0.6)).clamp(0, 1)
    angle, chroma = math.pi * _amounts(images)[:, None, None], picked - picked.mean(1, keepdim=True)
    turned = angle.cos() * chroma + angle.sin() * (chroma.roll(1, 1) - chroma.roll(-1, 1)) / math.sqrt(3)
    return (pixels + likeness * (turned - chroma)).view_as(images)


_NAMED: dict[str, list[Change]] = {
    "shift": [across, down],
    "across": [across],
    "down": [down],
    "turn": [turn],
    "zoom": [zoom],
    "hue": [hue, hue],  # an image has several regions, so it is drawn twice as often
}


class OneChange:
    """Gives each image of a batch one large change, drawn at random, as neighbours for `SparseChangeLoss`.

    Args:
        changes: Names from "shift" (which is "across" and "down"), "turn", "zoom" and "hue", or your own functions
            from a batch of floats to a randomly changed batch.

    >>> OneChange(["shift", "zoom", lambda images: 1 - images])(torch.rand(8, 1, 16, 16)).shape
    torch.Size([8, 1, 16, 16])
    """

    def __init__(self, changes: Sequence[Any] = ("shift", "turn", "zoom")) -> None:
        if not changes:
            raise ValueError("changes must name at least one change")
        groups = [[each] if callable(each) else _NAMED[look_up(each, _NAMED, "change")] for each in changes]
        self.changes: list[Change] = [change for group in groups for change in group]

    def check(self, batch: Tensor) -> None:
        """Refuse data that one of the changes cannot take."""
        for change in self.changes:
            if change in (across, down, turn, zoom, hue) and (batch.ndim != 4 or batch.shape[2] < 2):
                raise ValueError(f"the change {change.__name__} is for images: give pairs, or functions of your own")
            if change is hue and batch.shape[1] != 3:
                raise ValueError(f"the change hue takes images of three bands, and these have {batch.shape[1]}")
            if not isinstance(changed := change(batch.clone()), Tensor) or changed.shape != batch.shape:
                raise ValueError(f"a change must return a tensor of the batch's shape, {tuple(batch.shape)}")

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        kinds, changed = torch.randint(len(self.changes), (len(images),)), torch.empty_like(images)
        with torch.autocast(images.device.type, enabled=False):
            for kind, change in enumerate(self.changes):
                if len(rows := (kinds == kind).nonzero()[:, 0]):
                    changed[rows] = change(images[rows])
        return changed
