"""Representation learning with mutual information.

Names load when they are first used, so importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mirepr.evaluation import embed
    from mirepr.losses import (
        DRFCLoss,
        GradientCache,
        InfoNCELoss,
        JSLoss,
        PairLoss,
        PCCLoss,
        RJELoss,
        create_loss,
        list_losses,
    )
    from mirepr.models import create_encoder, load_encoder
    from mirepr.pairs.critics import BilinearCritic, ConcatCritic, DotCritic, LearnedCosineCritic, SeparableCritic
    from mirepr.training.api import train

__version__ = "0.1.0"
__all__ = [
    "BilinearCritic",
    "ConcatCritic",
    "DRFCLoss",
    "DotCritic",
    "GradientCache",
    "InfoNCELoss",
    "JSLoss",
    "LearnedCosineCritic",
    "PCCLoss",
    "PairLoss",
    "RJELoss",
    "SeparableCritic",
    "create_encoder",
    "create_loss",
    "embed",
    "list_losses",
    "load_encoder",
    "train",
]

_HOMES = {"create_encoder": "models", "load_encoder": "models", "embed": "evaluation", "train": "training.api"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mirepr' has no attribute {name!r}")
    home = _HOMES.get(name, "pairs.critics" if name.endswith("Critic") else "losses")
    globals()[name] = getattr(importlib.import_module(f"mirepr.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
