"""For open_clip."""

from typing import Any

from torch import Tensor, nn

from mirepr.losses import create_loss
from mirepr.losses.inputs import Keys
from mirepr.pairs.critics import DotCritic


class OpenClipLoss(nn.Module):
    """Takes the place of open_clip's `ClipLoss` ("infonce") or `SigLipLoss` ("pcc", for a model with a bias).

    A score is logit_scale · image·text + logit_bias, with the features as the model gives them.

    Args:
        name: One of `list_losses`.
        gather_distributed: Whether, under DDP, the batch is that of all ranks together.
        full_precision: Whether to multiply in float32 under autocast too.
        options: Further arguments of that loss's class, such as `alpha` for "drfc".

    >>> import torch
    >>> OpenClipLoss()(torch.eye(2), torch.eye(2), logit_scale=2.0, output_dict=True)
    {'contrastive_loss': tensor(0.1269)}
    """

    def __init__(
        self, name: str = "infonce", *, gather_distributed: bool = True, full_precision: bool = False, **options: Any
    ) -> None:
        super().__init__()
        if fixed := sorted(options.keys() & {"temperature", "critic", "negatives"}):
            raise ValueError(
                f"OpenClipLoss scores images against texts at the model's scale, so it takes no {fixed[0]}"
            )
        self.loss = create_loss(
            name, critic=DotCritic(), gather_distributed=gather_distributed, full_precision=full_precision, **options
        )

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
        *,
        ids: Keys = None,
        **other_outputs: Any,
    ) -> Tensor | dict[str, Tensor]:
        """Rows with equal `ids` are never each other's negatives. The other arguments are the host's."""
        if other_outputs:
            _refuse(sorted(other_outputs))
        loss = self.loss(image_features, text_features, ids=ids, critic=DotCritic(logit_scale, logit_bias))
        return {"contrastive_loss": loss} if output_dict else loss


def _refuse(names: list[str]) -> None:
    if any(name.startswith("dist_") for name in names):
        raise ValueError("OpenClipLoss has no distillation term: keep open_clip's DistillClipLoss for this task")
    if any(name in ("logits", "labels") or name.startswith("caption_") for name in names):
        raise ValueError("OpenClipLoss has no caption term: keep open_clip's CoCaLoss for a CoCa model")
    raise TypeError(f"OpenClipLoss takes features, a scale and a bias, and has no use for {', '.join(names)}")
