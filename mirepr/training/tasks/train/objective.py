"""The loss of a run, whether it is named or is the caller's own."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mirepr.losses import create_loss
from mirepr.training.tasks.train.settings import TrainSettings


def build_loss(settings: TrainSettings) -> Any:
    if isinstance(settings.loss, str):
        options = {"temperature": settings.temperature, "gather_distributed": True, **settings.loss_options}
        try:
            return create_loss(settings.loss, **options)
        except TypeError as error:
            raise TypeError(f"the {settings.loss} loss does not take these options: {error}") from error
    if inspect.isclass(settings.loss):
        raise TypeError(f"loss must be an instance, such as {settings.loss.__name__}(), and not the class")
    if settings.given & {"temperature", "loss_options"}:
        raise ValueError("temperature and loss_options belong to a named loss; set them on your own loss instead")
    if settings.supervised and not _accepts(settings.loss, 2, labels=None):
        raise TypeError("supervised training calls loss(*views, labels=labels), and this loss does not take labels")
    return settings.loss


def takes_all_views(loss: Any) -> bool:
    """Many losses take exactly two views, and some have a third argument that is not a view."""
    return _accepts(loss, 64)


def _accepts(loss: Any, views: int, **named: Any) -> bool:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(*[None] * views, **named)
    except TypeError:
        return False
    return True


def loss_of_views(loss: Any, views: Sequence[Tensor], *, all_at_once: bool, **named: Any) -> Tensor:
    """The loss of all the views or, for a loss of two, its mean over every two of them."""
    values = [loss(*group, **named) for group in ([views] if all_at_once else itertools.combinations(views, 2))]
    if not (isinstance(values[0], Tensor) and values[0].numel() == 1):
        found = f"shape {tuple(values[0].shape)}" if isinstance(values[0], Tensor) else type(values[0]).__name__
        raise TypeError(f"the loss must return a scalar tensor, got {found}")
    return torch.stack(values).mean()
