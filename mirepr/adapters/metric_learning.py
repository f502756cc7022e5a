"""For pytorch-metric-learning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mirepr.losses import create_loss
from mirepr.losses.calls import Call
from mirepr.losses.catalog import loss_name
from mirepr.losses.inputs import Keys, keys_as_tensor
from mirepr.pairs.distributed import is_distributed

HOST_TEMPERATURE = 0.07


class MetricLearningLoss(nn.Module):
    """Takes the place of pytorch-metric-learning's `NTXentLoss` ("infonce") or `SupConLoss` ("supcon").

    Args:
        name: One of `list_losses`.
        temperature: As in the host, the default is 0.1 for "supcon", and 0.07 for the rest.
        memory_bank_size: Rows to keep from this batch and earlier ones, as the host's `CrossBatchMemory` does.
        options: Further arguments of that loss's class. As in the host, `weighting` is "pair" except for "supcon".

    >>> MetricLearningLoss("supcon", temperature=1.0)(torch.eye(3), torch.tensor([0, 0, 1]))
    tensor(0.6931)
    """

    def __init__(
        self,
        name: str = "infonce",
        *,
        temperature: float | None = None,
        memory_bank_size: int | Sequence[int] = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        self._is_supcon = loss_name(name) == "supcon"
        if not self._is_supcon:
            options.setdefault("weighting", "pair")
            if temperature is None and options.get("critic") is None:
                temperature = HOST_TEMPERATURE
        self.loss = create_loss(name, temperature=temperature, memory_bank_size=memory_bank_size, **options)

    def forward(
        self,
        embeddings: Tensor,
        labels: Keys = None,
        indices_tuple: Sequence[Tensor] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Keys = None,
    ) -> Tensor:
        """The loss on every pair that the labels give, or on those of a miner's `indices_tuple`."""
        if indices_tuple is not None:
            return self._on_listed_pairs(embeddings, embeddings if ref_emb is None else ref_emb, indices_tuple)
        if labels is None or (ref_emb is None) != (ref_labels is None):
            raise ValueError("MetricLearningLoss needs labels, and ref_labels together with ref_emb")
        # The host leaves a row's pair with itself out whenever the two label tensors are one object.
        if ref_emb is None or (ref_emb is embeddings and ref_labels is labels):
            return self.loss(embeddings, labels=_as_integers(labels))
        return self.loss.one_way(
            embeddings, ref_emb, labels=_as_integers(labels), target_labels=_as_integers(ref_labels)
        )

    def _on_listed_pairs(self, anchors: Tensor, candidates: Tensor, indices: Sequence[Tensor]) -> Tensor:
        if self.loss.memory_bank is not None or (self.loss.gather_distributed and is_distributed()):
            raise ValueError("a miner's output names rows of one batch, so it cannot be used with a bank or gathering")
        if len(indices) not in (3, 4):
            raise ValueError(f"a miner's output is three or four tensors of row numbers, got {len(indices)}")
        if len(indices) == 3:
            indices = indices[0], indices[1], indices[0], indices[2]
        indices = [rows.to(anchors.device, torch.long) for rows in indices]
        # Triplets list a pair many times. The host's NTXentLoss counts each time, and its SupConLoss only one.
        return self.loss.minimise(Call("listed", [anchors, candidates], indices, [self._is_supcon]))


def _as_integers(labels: Keys) -> Tensor:
    """Integers that are equal exactly where the labels are. The host also takes floats."""
    labels = keys_as_tensor(labels, "labels")
    if not labels.is_floating_point():
        return labels
    labels = (labels.cpu() if labels.is_mps else labels).double()
    if labels.is_cpu and not torch.compiler.is_compiling() and labels.isnan().any():
        raise ValueError("labels must not be NaN: give each unlabelled row a label of its own")
    is_whole = (labels == labels.round()) & (labels.abs() < 2**53)
    return labels.long().where(is_whole, labels.view(torch.long))
