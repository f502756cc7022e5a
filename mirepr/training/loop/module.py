"""What every training task does around its steps, so that it can resume exactly and stop at NaN."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, Protocol

import pytorch_lightning as pl
import torch
from torch import Tensor

from mirepr.data.images.workers import derived_seed

# Reading the loss waits on a GPU, so there it is done once in this many steps.
_GPU_STEPS_PER_CHECK = 50


class Batches(Protocol):
    def __len__(self) -> int: ...

    def epoch(self, epoch: int) -> Iterator[Any]:
        """The same batches whenever it is asked for the same epoch."""


class EpochModule(pl.LightningModule):
    """A task provides `batch_loss`, `epoch_results` and `configure_optimizers`.

    Attributes:
        total_steps: The length of the run. Its last epoch may be a part of one.
        history: A row for each finished epoch.
        notes: Plain values that the task wants back when it resumes.
        has_unused_parameters: Whether a step may leave parameters with no gradient, which DDP must be told.
    """

    has_unused_parameters = False

    def __init__(self, batches: Batches, seed: int, total_steps: int) -> None:
        super().__init__()
        self.batches, self.seed, self.total_steps = batches, seed, total_steps
        self.history: list[dict[str, float]] = []
        self.notes: dict[str, Any] = {}
        self.mean_loss = math.nan

    def batch_loss(self, batch: Any, index: int) -> Tensor:
        raise NotImplementedError

    def epoch_results(self) -> dict[str, float]:
        raise NotImplementedError

    @property
    def total_epochs(self) -> int:
        return math.ceil(self.total_steps / len(self.batches))

    @property
    def steps_in_epoch(self) -> int:
        return min(len(self.batches), self.total_steps - self.step_number(0))

    def step_number(self, index: int) -> int:
        """Of this epoch's batch `index`, from the start of the run."""
        return len(self.history) * len(self.batches) + index

    def set_learning_rate(self, rate: float) -> None:
        """A group's `lr_scale`, which timm's layer decay sets, multiplies it."""
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = rate * group.get("lr_scale", 1)

    def train_dataloader(self) -> "_CurrentEpoch":
        return _CurrentEpoch(self)

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(derived_seed(self.seed, len(self.history), self.global_rank, 0))  # for dropout
        self._started = time.perf_counter()
        self._loss_sum, self._steps_summed = torch.zeros((), device=self.device), 0

    def training_step(self, batch: Any, index: int) -> Tensor:
        loss = self.batch_loss(batch, index)
        self._loss_sum += loss.detach()
        self._steps_summed += 1
        if self.device.type == "cpu" or index % _GPU_STEPS_PER_CHECK == 0:
            self._read_loss()
        return loss

    def _read_loss(self) -> None:
        self.mean_loss = float(self._loss_sum) / self._steps_summed
        if not math.isfinite(self.mean_loss):
            raise FloatingPointError(f"the loss became {self.mean_loss} in epoch {len(self.history) + 1}")

    def end_epoch(self) -> None:
        """Adds the epoch's row to the history. It runs before any callback hears that the epoch has ended."""
        self._read_loss()
        epoch = len(self.history) + 1
        weights = [x for x in self.state_dict().values() if isinstance(x, Tensor)]
        if not torch.stack([x.isfinite().all() for x in weights]).all():
            raise FloatingPointError(f"the weights became NaN or infinite in epoch {epoch}")
        row = {"loss": self.mean_loss, **self.epoch_results(), "seconds": time.perf_counter() - self._started}
        self.history.append({"epoch": epoch, **row})
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in row.items()})
        for logger in self.loggers:
            logger.log_metrics(row, epoch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(history=self.history, notes=self.notes, has_stopped=self.trainer.should_stop)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]
        self.notes |= checkpoint.get("notes", {})
        self.trainer.should_stop = checkpoint.get("has_stopped", False)

    def summary(self) -> dict[str, float]:
        seconds = sum(row["seconds"] for row in self.history)
        return {"loss": self.history[-1]["loss"], "epochs": len(self.history), "train_seconds": seconds}


class _CurrentEpoch:
    def __init__(self, module: EpochModule) -> None:
        self.module = module

    def __len__(self) -> int:
        return len(self.module.batches)

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.module.batches.epoch(len(self.module.history)), self.module.steps_in_epoch)
