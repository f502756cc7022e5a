"""For pytorch-metric-learning."""

from typing import Any

from torch import Tensor, nn

from mirepr.losses import create_loss
from mirepr.losses.inputs import Keys

HOST_TEMPERATURE = 0.07


class MetricLearningLoss(nn.Module):
    """Takes the place of pytorch-metric-learning's ``NTXentLoss``, which "infonce" equals.

    As in the host, the temperature is 0.07 and every positive pair weighs alike, unless `options` say
    otherwise.
    """

    def __init__(self, name: str = "infonce", **options: Any) -> None:
        super().__init__()
        if "critic" not in options:
            options.setdefault("temperature", HOST_TEMPERATURE)
        self.loss = create_loss(name, **{"weighting": "pair", **options})

    def forward(
        self,
        embeddings: Tensor,
        labels: Keys = None,
        indices_tuple: Any = None,
        ref_emb: Tensor | None = None,
        ref_labels: Keys = None,
    ) -> Tensor:
        if indices_tuple is not None:
            raise ValueError("MetricLearningLoss uses every pair, so it takes no miner's output: pass labels alone")
        if labels is None or (ref_emb is None) != (ref_labels is None):
            raise ValueError("MetricLearningLoss needs labels, and ref_labels together with ref_emb")
        # The host leaves a row's pair with itself out whenever the two label tensors are one object.
        if ref_emb is None or (ref_emb is embeddings and ref_labels is labels):
            return self.loss(embeddings, labels=labels)
        return self.loss.one_way(embeddings, ref_emb, labels=labels, target_labels=ref_labels)
