"""What every training task does around its steps, so that it can resume exactly and stop at NaN."""

import math
import time
from collections.abc import Iterator
from typing import Any, Protocol

import pytorch_lightning as pl
import torch
from torch import Tensor

from mirepr.training.loop.processes import derived_seed

# Reading the loss waits on a GPU, so there it is done once in this many steps.
_GPU_STEPS_PER_CHECK = 50


class Batches(Protocol):
    def __len__(self) -> int: ...

    def epoch(self, epoch: int) -> Iterator[Any]:
        """The same batches whenever it is asked for the same epoch."""


class EpochModule(pl.LightningModule):
    """`history` has a row for each finished epoch. A task provides `batch_loss` and `epoch_results`."""

    def __init__(self, batches: Batches, seed: int) -> None:
        super().__init__()
        self.batches, self.seed = batches, seed
        self.history: list[dict[str, float]] = []

    def batch_loss(self, batch: Any, index: int) -> Tensor:
        raise NotImplementedError

    def epoch_results(self) -> dict[str, float]:
        raise NotImplementedError

    def step_number(self, index: int) -> int:
        """Of this epoch's batch `index`, from the start of the run."""
        return len(self.history) * len(self.batches) + index

    def set_learning_rate(self, rate: float) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate

    def train_dataloader(self) -> "_CurrentEpoch":
        return _CurrentEpoch(self)

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(derived_seed(self.seed, len(self.history), self.global_rank, 0))  # for dropout
        self._started = time.perf_counter()
        self._loss_sum = torch.zeros((), device=self.device)

    def training_step(self, batch: Any, index: int) -> Tensor:
        loss = self.batch_loss(batch, index)
        self._loss_sum += loss.detach()
        if index == len(self.batches) - 1 or self.device.type == "cpu" or index % _GPU_STEPS_PER_CHECK == 0:
            self._mean_loss = float(self._loss_sum) / (index + 1)
            if not math.isfinite(self._mean_loss):
                raise FloatingPointError(f"the loss became {self._mean_loss} in epoch {len(self.history) + 1}")
            self.trainer.progress_bar_metrics["loss"] = self._mean_loss
        return loss

    def on_train_epoch_end(self) -> None:
        epoch = len(self.history) + 1
        if not torch.stack([x.isfinite().all() for x in self.state_dict().values()]).all():
            raise FloatingPointError(f"the weights became NaN or infinite in epoch {epoch}")
        row = {"loss": self._mean_loss, **self.epoch_results(), "seconds": time.perf_counter() - self._started}
        self.history.append({"epoch": epoch, **row})
        for logger in self.loggers:
            logger.log_metrics(row, epoch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def summary(self) -> dict[str, float]:
        seconds = sum(row["seconds"] for row in self.history)
        return {"loss": self.history[-1]["loss"], "epochs": len(self.history), "train_seconds": seconds}


class _CurrentEpoch:
    def __init__(self, module: EpochModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return len(self.module.batches)

    def __iter__(self) -> Iterator[Any]:
        yield from self.module.batches.epoch(len(self.module.history))
