"""How far a run has come, and how long its steps take."""

import statistics
import time
from itertools import pairwise
from typing import Any

import pytorch_lightning as pl
import torch

from mirepr.messages import progress_bar, tell
from mirepr.training.loop.processes import Processes

# The first steps allocate memory and choose kernels, so they say little about the rest.
_SLOW_FIRST_STEPS = 3
_STEPS_TO_FORECAST_FROM = 5
_SHOWN = ("effective_rank", "view_knn")


def in_words(seconds: float) -> str:
    """
    >>> in_words(0.2), in_words(44), in_words(900), in_words(9000)
    ('1 s', '44 s', '15 min', '2.5 h')
    """
    if seconds < 100:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class ShowProgress(pl.Callback):
    """One bar for the whole run and, after its first steps, a forecast of its length."""

    def __init__(self, *, forecast: bool) -> None:
        self.forecast = forecast
        self.bar: Any = None
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        steps_left = module.total_steps - module.step_number(index)
        if self.forecast:
            self.times.append(_now(module.device))
            if len(self.times) == _SLOW_FIRST_STEPS + _STEPS_TO_FORECAST_FROM or steps_left == 1:
                self.forecast = False
                durations = [end - start for start, end in pairwise(self.times)][-_STEPS_TO_FORECAST_FROM:]
                tell(f"training will take about {in_words(steps_left * statistics.median(durations or [0]))}")
            return
        if self.bar is None:
            self.bar = progress_bar(steps_left, "training", "steps")
        shown = {name: value for row in module.history[-1:] for name, value in row.items() if name in _SHOWN}
        self.bar.set_postfix({"epoch": len(module.history) + 1, "loss": module.mean_loss, **shown}, refresh=False)
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, *_: Any) -> None:
        """Ends the bar's line, so that the error has one of its own."""
        self.on_train_end()


class TimeSteps(pl.Callback):
    """Stops the trainer once it has timed steps for `seconds`."""

    def __init__(self, seconds: float, processes: Processes) -> None:
        self.seconds, self.processes = seconds, processes
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step >= _SLOW_FIRST_STEPS:
            self.times.append(_now(module.device))
            trainer.should_stop = self.processes.from_writer(self.times[-1] - self.times[0] >= self.seconds)

    @property
    def seconds_per_step(self) -> float:
        return self.processes.from_writer((self.times[-1] - self.times[0]) / (len(self.times) - 1))
