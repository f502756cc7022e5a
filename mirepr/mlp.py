"""The multi-layer perceptron that critics, regularizers, estimators and towers are built from."""

from collections.abc import Callable
from itertools import pairwise

from torch import nn


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.SiLU, dropout: float | None = None) -> nn.Sequential:
    """Linear layers from each width to the next, with the activation, and any dropout, between them.

    >>> [type(layer).__name__ for layer in mlp(8, 32, 1)]
    ['Linear', 'SiLU', 'Linear']
    """
    layers = nn.Sequential()
    for before, after in pairwise(widths):
        if layers:
            layers.append(activation())
            if dropout is not None:
                layers.append(nn.Dropout(dropout))
        layers.append(nn.Linear(before, after))
    return layers
