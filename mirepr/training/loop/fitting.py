"""Running Lightning's loop so that it can be stopped at any moment and resumed."""

import importlib.util
import logging
import pickle
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, TQDMProgressBar
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy

from mirepr import __version__
from mirepr.evaluation.plots import plot_curves
from mirepr.files import atomic_write, printable, write_csv, write_json
from mirepr.hardware import choose_precision
from mirepr.training.loop.module import EpochModule
from mirepr.training.loop.processes import Ranks
from mirepr.training.loop.run_folder import Run
from mirepr.training.settings import Runtime

_LIGHTNING_PRECISIONS: dict[str, Any] = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
# An epoch ends without a checkpoint if saving would take more than this share of the time.
_CHECKPOINT_TIME_SHARE = 0.05


def carry_out(
    run: Run,
    module: EpochModule,
    runtime: Runtime,
    ranks: Ranks,
    settings: dict[str, Any],
    finish: Callable[[], dict[str, Any]],
    *,
    summary: str,
    curves: dict[str, str],
    overwrite: bool,
    data: str | None = None,
) -> None:
    """Start or resume a run. The writer then calls `finish`, which saves the model and returns its scores."""
    trainer = create_trainer(run, settings["epochs"], runtime, ranks)  # may reject a setting, so it comes first
    notes = {"data": data, "runtime": asdict(runtime), "mirepr": __version__}
    with run.claimed(settings, notes, overwrite=overwrite) if ranks.is_writer else nullcontext():
        is_finished, resume = ranks.from_writer((run.is_finished, run.checkpoint_file.exists()))
        if is_finished:
            note(f"{run.folder} is already finished", runtime, ranks)
            return
        if resume and not run.checkpoint_file.exists():
            raise FileNotFoundError(f"rank {ranks.own} cannot see {run.checkpoint_file}: use a shared folder")
        note(f"{summary}; on {ranks.device} at precision {trainer.precision}", runtime, ranks)
        if resume:
            note(f"resuming from {run.checkpoint_file}", runtime, ranks)
        fit(trainer, module, run.checkpoint_file)
        if ranks.is_writer:
            write_csv(run.log_file, module.history)
            title = run.folder.resolve().name + (f" ({settings['loss']})" if "loss" in settings else "")
            plot_curves(module.history, curves, title, run.curves_file)
            write_json(run.metrics_file, {**finish(), **module.summary()})


def note(text: str, runtime: Runtime, ranks: Ranks) -> None:
    if runtime.progress and ranks.is_writer:
        print(printable(text), file=sys.stderr)


def create_trainer(run: Run | None, epochs: int, runtime: Runtime, ranks: Ranks) -> pl.Trainer:
    """With no run, it writes nothing."""
    device, alone = ranks.device, ranks.count == 1
    if runtime.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise ValueError("TensorBoard logs need the tensorboard package: pip install tensorboard")
    logger = (
        TensorBoardLogger(run.tensorboard_folder, "", "", default_hp_metric=False)
        if run and runtime.tensorboard
        else False
    )
    callbacks = [*([_SaveEpochs(run, ranks)] if run else []), *([_ProgressBar()] if runtime.progress else [])]
    with _quiet_lightning():
        return pl.Trainer(
            accelerator=device.type,
            devices=[device.index] if alone and device.index is not None else ranks.per_node,
            num_nodes=ranks.count // ranks.per_node,
            strategy="auto" if alone else DDPStrategy(),
            precision=_LIGHTNING_PRECISIONS[choose_precision(runtime.precision, device)],
            max_epochs=epochs,
            plugins=[_SafeCheckpointIO(), LightningEnvironment() if alone else TorchElasticEnvironment()],
            callbacks=callbacks,
            enable_checkpointing=run is not None,
            logger=logger,
            enable_progress_bar=runtime.progress,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )


def fit(trainer: pl.Trainer, module: EpochModule, checkpoint: Path | None) -> None:
    """Resumes from `checkpoint` if it exists."""
    interrupt_handler = signal.getsignal(signal.SIGINT)
    try:
        with _quiet_lightning(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            trainer.fit(module, ckpt_path=checkpoint if checkpoint and checkpoint.exists() else None)
    except FloatingPointError as error:
        kept = (
            f"the last good checkpoint is {checkpoint}" if checkpoint and checkpoint.exists() else "nothing was saved"
        )
        raise FloatingPointError(
            f"{error}, so the run stopped; {kept}. Try a lower lr or a higher temperature"
        ) from None
    except SystemExit:
        # Lightning exits with status 0 on SIGTERM. On Ctrl-C it exits too, and leaves Ctrl-C ignored.
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM) from None
        signal.signal(signal.SIGINT, interrupt_handler)
        raise KeyboardInterrupt from None


class _ProgressBar(TQDMProgressBar):
    def __init__(self) -> None:
        # A log file keeps every redraw, so there the bar is drawn once an epoch.
        super().__init__(refresh_rate=1 if sys.stdout.isatty() or "ipykernel" in sys.modules else sys.maxsize)

    def on_exception(self, *_: Any) -> None:
        """Ends the bar's line, so that the error has one of its own."""
        if self._train_progress_bar is not None:
            self._train_progress_bar.close()


class _SaveEpochs(Checkpoint):
    def __init__(self, run: Run, ranks: Ranks) -> None:
        self.run, self.ranks = run, ranks
        self.next_save = 0.0

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        started = time.monotonic()
        is_last = trainer.should_stop or len(module.history) == trainer.max_epochs
        if self.ranks.from_writer(is_last or started >= self.next_save):
            trainer.save_checkpoint(self.run.checkpoint_file, weights_only=False)
            self.next_save = started + (time.monotonic() - started) / _CHECKPOINT_TIME_SHARE
        if self.ranks.is_writer:
            write_csv(self.run.log_file, module.history)


class _SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically, and reads nothing but tensors and plain values."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(path) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # how torch reports a full disk
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            return torch.load(Path(path), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
            raise ValueError(
                f"{path} is damaged, or is not a mirepr checkpoint; use overwrite to start again"
            ) from error


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hides Lightning's advice on settings that the user of `train` does not control."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
