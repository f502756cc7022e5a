"""The losses as modules, their factory, and the gradient cache."""

from mirepr.losses.base import PairLoss
from mirepr.losses.catalog import DRFCLoss, InfoNCELoss, JSLoss, PCCLoss, RJELoss, create_loss, list_losses
from mirepr.losses.gradient_cache import GradientCache

__all__ = [
    "DRFCLoss",
    "GradientCache",
    "InfoNCELoss",
    "JSLoss",
    "PCCLoss",
    "PairLoss",
    "RJELoss",
    "create_loss",
    "list_losses",
]
