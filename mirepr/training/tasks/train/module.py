"""The Lightning module that trains an encoder on several views of each image."""

import math
from typing import Any

import timm.optim
import torch
from torch import Tensor, nn

from mirepr.losses import create_loss
from mirepr.losses.gradient_cache import encode_in_chunks
from mirepr.models.encoder import Encoder, projection_head
from mirepr.regularizers import TotalCorrelationLoss
from mirepr.training.loop.module import EpochModule
from mirepr.training.loop.optimizers import create_optimizer
from mirepr.training.settings import Settings
from mirepr.training.tasks.train.views import ViewBatches

# The learning rate at a batch of 128, its power of the batch size, and the other defaults.
_OPTIMIZERS: dict[str, tuple[float, int, dict[str, Any]]] = {
    "adamw": (2e-3, 0, {"weight_decay": 0.05}),
    "muon": (2e-2, 0, {"weight_decay": 0.05, "momentum": 0.9}),
    "sgd": (0.06, 1, {"weight_decay": 5e-4}),
}


class _WithFeatures(nn.Sequential):
    """The head's output, then the encoder's, as one tensor for the gradient cache to hold."""

    def forward(self, images: Tensor) -> Tensor:
        features = self[0](images)
        return torch.cat([self[1](features), features], dim=1)


class ContrastiveModule(EpochModule):
    """An encoder, a projection head and a loss."""

    def __init__(self, encoder: Encoder, batches: ViewBatches, settings: Settings) -> None:
        super().__init__(batches, settings.seed)
        self.settings = settings
        head = nn.Identity() if settings.keep_head else projection_head(encoder.num_features, settings.projection_dim)
        self.network = (_WithFeatures if settings.tc_weight else nn.Sequential)(encoder, head)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        options = {"temperature": settings.temperature, "gather_distributed": True, **settings.loss_options}
        self.loss = create_loss(settings.loss, **options)
        self.total_correlation = TotalCorrelationLoss(gather_distributed=True)
        self._optimizer_arguments = _optimizer_arguments(settings, batches.batch_size)
        self.configure_optimizers()  # a mistake in its options should show before a folder is touched

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return create_optimizer(self.network, self.settings.optimizer, **self._optimizer_arguments)

    def on_train_batch_start(self, batch: Tensor, index: int) -> None:
        steps, step = self.settings.epochs * len(self.batches), self.step_number(index)
        warmup = round(self.settings.warmup * steps)
        decay = (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
        self._lr = self._optimizer_arguments["lr"] * ((step + 1) / warmup if step < warmup else decay)
        self.set_learning_rate(self._lr)

    def batch_loss(self, views: Tensor, index: int) -> Tensor:
        views = views.contiguous(memory_format=torch.channels_last)
        chunk_size = self.settings.chunk_size
        outputs = encode_in_chunks([self.network], [views], chunk_size)[0] if chunk_size else self.network(views)
        width = self.settings.projection_dim
        projected = outputs[:, :width].chunk(self.settings.views)
        if index == len(self.batches) - 1:
            self._mi = self.loss.estimate(*projected[:2]).mi
        if not self.settings.tc_weight:
            return self.loss(*projected)
        # One view only, since the penalty takes its rows to be independent.
        self._tc = self.total_correlation(outputs[: len(projected[0]), width:])
        return self.loss(*projected) + self.settings.tc_weight * self._tc

    def epoch_results(self) -> dict[str, float]:
        penalty = {"total_correlation": float(self._tc.detach())} if self.settings.tc_weight else {}
        return {"mi": self._mi, **penalty, "lr": self._lr}


def _optimizer_arguments(settings: Settings, batch_size: int) -> dict[str, Any]:
    name = settings.optimizer.lower()
    if name not in timm.optim.list_optimizers():
        raise ValueError(f"unknown optimizer {name!r}; use adamw, muon, sgd or another of timm.optim.list_optimizers()")
    if name not in _OPTIMIZERS and settings.lr is None:
        raise ValueError(f"the {name} optimizer has no default learning rate here, so it needs lr")
    lr, power, defaults = _OPTIMIZERS.get(name, (0.0, 0, {}))
    given = {key: value for key in ("lr", "weight_decay") if (value := getattr(settings, key)) is not None}
    return {"lr": lr * (batch_size / 128) ** power, **defaults, **given, **settings.optimizer_options}
