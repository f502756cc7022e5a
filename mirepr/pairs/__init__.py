"""The pair engine: scores of all pairs in a batch, served as sums in linear memory.

It knows masks, precision, tiles and ranks, so that objectives need not.
"""

from mirepr.pairs.kernels import log_sigmoid, softplus
from mirepr.pairs.sets import Number, Pairs, log

__all__ = ["Number", "Pairs", "log", "log_sigmoid", "softplus"]
