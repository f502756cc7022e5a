"""Regularizers to add to any encoder. Like the losses, they import torch alone."""

from mirepr.regularizers.changes import OneChange
from mirepr.regularizers.infomax import Constraint, InfoMaxTCLoss
from mirepr.regularizers.likelihood import AdversarialLoss, BarberAgakovLoss, CLUBLoss, reverse_gradient
from mirepr.regularizers.perturbations import AffineWarp, PixelNoise
from mirepr.regularizers.posteriors import (
    MarginalLowerBound,
    batch_lower_bound,
    bottleneck_penalty,
    leave_one_out_upper_bound,
    smoothness_penalty,
    total_correlation_bound,
)
from mirepr.regularizers.sparse_change import SparseChangeLoss
from mirepr.regularizers.total_correlation import TotalCorrelationLoss

__all__ = [
    "AdversarialLoss",
    "AffineWarp",
    "BarberAgakovLoss",
    "CLUBLoss",
    "Constraint",
    "InfoMaxTCLoss",
    "MarginalLowerBound",
    "OneChange",
    "PixelNoise",
    "SparseChangeLoss",
    "TotalCorrelationLoss",
    "batch_lower_bound",
    "bottleneck_penalty",
    "leave_one_out_upper_bound",
    "reverse_gradient",
    "smoothness_penalty",
    "total_correlation_bound",
]
