"""For open_clip."""

from typing import Any

from torch import Tensor, nn

from mirepr.losses import create_loss
from mirepr.losses.inputs import Keys
from mirepr.pairs.critics import DotCritic


class OpenClipLoss(nn.Module):
    """Takes the place of ``ClipLoss`` ("infonce") or ``SigLipLoss`` ("pcc", for a model with a bias).

    A score is logit_scale · image·text + logit_bias, with the features as the model gives them. Under
    DDP the batch is that of all ranks, unless `gather_distributed` is False. `options` go to the loss.
    """

    def __init__(self, name: str = "infonce", *, gather_distributed: bool = True, **options: Any) -> None:
        super().__init__()
        if fixed := sorted(options.keys() & {"temperature", "critic", "negatives"}):
            raise ValueError(
                f"OpenClipLoss scores images against texts at the model's scale, so it takes no {fixed[0]}"
            )
        self.loss = create_loss(name, critic=DotCritic(), gather_distributed=gather_distributed, **options)

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Tensor | float,
        logit_bias: Tensor | float | None = None,
        output_dict: bool = False,
        *,
        ids: Keys = None,
    ) -> Tensor | dict[str, Tensor]:
        if logit_bias is not None and not isinstance(logit_bias, Tensor):
            logit_bias = image_features.new_full((), logit_bias)
        loss = self.loss(image_features, text_features, ids=ids, critic=DotCritic(logit_scale, logit_bias))
        return {"contrastive_loss": loss} if output_dict else loss
