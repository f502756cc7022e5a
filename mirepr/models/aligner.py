"""Two towers that embed paired features in one space, and score a pair by its pointwise mutual information."""

import os
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirepr.arrays import as_features
from mirepr.data.tables.reading import Table
from mirepr.models.calibration import Calibration
from mirepr.models.storage import load_module, save_module

_ROWS_AT_ONCE = 8192
# A standardised column's SD is within this factor of 1.
_MAX_SPREAD = 3


class Tower(nn.Module):
    """An MLP and a linear map, added, on standardised features, to which training adds noise."""

    mean: Tensor
    gain: Tensor

    def __init__(self, features: int, *, hidden: int, depth: int, dim: int, dropout: float, noise: float) -> None:
        super().__init__()
        self.noise = noise
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("gain", torch.ones(features))
        widths = [features, *[hidden] * depth]
        blocks = [(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(dropout)) for width in widths[:-1]]
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(widths[-1], dim))
        self.shortcut = nn.Linear(features, dim, bias=False)

    def fit_standardisation(self, rows: np.ndarray) -> None:
        mean, std = rows.mean(0, dtype=np.float64), rows.std(0, dtype=np.float64)
        self.mean.copy_(torch.from_numpy(mean))
        varies = rows.min(0) < rows.max(0)
        # Columns in one unit share a scale, since their spreads say something. Others are brought near it.
        divisors = np.clip(np.median(std[varies]) if varies.any() else 1, std / _MAX_SPREAD, std * _MAX_SPREAD)
        # A column that never varied has taught the tower nothing, so it is left out for new rows too.
        self.gain.copy_(torch.from_numpy(1 / np.where(varies, divisors, np.inf)))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) * self.gain
        if self.training:
            x = x + self.noise * torch.randn_like(x)
        return self.layers(x) + self.shortcut(x)


class Aligner(nn.Module):
    """What `align` trains. Its methods take arrays or tensors of raw features, and return arrays.

    Attributes:
        columns: The names of each side's features, if it was trained from files that had them.
        pmi_of_cosine: Turns inner products of embeddings, such as an index's scores, into PMI.
    """

    def __init__(self, widths: list[int], columns: list[list[str] | None], **tower: Any) -> None:
        super().__init__()
        self.recipe, self.columns = {"widths": widths, "columns": columns, **tower}, columns
        self.towers = nn.ModuleList(Tower(width, **tower) for width in widths)
        self.pmi_of_cosine = Calibration()

    def embed_a(self, a: Any) -> np.ndarray:
        """Unit rows, whose inner products with those of `embed_b` rank pairs as `pmi` does."""
        return self._embed(a, 0)

    def embed_b(self, b: Any) -> np.ndarray:
        return self._embed(b, 1)

    def embed_table(self, table: Table, side: int) -> np.ndarray:
        """Side a is 0, and b is 1. Named columns may come in any order, among others."""
        return self._embed(table.features_named(self.columns[side]), side)

    def pmi(self, a: Any, b: Any) -> np.ndarray:
        """log p(a, b) / (p(a)·p(b)) in nats, for row i of `a` with row i of `b`. One row pairs with all."""
        x, y = self.embed_a(a), self.embed_b(b)
        if len(x) != len(y) and 1 not in (len(x), len(y)):
            raise ValueError(f"a and b must have equal numbers of rows, or one, got {len(x)} and {len(y)}")
        return self.pmi_of_cosine((x * y).sum(1))

    def save(self, path: str | os.PathLike[str]) -> None:
        save_module(self, "aligner", self.recipe, path)

    @torch.no_grad()
    def _embed(self, values: Any, side: int) -> np.ndarray:
        rows, tower, width = as_features(values, "ab"[side]), self.towers[side], self.recipe["widths"][side]
        if rows.shape[1] != width:
            raise ValueError(f"side {'ab'[side]} was trained on {width} features, got shape {rows.shape}")
        was_training = tower.training
        tower.eval()
        chunks = (
            torch.tensor(rows[i : i + _ROWS_AT_ONCE], device=self.pmi_of_cosine.values.device)
            for i in range(0, len(rows), _ROWS_AT_ONCE)
        )
        embedded = torch.cat([F.normalize(tower(chunk).float()).cpu() for chunk in chunks])
        tower.train(was_training)
        return embedded.numpy()


def load_aligner(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Aligner:
    """The towers in a folder that `align` wrote, or in its safetensors file."""
    return load_module(path, "aligner", lambda recipe: Aligner(**recipe)).to(device)
