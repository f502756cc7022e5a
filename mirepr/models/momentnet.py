"""A small convnet for disentangling, which keeps where things are as well as what they are."""

import torch
from torch import Tensor, nn

MOMENTNET = "momentnet"


class MomentNet(nn.Module):
    """Three convolutions, each feature map's mass and first moments, then an MLP. It takes timm's arguments."""

    def __init__(self, in_chans: int = 3, num_classes: int = 0, latents: int = 6) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(in_chans, 16, 4, 2, 1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, 3, 1, 1), nn.ReLU(inplace=True)),
        )
        self.hidden = nn.Sequential(nn.BatchNorm1d(3 * 64), nn.Linear(3 * 64, 256), nn.ReLU(inplace=True))
        self.head = nn.Linear(256, latents)
        self.pretrained_cfg = {"input_size": (3, 32, 32), "mean": (0.0,), "std": (1.0,)}

    def forward(self, images: Tensor) -> Tensor:
        maps = self.convolutions(images.contiguous(memory_format=torch.channels_last))
        down, across = torch.meshgrid(*(torch.linspace(-1, 1, n).to(maps) for n in maps.shape[2:]), indexing="ij")
        weights = torch.stack([torch.ones_like(down), across, down]).flatten(1) / down.numel()
        hidden = self.hidden((weights @ maps.flatten(2).mT).flatten(1))
        # A latent spans tens of its own SDs, which half precision would round to steps.
        with torch.autocast(images.device.type, enabled=False):
            return self.head(hidden.to(self.head.weight.dtype))

    def get_classifier(self) -> nn.Linear:
        return self.head
