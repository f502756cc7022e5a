"""A small network for disentangling rows of features, which an `Encoder` holds as images of one pixel."""

import torch
from torch import Tensor, nn

from mirepr.mlp import mlp

ROWNET = "rownet"


class RowNet(nn.Module):
    """An MLP beside a linear map. It takes timm's arguments, with a band for each feature."""

    def __init__(self, in_chans: int, num_classes: int = 0, latents: int = 10) -> None:
        super().__init__()
        self.hidden = mlp(in_chans, 128, 128, 128)
        self.head = nn.Linear(in_chans + 128, latents)
        self.pretrained_cfg = {"input_size": (in_chans, 1, 1), "mean": (0.0,), "std": (1.0,)}

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        # A latent spans tens of its own SDs, which half precision would round to steps.
        with torch.autocast(rows.device.type, enabled=False):
            return self.head(torch.cat([rows, self.hidden(rows)], dim=1))

    def get_classifier(self) -> nn.Linear:
        return self.head
