"""Training an image encoder and a text encoder end to end, from the best linear heads on their frozen features."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mirepr.losses.gradient_cache import encode_in_chunks
from mirepr.messages import tell
from mirepr.models.aligner import TUNED_ENCODERS_FILE, Aligner
from mirepr.models.closed_form import ClosedForm
from mirepr.models.pretrained.model import one_ahead
from mirepr.models.storage import save_module
from mirepr.training.loop.fitting import run_task
from mirepr.training.loop.processes import Processes
from mirepr.training.loop.resuming import Claim
from mirepr.training.tasks.align.blending import describe_shares, finish_aligner, sample_of
from mirepr.training.tasks.align.canonical import solve_heads
from mirepr.training.tasks.align.captioned import Captioned
from mirepr.training.tasks.align.contrast import INFONCE_POWER, best_contrast
from mirepr.training.tasks.align.module import CURVES, PairBatches, PairModule
from mirepr.training.tasks.align.results import retrieval_scores, save_results
from mirepr.training.tasks.align.settings import AlignSettings
from mirepr.training.tasks.align.splits import Splits

# The first process fits the heads on this many training pairs, while any others wait.
_MOST_FOR_HEADS = 10_000
_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 0.01, 0.2
_VALIDATION_TEMPERATURES = (0.005, 0.007, 0.01, 0.014, 0.02, 0.03, 0.04, 0.055, 0.075, 0.1, 0.14, 0.2, 0.4, 1.0)
_WARMUP_STEPS = 10


def fine_tune(inputs: Captioned, splits: Splits, settings: AlignSettings, claim: Claim, processes: Processes) -> None:
    module = EncoderModule(inputs, splits, settings, processes)

    def finish() -> dict[str, Any]:
        if not module.best_epoch:
            tell("no epoch did better on validation than the encoders did at first, so they are kept as they were")
        module.trained.load_state_dict(module.best.state_dict())
        encoders, aligner = module.trained.encoders.to(processes.device), module.trained.aligner.cpu()
        save_module(encoders, "encoders", {}, claim.run.folder / TUNED_ENCODERS_FILE)
        data = inputs.embedded()
        sample = sample_of(data, splits, settings, refolds=not module.best_epoch)
        shares = finish_aligner(aligner, data, sample, settings)
        aligner.is_fine_tuned = True
        scores = save_results(aligner.to(processes.device), data, inputs, splits, claim)
        frozen = {"frozen": module.notes["frozen"]} if module.notes["frozen"] else {}
        return {**scores, **frozen, **describe_shares(shares, settings), "best_epoch": module.best_epoch}

    run_task(claim, module, processes, start=module.start, finish=finish, curves=CURVES)


class _Network(nn.Module):
    """The two encoders, and an aligner whose towers are their linear heads."""

    def __init__(self, inputs: Captioned) -> None:
        super().__init__()
        first = np.arange(1)
        widths = [branch.embed(inputs.items(side, first)).shape[1] for side, branch in enumerate(inputs.branches)]
        self.encoders = nn.ModuleList(branch.module for branch in inputs.branches)
        # This holds all of CCA's directions and its constant column.
        self.aligner = Aligner(widths, [None, None], hidden=1, depth=0, dim=min(widths) + 1, dropout=0, noise=0)
        # With no dropout and with BatchNorm's statistics fixed, neither chunks nor processes change the gradient.
        self.eval()

    def set_heads(self, forms: list[ClosedForm]) -> None:
        for tower, form in zip(self.aligner.towers, forms, strict=True):
            has_map, width = len(form.bias) > 0, tower.shortcut.out_features
            weight, bias = (form.weight, form.bias) if has_map else (torch.eye(len(form.mean)), form.mean)
            weight, bias = (F.pad(x, (0, width - len(bias))) for x in (weight, bias))
            state = {"layers.0.weight": weight.T, "layers.0.bias": bias, "shortcut.weight": 0 * weight.T}
            tower.load_state_dict({"mean": form.mean, "gain": form.gain, **state})


class _WithHead(nn.Module):
    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, batch: dict[str, Any]) -> Tensor:
        features = self.encoder(**batch)
        with torch.autocast(features.device.type, enabled=False):
            return self.head(features.float())


class _RawBatches(PairBatches):
    """This process's share of each batch, as the encoders' own preprocessing gives it."""

    least_steps = 1

    def __init__(self, inputs: Captioned, rows: np.ndarray, settings: AlignSettings, processes: Processes) -> None:
        super().__init__(inputs.pairs, rows, settings)
        self.inputs, self.processes = inputs, processes
        if min(len(rows), settings.batch_size) < processes.count:
            raise ValueError(f"each of the {processes.count} processes needs a pair of every batch: raise batch_size")

    def epoch(self, epoch: int) -> Iterator[tuple[Any, Any, dict[str, Tensor]]]:
        rank, count = self.processes.rank, self.processes.count
        return one_ahead(self._prepared, [rows[rank::count] for rows in self.rows_of(epoch)])

    def _prepared(self, rows: np.ndarray) -> tuple[Any, Any, dict[str, Tensor]]:
        a, b = (branch.prepare(self.inputs.items(side, rows)) for side, branch in enumerate(self.inputs.branches))
        return a, b, self.named_keys(rows)


class EncoderModule(PairModule):
    """Trains the encoders of `inputs` in place."""

    trained: _Network
    average: _Network
    best: _Network
    has_unused_parameters = True  # such as a pooler that a sentence model passes by

    def __init__(self, inputs: Captioned, splits: Splits, settings: AlignSettings, processes: Processes) -> None:
        batches = _RawBatches(inputs, splits.train, settings, processes)
        super().__init__(_Network(inputs).requires_grad_(), batches, splits, settings, gather_distributed=True)
        self.inputs, self.splits, self.processes, self.chunk_size = inputs, splits, processes, settings.chunk_size
        self._sides = list(map(_WithHead, self.trained.encoders, self.trained.aligner.towers))
        for side in self._sides if settings.compile else ():
            side.compile()

    def start(self) -> None:
        """Fits the heads and the temperature, and notes what the frozen encoders score."""
        forms, self.notes = self.processes.from_writer(self._fit_frozen() if self.processes.is_writer else None)
        for network in (self.trained, self.average, self.best):
            network.set_heads(forms)
        self.notes["starting_mi"] = self.validation_mi(self.trained)

    def _fit_frozen(self) -> tuple[list[ClosedForm], dict[str, Any]]:
        settings, random = self.settings, np.random.default_rng(self.settings.seed)
        train = np.sort(random.permutation(self.splits.train)[:_MOST_FOR_HEADS])
        splits = Splits(train, self.splits.validation, self.splits.test)
        data = self.inputs.embedded(np.concatenate(splits))
        sample = sample_of(data, splits, settings)
        judged = [(best_contrast(each.trials, INFONCE_POWER), each.checked) for each in solve_heads(sample)]
        (_, sharpness), heads = max(judged, key=lambda each: each[0][0])
        temperature = min(max(1 / float(sharpness), _LOWEST_TEMPERATURE), _HIGHEST_TEMPERATURE)

        self.trained.set_heads(heads)
        frozen = copy.deepcopy(self.trained.aligner).cpu()
        finish_aligner(frozen, data, sample, settings)
        return heads, {"temperature": temperature, "frozen": retrieval_scores(frozen, data, splits.test)}

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.settings.temperature is None and not self.settings.loss_options.keys() & {"temperature", "critic"}:
            self.loss.temperature = self.notes["temperature"]

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        self.set_learning_rate(self.settings.lr * min(1, (self.step_number(index) + 1) / _WARMUP_STEPS))

    def batch_loss(self, batch: tuple[Any, Any, dict[str, Tensor]], index: int) -> Tensor:
        *sides, keys = batch
        return self.loss(*encode_in_chunks(self._sides, sides, self.chunk_size), **keys)

    def validation_mi(self, model: _Network) -> float:
        return self.processes.from_writer(self._measure(model) if self.processes.is_writer else None)

    def _measure(self, model: _Network) -> float:
        embedded = []
        for side, branch in enumerate(self.inputs.branches):
            items, head = self.inputs.items(side, self.checked), model.aligner.side(side)
            rows = branch.with_module(model.encoders[side]).followed_by(head).embed(items, cache=model is self.trained)
            embedded.append(torch.from_numpy(rows).to(self.device))
        return self.bound(embedded[0], embedded[1], _VALIDATION_TEMPERATURES)
