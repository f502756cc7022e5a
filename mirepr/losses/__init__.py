"""The losses as modules, their factory, and the gradient cache."""

from mirepr.losses.base import PairLoss
from mirepr.losses.catalog import (
    DRFCLoss,
    DVLoss,
    InfoNCELoss,
    JSLoss,
    PCCLoss,
    RJELoss,
    RPCLoss,
    create_loss,
    list_losses,
)
from mirepr.losses.gradient_cache import GradientCache
from mirepr.pairs.critics import BilinearCritic, ConcatCritic, DotCritic, LearnedCosineCritic, SeparableCritic

__all__ = [
    "BilinearCritic",
    "ConcatCritic",
    "DRFCLoss",
    "DVLoss",
    "DotCritic",
    "GradientCache",
    "InfoNCELoss",
    "JSLoss",
    "LearnedCosineCritic",
    "PCCLoss",
    "PairLoss",
    "RJELoss",
    "RPCLoss",
    "SeparableCritic",
    "create_loss",
    "list_losses",
]
