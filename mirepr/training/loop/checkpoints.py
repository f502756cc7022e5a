"""Saving a run's checkpoint and log at the end of its epochs, and reading the checkpoint with no pickle."""

import importlib.util
import pickle
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from mirepr.files import atomic_write, write_csv
from mirepr.training.loop.processes import Processes
from mirepr.training.loop.resuming import Claim

# An epoch ends without a checkpoint if saving would take more than this share of the time.
_CHECKPOINT_TIME_SHARE = 0.05


class SaveEpochs(Checkpoint):
    def __init__(self, claim: Claim, processes: Processes) -> None:
        self.claim, self.processes = claim, processes
        self.next_save = 0.0
        self.tensorboard: Any = None
        if claim.settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise ImportError('TensorBoard logs need an extra: pip install "mirepr[tensorboard]"')

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        started = time.monotonic()
        is_last = trainer.should_stop or len(module.history) == trainer.max_epochs
        if self.processes.from_writer(is_last or started >= self.next_save):
            trainer.save_checkpoint(self.claim.run.checkpoint_file, weights_only=False)
            self.next_save = started + (time.monotonic() - started) / _CHECKPOINT_TIME_SHARE
        if self.processes.is_writer:
            write_csv(self.claim.run.log_file, module.history)
            if self.claim.settings.tensorboard:
                self._write_to_tensorboard(module.history[-1])

    def _write_to_tensorboard(self, row: dict[str, float]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # It is opened only once the run has taken over its folder, and the suffix marks its file as the run's own.
        self.tensorboard = self.tensorboard or SummaryWriter(
            self.claim.run.tensorboard_folder, filename_suffix=".mirepr"
        )
        for name in row.keys() - {"epoch"}:
            self.tensorboard.add_scalar(name, row[name], row["epoch"])
        self.tensorboard.flush()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self.tensorboard:
            self.tensorboard.close()


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically, and reads nothing but the tensors and plain values of this run's own checkpoint."""

    def __init__(self, claim: Claim) -> None:
        super().__init__()
        self.claim = claim

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(path) as file:
            try:
                torch.save({**checkpoint, "run": self.claim.identity}, file)
            except RuntimeError as error:  # how torch reports a full disk
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
            self.claim.take_over()

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        advice = "delete it or use overwrite, and the run starts again"
        try:
            checkpoint = torch.load(Path(path), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
            raise ValueError(f"{path} is damaged, or is not a mirepr checkpoint: {advice}") from error
        if not (isinstance(checkpoint, dict) and "history" in checkpoint):
            raise ValueError(f"{path} is not a mirepr checkpoint: {advice}")
        if checkpoint.get("run") != self.claim.identity:
            raise ValueError(f"{path} belongs to another run, or settings.json has been edited: {advice}")
        return checkpoint
