"""Scoring representations."""

from mirepr.evaluation.embedding import embed
from mirepr.evaluation.knn import knn_probe
from mirepr.evaluation.linear import linear_probe
from mirepr.evaluation.probing import ProbeResult

__all__ = ["ProbeResult", "embed", "knn_probe", "linear_probe"]
