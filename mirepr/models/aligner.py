"""Two towers that embed paired features in one space, and score a pair by its pointwise mutual information."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirepr.arrays import as_features
from mirepr.data.tables.joining import join
from mirepr.data.tables.reading import as_table
from mirepr.data.tables.table import Table
from mirepr.mlp import mlp
from mirepr.models.calibration import Calibration
from mirepr.models.mixture import Mixture
from mirepr.models.modules import evaluating
from mirepr.models.storage import load_module, save_module
from mirepr.provenance import Maker, check_same_maker

TUNED_ENCODERS_FILE = "encoders.safetensors"
_ROWS_AT_ONCE = 8192
# A standardised column's SD is within this factor of 1.
MAX_SPREAD = 3.0
# A column whose SD is below this share of the usual one is rounding noise, as a network's dead units give.
_DEAD_SHARE = 1e-20


def standardisation(rows: np.ndarray, spread: float | None = MAX_SPREAD) -> tuple[Tensor, Tensor]:
    """The mean, and the gain that brings each column's SD within a factor of `spread` of 1, if that is given."""
    mean, std = rows.mean(0, dtype=np.float64), rows.std(0, dtype=np.float64)
    varies = rows.min(0) < rows.max(0)
    usual = np.median(std[varies]) if varies.any() else 1
    varies &= std > _DEAD_SHARE * usual
    # Columns in one unit share a scale, since their spreads say something. Others are brought near it.
    divisors = usual if spread is None else np.clip(usual, std / spread, std * spread)
    # A column that never varied has taught the model nothing, so it is left out for new rows too.
    return torch.from_numpy(mean).float(), torch.from_numpy(1 / np.where(varies, divisors, np.inf)).float()


class Tower(nn.Module):
    """An MLP and a linear map, added, on standardised features, to which training adds noise."""

    mean: Tensor
    gain: Tensor

    def __init__(self, features: int, *, hidden: int, depth: int, dim: int, dropout: float, noise: float) -> None:
        super().__init__()
        self.noise = noise
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("gain", torch.ones(features))
        self.layers = mlp(features, *[hidden] * depth, dim, activation=nn.GELU, dropout=dropout)
        self.shortcut = nn.Linear(features, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) * self.gain
        if self.training:
            x = x + self.noise * torch.randn_like(x)
        return self.layers(x) + self.shortcut(x)


class Side(nn.Module):
    """One side of an aligner, from a tensor of features to unit rows. It shares the aligner's weights."""

    def __init__(self, tower: nn.Module, mixture: nn.Module | None) -> None:
        super().__init__()
        self.tower, self.mixture = tower, mixture

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return F.normalize(self.tower(x)) if self.mixture is None else self.mixture(x, self.tower)


class Aligner(nn.Module):
    """What `align` trains. Its methods take raw features, as arrays, tensors, data frames or files, and return arrays.

    Named columns may come in any order, among others. Features that another model made are refused.

    Attributes:
        columns: The names of each side's features, if it was trained on tables that had them.
        input_makers: The model that made each side's features, where that is known.
        reads: What each side's encoder reads, "image" or "text", if `align` ran the encoders itself.
        is_fine_tuned: Whether it trained them too, so that their weights lie beside the aligner's.
        trained_on: If it ran them, the digests of its training and validation images, as signed integers.
        pmi_of_cosine: Turns inner products of embeddings, such as an index's scores, into PMI.
    """

    towers: Any  # a ModuleList of two `Tower`
    mixtures: Any  # and one of two `Mixture`, or none
    trained_on: Tensor | None

    def __init__(
        self,
        widths: list[int],
        columns: list[list[str] | None],
        *,
        made_by: list[dict[str, Any] | None] | None = None,
        reads: list[str] | None = None,
        is_fine_tuned: bool = False,
        mixtures: list[dict[str, Any]] | None = None,
        known_images: int = 0,
        **tower: Any,
    ) -> None:
        super().__init__()
        self.widths, self.columns, self._tower = widths, columns, tower
        self.input_makers = [None if maker is None else Maker(**maker) for maker in made_by or (None, None)]
        self.reads, self.is_fine_tuned = reads, is_fine_tuned
        self.towers = nn.ModuleList(Tower(width, **tower) for width in widths)
        self.mixtures = nn.ModuleList(Mixture(side, **recipe) for side, recipe in enumerate(mixtures or ()))
        self.pmi_of_cosine = Calibration()
        self.register_buffer("trained_on", torch.zeros(known_images, dtype=torch.int64) if known_images else None)

    @property
    def recipe(self) -> dict[str, Any]:
        """The arguments that build it again."""
        optional = {
            "made_by": any(self.input_makers) and [maker and asdict(maker) for maker in self.input_makers],
            "reads": self.reads,
            "is_fine_tuned": self.is_fine_tuned,
            "known_images": self.trained_on is not None and len(self.trained_on),
            "mixtures": [mixture.recipe for mixture in self.mixtures],
        }
        used = {name: value for name, value in optional.items() if value}
        return {"widths": self.widths, "columns": self.columns, **self._tower, **used}

    def side(self, side: int) -> Side:
        """Side a is 0, and b is 1."""
        return Side(self.towers[side], self.mixtures[side] if self.mixtures else None)

    def embed_a(self, a: Any) -> np.ndarray:
        """Unit rows, whose inner products with those of `embed_b` rank pairs as `pmi` does."""
        return self.embed_table(as_table(a, "a"), 0)

    def embed_b(self, b: Any) -> np.ndarray:
        """Unit rows for side b."""
        return self.embed_table(as_table(b, "b"), 1)

    def embed_table(self, table: Table, side: int) -> np.ndarray:
        """Unit rows for a table of side a, which is 0, or of side b, which is 1."""
        name, width, model = "ab"[side], self.widths[side], self.side(side)
        check_same_maker({table.source: table.made_by, f"the aligner's side {name}": self.input_makers[side]})
        rows = as_features(table.features_named(self.columns[side]), table.source)
        if rows.shape[1] != width:
            raise ValueError(f"side {name} was trained on {width} features, got shape {rows.shape}")
        device = self.pmi_of_cosine.values.device
        chunks = (torch.tensor(rows[i : i + _ROWS_AT_ONCE], device=device) for i in range(0, len(rows), _ROWS_AT_ONCE))
        with evaluating(model):
            return torch.cat([model(chunk).cpu() for chunk in chunks]).numpy()

    def pmi(self, a: Any, b: Any) -> np.ndarray:
        """log p(a, b) / (p(a)·p(b)) in nats, for row i of `a` with row i of `b`. One row pairs with all.

        Tables that share a key are joined by it, as they are for `align`.
        """
        first, second = as_table(a, "a"), as_table(b, "b")
        x, y = self.embed_table(first, 0), self.embed_table(second, 1)
        if 1 not in (len(x), len(y)):
            joined = join(first, second)
            x, y = x[joined.rows_a], y[joined.rows_b]
        return self.pmi_of_cosine((x * y).sum(1))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `load_aligner` reads."""
        save_module(self, "aligner", self.recipe, path)


def load_aligner(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Aligner:
    """The model of a run of `align`, which takes features. For images and text, give the run to `load_model`.

    Args:
        path: The run's folder, or its aligner.safetensors.
        device: Where it computes. Its results are arrays wherever that is.

    >>> import tempfile, mirepr
    >>> a = np.random.default_rng(0).normal(size=(60, 3))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     model = load_aligner(mirepr.align(a, -a, out=folder, epochs=1, hidden=8, progress=False))
    >>> int(model.pmi(a[:1], -a).argmax())
    0
    """
    return load_module(path, "aligner", lambda recipe: Aligner(**recipe)).to(device)
