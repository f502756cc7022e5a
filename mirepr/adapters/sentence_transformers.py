"""For sentence-transformers."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from mirepr.losses import create_loss

HOST_SCALE = 20.0


class SentenceTransformersLoss(nn.Module):
    """Takes the place of ``MultipleNegativesRankingLoss``, which "infonce" equals.

    The data set's columns are an anchor, its positive, and any number of hard negatives. As in the host,
    a label column is not used.

    Args:
        scale: 1 / temperature. With neither given, it is the host's 20.
        gather_across_devices: The host's name for `gather_distributed`.
        options: Passed to the loss.
    """

    def __init__(
        self,
        model: nn.Module,
        name: str = "infonce",
        *,
        scale: float | None = None,
        gather_across_devices: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"the first argument is the model, as in SentenceTransformersLoss(model, {model!r})")
        if options.keys() & {"temperature", "critic"}:
            if scale is not None:
                raise ValueError("scale is 1 / temperature: give one of scale, temperature and critic")
        elif scale is not None and not scale > 0:
            raise ValueError(f"scale must be positive, got {scale}")
        else:
            options["temperature"] = 1 / (scale or HOST_SCALE)
        self.model = model  # the trainer replaces the attribute of this name with its wrapped model
        self.loss = create_loss(name, **{"gather_distributed": gather_across_devices, **options})
        self._config = {"name": name, **options}

    def forward(self, sentence_features: Iterable[dict[str, Tensor]], labels: Tensor | None = None) -> Tensor:
        embeddings = [self.model(column)["sentence_embedding"] for column in sentence_features]
        return self.compute_loss_from_embeddings(embeddings, labels)

    def compute_loss_from_embeddings(self, embeddings: Sequence[Tensor], labels: Tensor | None = None) -> Tensor:
        if len(embeddings) < 2:
            raise ValueError(f"the data set needs an anchor column and a positive column, got {len(embeddings)}")
        return self.loss.one_way(*embeddings)

    def get_config_dict(self) -> dict[str, Any]:
        """What the trainer writes on the model card."""
        return {key: x if isinstance(x, str | int | float) else repr(x) for key, x in self._config.items()}
