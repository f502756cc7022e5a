"""One side of an aligner's last step: several models' embeddings in one unit row, corrected for hubs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirepr.models.closed_form import ClosedForm

HUBNESS_COLUMNS = 4
# A row's correction is at most this, up or down.
_MAX_BIAS = 0.25


class Mixture(nn.Module):
    """The inner product of two sides' rows is a weighted mean of the models' cosines, less a bias for each row.

    A hub is a row that scores well against everything. Its bias is `hubness` times the soft maximum of its scores
    against the other side's training rows. At 0.5, that is the first step of Sinkhorn's scaling, which turns scores
    into a density ratio: its mean over either side is 1.

    Args:
        side: 0 or 1.
        forms: The shape of each closed form.
        has_tower: Whether the trained tower is mixed in, before the closed forms.
        projection: The shape of a map to fewer columns, which is empty if there is none.
        references: The shape of the other side's training rows, which is empty with no correction for hubs.
    """

    shares: Tensor
    projection: Tensor
    references: Tensor
    sharpness: Tensor
    usual_score: Tensor

    def __init__(
        self,
        side: int,
        *,
        forms: list[list[int]],
        has_tower: bool,
        hubness: float,
        projection: Any = (0, 0),
        references: Any = (0, 0),
    ) -> None:
        super().__init__()
        self.side, self.has_tower, self.hubness = side, has_tower, hubness
        self.forms = nn.ModuleList(ClosedForm(*shape) for shape in forms)
        self.register_buffer("shares", torch.ones(has_tower + len(forms)))
        self.register_buffer("projection", torch.zeros(projection))
        self.register_buffer("references", torch.zeros(references))
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("usual_score", torch.zeros(()))

    @property
    def recipe(self) -> dict[str, Any]:
        shapes = {"projection": self.projection.shape, "references": self.references.shape}
        forms = [form.shape for form in self.forms]
        return {"forms": forms, "has_tower": self.has_tower, "hubness": self.hubness, **shapes}

    def mixed(self, x: Tensor, tower: nn.Module) -> Tensor:
        """Unit rows, before the correction for hubs."""
        models = [tower, *self.forms] if self.has_tower else self.forms
        parts = [F.normalize(model(x)) * share.sqrt() for model, share in zip(models, self.shares, strict=True)]
        rows = torch.cat(parts, dim=1)
        return F.normalize(rows @ self.projection if len(self.projection) else rows)

    def take_hub_settings(self, other: Any) -> None:
        self.hubness, self.sharpness, self.usual_score = other.hubness, other.sharpness, other.usual_score

    def hub_scores(self, mixed: Tensor) -> Tensor:
        """The best score is left out, since a training row would meet its own partner."""
        scores = mixed @ self.references.T * self.sharpness
        scores = scores.scatter(1, scores.argmax(1, keepdim=True), -2 * self.sharpness.expand(len(scores), 1))
        return (scores.logsumexp(1) - math.log(len(self.references))) / self.sharpness

    def forward(self, x: Tensor, tower: nn.Module) -> Tensor:
        rows = self.mixed(x, tower)
        if not len(self.references):
            return rows
        bias = (self.hubness * (self.usual_score - self.hub_scores(rows)) / _MAX_BIAS).clamp(-1, 1)
        # Each side's bias meets the other's column of ones. The filler meets zeros, and gives all rows one length.
        own = torch.stack([bias, (1 - bias.square()).sqrt()], dim=1)
        other = own.new_tensor([1, 0]).expand_as(own)
        columns = torch.cat([own, other] if self.side == 0 else [other, own], dim=1)
        return F.normalize(torch.cat([rows, columns * _MAX_BIAS**0.5], dim=1))
