"""Running Lightning's loop so that it can be stopped at any moment and resumed."""

import copy
import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy

from mirepr.evaluation.plots import plot_curves
from mirepr.files import write_csv, write_json
from mirepr.hardware import choose_precision
from mirepr.messages import tell
from mirepr.training.loop.checkpoints import SafeCheckpointIO, SaveEpochs
from mirepr.training.loop.module import EpochModule
from mirepr.training.loop.processes import Processes
from mirepr.training.loop.resuming import Claim
from mirepr.training.loop.timing import ShowProgress, TimeSteps
from mirepr.training.schema import TaskSettings

_LIGHTNING_PRECISIONS: dict[str, Any] = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
# Lightning's advice on choices that are made here on purpose, or that the user of a task does not control.
_KNOWN_ADVICE = (
    "GPU available but not used",
    r"Found \d+ module\(s\) in eval mode",
    "The number of training batches .* is smaller than the logging interval",
    "You're resuming from a checkpoint that ended before the epoch ended",
    "The `srun` command is available",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


def run_task(
    claim: Claim,
    module: EpochModule,
    processes: Processes,
    *,
    finish: Callable[[], dict[str, Any]],
    curves: dict[str, str],
    start: Callable[[], None] = lambda: None,
    callbacks: Sequence[Any] = (),
    logger: Any = None,
    forecast: bool = True,
) -> bool:
    """Start or resume a run, and return whether there was anything to do.

    Args:
        finish: Saves the model and returns its scores. Only the writer calls it, after training.
        curves: The label of each column of the log that curves.png shows.
        start: Called before the first step of a new run, by every process.
        callbacks: The caller's, for Lightning. So is `logger`.
        forecast: Whether to say how long training will take. A task that stops early cannot know.
    """
    run, settings = claim.run, claim.settings
    has_own_bar = any(isinstance(each, ProgressBar) for each in callbacks)
    callbacks = [*callbacks, *([] if has_own_bar else [ShowProgress(forecast=forecast)])]
    trainer = _create_trainer(module, settings, processes, callbacks, claim=claim, logger=logger)
    if not processes.is_writer:
        claim.check()
    with claim.held() if processes.is_writer else nullcontext():
        has_checkpoint = claim.is_resuming and run.checkpoint_file.exists()
        is_finished, has_checkpoint = processes.from_writer((claim.is_finished, has_checkpoint))
        if is_finished:
            tell(f"{run.folder} is already finished")
            return False
        if has_checkpoint and not run.checkpoint_file.exists():
            raise FileNotFoundError(f"rank {processes.rank} cannot see {run.checkpoint_file}: use a shared folder")
        action = f"resuming from {run.checkpoint_file}" if has_checkpoint else "running"
        tell(f"{action} on {processes.device}, at precision {trainer.precision}")
        if not has_checkpoint or claim.record.format_version == 1:  # whose checkpoints hold no notes
            start()
        for each in trainer.loggers:
            each.log_hyperparams(claim.record.settings)
        try:
            _fit(trainer, module, run.checkpoint_file if has_checkpoint else None)
        except FloatingPointError as error:
            is_saved = claim.is_resuming and run.checkpoint_file.exists()
            kept = f"the last good checkpoint is {run.checkpoint_file}" if is_saved else "nothing was saved"
            advice = "Try a lower lr or a higher temperature"
            raise FloatingPointError(f"{error}, so the run stopped; {kept}. {advice}") from None
        if processes.is_writer:
            write_csv(run.log_file, module.history)
            plot_curves(module.history, curves, run.folder.resolve().name, run.curves_file)
            write_json(run.metrics_file, {**finish(), **module.summary()})
    return True


def fit_unsaved(module: EpochModule, settings: TaskSettings, processes: Processes) -> None:
    """Train a module with no folder and no checkpoints."""
    _fit(_create_trainer(module, settings, processes, [ShowProgress(forecast=False)]), module)


def steps_within(minutes: float, module: EpochModule, settings: TaskSettings, processes: Processes) -> int:
    """How many of the module's steps fit in a budget. A copy is timed, so the module itself learns nothing."""
    trial = copy.deepcopy(module, {id(module.batches): module.batches, id(settings): settings})
    trial.total_steps = 2**40
    timer = TimeSteps(min(max(1, 0.04 * 60 * minutes), 10), processes)
    _fit(_create_trainer(trial, settings, processes, [timer]), trial)
    return max(1, round(60 * minutes / timer.seconds_per_step))


def _create_trainer(
    module: EpochModule,
    settings: TaskSettings,
    processes: Processes,
    callbacks: Sequence[Any],
    *,
    claim: Claim | None = None,
    logger: Any = None,
) -> pl.Trainer:
    device, alone = processes.device, processes.count == 1
    environment = LightningEnvironment() if alone else TorchElasticEnvironment()
    with _without_known_advice():
        return pl.Trainer(
            accelerator=device.type,
            devices=[device.index] if alone and device.index is not None else processes.per_node,
            num_nodes=processes.count // processes.per_node,
            strategy="auto" if alone else DDPStrategy(find_unused_parameters=module.has_unused_parameters),
            precision=_LIGHTNING_PRECISIONS[choose_precision(settings.precision, device)],
            max_epochs=module.total_epochs,
            plugins=[environment, *([SafeCheckpointIO(claim)] if claim else [])],
            callbacks=[_EndEpoch(), *callbacks, *([SaveEpochs(claim, processes)] if claim else [])],
            enable_checkpointing=claim is not None,
            default_root_dir=claim.run.folder if claim else None,
            logger=logger or False,
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
            enable_model_summary=False,
            use_distributed_sampler=False,
        )


class _EndEpoch(pl.Callback):
    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        module.end_epoch()


def _fit(trainer: pl.Trainer, module: EpochModule, checkpoint: Path | None = None) -> None:
    interrupt_handler, was_tuning = signal.getsignal(signal.SIGINT), torch.backends.cudnn.benchmark
    # Tuning picks cuDNN's kernels by timing them, which a caller who asked for repeatable results does not want.
    is_repeatable = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = was_tuning or not is_repeatable
    try:
        with _without_known_advice(), torch.enable_grad():
            trainer.fit(module, ckpt_path=checkpoint)
    except SystemExit:
        # Lightning exits with status 0 on SIGTERM. On Ctrl-C it exits too, and leaves Ctrl-C ignored.
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM) from None
        signal.signal(signal.SIGINT, interrupt_handler)
        raise KeyboardInterrupt from None
    finally:
        torch.backends.cudnn.benchmark = was_tuning


@contextmanager
def _without_known_advice() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "|".join(_KNOWN_ADVICE))
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
