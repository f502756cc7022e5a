"""The Lightning module that trains an encoder on two views of each image."""

import math
from typing import Any

import timm.optim
import torch
from lightly.models.modules import SimCLRProjectionHead
from torch import Tensor, nn

from mirepr.losses import create_loss
from mirepr.losses.gradient_cache import encode_in_chunks
from mirepr.models.encoder import Encoder
from mirepr.training.epochs import EpochModule
from mirepr.training.settings import Settings
from mirepr.training.views import ViewBatches


class ContrastiveModule(EpochModule):
    """An encoder, a projection head and a loss."""

    def __init__(self, encoder: Encoder, batches: ViewBatches, settings: Settings) -> None:
        super().__init__(batches, settings.seed)
        self.settings = settings
        width = encoder.num_features
        head = SimCLRProjectionHead(width, min(max(width, 256), 2048), settings.projection_dim)
        self.network = nn.Sequential(encoder, head).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        options = {"temperature": settings.temperature, "gather_distributed": True, **settings.loss_options}
        self.loss = create_loss(settings.loss, **options)
        self._optimizer_arguments = _optimizer_arguments(settings, batches.batch_size)
        self.configure_optimizers()  # a mistake in its options should show before a folder is touched

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return timm.optim.create_optimizer_v2(self.network, self.settings.optimizer, **self._optimizer_arguments)

    def on_train_batch_start(self, batch: Tensor, index: int) -> None:
        steps, step = self.settings.epochs * len(self.batches), len(self.history) * len(self.batches) + index
        warmup = round(self.settings.warmup * steps)
        decay = (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
        self._lr = self._optimizer_arguments["lr"] * ((step + 1) / warmup if step < warmup else decay)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self._lr

    def batch_loss(self, views: Tensor, index: int) -> Tensor:
        views = views.contiguous(memory_format=torch.channels_last)
        chunk_size = self.settings.chunk_size
        projected = encode_in_chunks([self.network], [views], chunk_size)[0] if chunk_size else self.network(views)
        first, second = projected.chunk(2)
        if index == len(self.batches) - 1:
            self._mi = self.loss.estimate(first, second).mi
        return self.loss(first, second)

    def epoch_results(self) -> dict[str, float]:
        return {"mi": self._mi, "lr": self._lr}


def _optimizer_arguments(settings: Settings, batch_size: int) -> dict[str, Any]:
    name = settings.optimizer.lower()
    if name not in timm.optim.list_optimizers():
        raise ValueError(f"unknown optimizer {name!r}; use adamw, sgd or another of timm.optim.list_optimizers()")
    lr, weight_decay = {"adamw": (2e-3, 0.05), "sgd": (0.06 * batch_size / 128, 5e-4)}.get(name, (None, 0.0))
    if lr is None and settings.lr is None:
        raise ValueError(f"the {name} optimizer has no default learning rate here, so it needs lr")
    return {
        "lr": lr if settings.lr is None else settings.lr,
        "weight_decay": weight_decay if settings.weight_decay is None else settings.weight_decay,
        **settings.optimizer_options,
    }
