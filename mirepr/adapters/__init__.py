"""The losses under each host library's calling convention. None of them imports its host.

lightly and solo-learn need no adapter: they call a loss as mirepr does.
"""

from mirepr.adapters.metric_learning import MetricLearningLoss
from mirepr.adapters.open_clip import OpenClipLoss
from mirepr.adapters.sentence_transformers import SentenceTransformersLoss

__all__ = ["MetricLearningLoss", "OpenClipLoss", "SentenceTransformersLoss"]
