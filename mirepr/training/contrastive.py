"""The Lightning module that trains an encoder on two views of each image."""

import math
import time
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import timm.optim
import torch
from lightly.models.modules import SimCLRProjectionHead
from torch import Tensor, nn

from mirepr.losses import create_loss
from mirepr.losses.gradient_cache import encode_in_chunks
from mirepr.models import Encoder
from mirepr.training.ranks import derived_seed
from mirepr.training.settings import Settings
from mirepr.training.views import ViewBatches

# Reading the loss waits on a GPU, so there it is done once in this many steps.
_GPU_STEPS_PER_CHECK = 50


class ContrastiveModule(pl.LightningModule):
    """An encoder, a projection head and a loss. `history` has a row for each finished epoch."""

    def __init__(self, encoder: Encoder, batches: ViewBatches, settings: Settings) -> None:
        super().__init__()
        self.batches, self.settings = batches, settings
        width = encoder.num_features
        head = SimCLRProjectionHead(width, min(max(width, 256), 2048), settings.projection_dim)
        self.network = nn.Sequential(encoder, head).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        options = {"temperature": settings.temperature, "gather_distributed": True, **settings.loss_options}
        self.loss = create_loss(settings.loss, **options)
        self.history: list[dict[str, float]] = []
        self._optimizer_arguments = _optimizer_arguments(settings, batches.batch_size)
        self.configure_optimizers()  # a mistake in its options should show before a folder is touched

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return timm.optim.create_optimizer_v2(self.network, self.settings.optimizer, **self._optimizer_arguments)

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(derived_seed(self.settings.seed, len(self.history), self.global_rank, 0))  # for dropout
        self._started = time.perf_counter()
        self._loss_sum = torch.zeros((), device=self.device)

    def on_train_batch_start(self, batch: Tensor, index: int) -> None:
        steps, step = self.settings.epochs * len(self.batches), len(self.history) * len(self.batches) + index
        warmup = round(self.settings.warmup * steps)
        decay = (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
        self._lr = self._optimizer_arguments["lr"] * ((step + 1) / warmup if step < warmup else decay)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self._lr

    def training_step(self, views: Tensor, index: int) -> Tensor:
        views = views.contiguous(memory_format=torch.channels_last)
        chunk_size = self.settings.chunk_size
        projected = encode_in_chunks([self.network], [views], chunk_size)[0] if chunk_size else self.network(views)
        first, second = projected.chunk(2)
        loss = self.loss(first, second)

        self._loss_sum += loss.detach()
        is_last = index == len(self.batches) - 1
        if is_last or self.device.type == "cpu" or index % _GPU_STEPS_PER_CHECK == 0:
            self._mean_loss = float(self._loss_sum) / (index + 1)
            if not math.isfinite(self._mean_loss):
                raise FloatingPointError(f"the loss became {self._mean_loss} in epoch {len(self.history) + 1}")
            self.log("loss", self._mean_loss, prog_bar=True, logger=False)
        if is_last:
            self._mi = self.loss.estimate(first, second).mi
        return loss

    def on_train_epoch_end(self) -> None:
        epoch = len(self.history) + 1
        weights = [x.flatten() for x in self.network.state_dict().values() if x.is_floating_point()]
        if not torch.cat(weights).isfinite().all():
            raise FloatingPointError(f"the weights became NaN or infinite in epoch {epoch}")
        row = {"loss": self._mean_loss, "mi": self._mi, "lr": self._lr, "seconds": time.perf_counter() - self._started}
        self.history.append({"epoch": epoch, **row})
        for logger in self.loggers:
            logger.log_metrics(row, epoch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]


class _Epochs:
    """The batches of whichever epoch the module is in."""

    def __init__(self, module: ContrastiveModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return len(self.module.batches)

    def __iter__(self) -> Iterator[Tensor]:
        yield from self.module.batches.epoch(len(self.module.history))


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
