"""The losses as modules, their factory, and the gradient cache."""

from mirepr.losses.base import PairLoss
from mirepr.losses.catalog import (
    DCLLoss,
    DRFCLoss,
    DVLoss,
    InfoNCELoss,
    JSLoss,
    PCCLoss,
    RJELoss,
    RPCLoss,
    SupConLoss,
    create_loss,
    list_losses,
)
from mirepr.losses.gradient_cache import GradientCache
from mirepr.pairs.critics import BilinearCritic, ConcatCritic, DotCritic, LearnedCosineCritic, SeparableCritic

__all__ = [
    "BilinearCritic",
    "ConcatCritic",
    "DCLLoss",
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
    "SupConLoss",
    "create_loss",
    "list_losses",
]
