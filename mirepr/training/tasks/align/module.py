"""The Lightning module that trains two towers, stops early, and calibrates their scores."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mirepr.data.tables.paired import PairedData
from mirepr.losses import InfoNCELoss, create_loss
from mirepr.models.aligner import Aligner
from mirepr.training.loop.module import EpochModule
from mirepr.training.tasks.align.settings import TowerSettings

# Small data is passed over several times in an epoch, so that patience means about as much at any size.
_MIN_STEPS_PER_EPOCH = 32
_AVERAGED_STEPS = 50
# Validation scores every pair of its rows, so it takes no more than this many.
_MAX_VALIDATION_ROWS = 4096
_VALIDATION_TEMPERATURES = (0.025, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.4, 1.0)


class TowerModule(EpochModule):
    """Trains `trained`. `average` follows its weights, and `best` is the average at its best epoch."""

    def __init__(self, data: PairedData, train: np.ndarray, validation: np.ndarray, settings: TowerSettings) -> None:
        data.require_pairs(training=train, validation=validation)
        batches = _PairBatches(data, train, settings)
        super().__init__(batches, settings.seed, settings.epochs * len(batches))
        self.settings = settings
        rows = np.random.default_rng(0).permutation(validation)[:_MAX_VALIDATION_ROWS]
        self._validation = data.a[rows], data.b[rows]

        torch.manual_seed(settings.seed)
        shape = {name: getattr(settings, name) for name in ("hidden", "depth", "dim", "dropout", "noise")}
        self.trained = Aligner([data.a.shape[1], data.b.shape[1]], [table.names for table in data.tables], **shape)
        for tower, features in zip(self.trained.towers, (data.a, data.b), strict=True):
            tower.fit_standardisation(features[train])  # type: ignore[operator]
        self.average, self.best = (copy.deepcopy(self.trained).requires_grad_(False) for _ in range(2))
        self.loss = create_loss(
            settings.loss, temperature=settings.temperature, negatives="cross", **settings.loss_options
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.trained.parameters(), self.settings.lr, weight_decay=self.settings.weight_decay, fused=True
        )

    def batch_loss(self, batch: tuple[Tensor, Tensor, Tensor | None], index: int) -> Tensor:
        a, b, ids = batch
        return self.loss(self.trained.towers[0](a), self.trained.towers[1](b), ids=ids)

    @torch.no_grad()
    def on_train_batch_end(self, *_: object) -> None:
        share = 1 / min(_AVERAGED_STEPS, self.global_step)
        for average, current in zip(self.average.parameters(), self.trained.parameters(), strict=True):
            average.lerp_(current, share)

    def epoch_results(self) -> dict[str, float]:
        # InfoNCE's bound at its best temperature: smooth, and the same measure whichever loss is trained.
        x, y = self._embedded(self.average)
        mi = max(InfoNCELoss(temperature).estimate(x, y).mi for temperature in _VALIDATION_TEMPERATURES)
        if all(mi > row["validation_mi"] for row in self.history):
            self.best.load_state_dict(self.average.state_dict())
        return {"validation_mi": mi}

    @property
    def best_epoch(self) -> dict[str, float]:
        return max(self.history, key=lambda row: row["validation_mi"])

    def end_epoch(self) -> None:
        super().end_epoch()
        self._stop_if_stalled()

    def on_train_start(self) -> None:
        self._stop_if_stalled()  # a run may resume from its last epoch

    def _stop_if_stalled(self) -> None:
        if self.history and len(self.history) - self.best_epoch["epoch"] >= self.settings.patience:
            self.trainer.should_stop = True

    def calibrated(self) -> Aligner:
        self.best.pmi_of_cosine.fit(*self._embedded(self.best))
        return self.best.eval()

    def _embedded(self, aligner: Aligner) -> tuple[Tensor, Tensor]:
        a, b = self._validation
        return torch.from_numpy(aligner.embed_a(a)), torch.from_numpy(aligner.embed_b(b))


class _PairBatches:
    def __init__(self, data: PairedData, rows: np.ndarray, settings: TowerSettings) -> None:
        self.data, self.rows, self.seed = data, rows, settings.seed
        self.batches_per_pass = max(1, len(rows) // settings.batch_size)
        self.passes = -(-_MIN_STEPS_PER_EPOCH // self.batches_per_pass)
        self.has_repeated_ids = len(np.unique(data.groups[rows])) < len(rows)

    def __len__(self) -> int:
        return self.passes * self.batches_per_pass

    def epoch(self, epoch: int) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        random, data = np.random.default_rng([self.seed, epoch]), self.data
        for _ in range(self.passes):
            for rows in np.array_split(random.permutation(self.rows), self.batches_per_pass):
                ids = torch.from_numpy(data.groups[rows]) if self.has_repeated_ids else None
                yield torch.from_numpy(data.a[rows]), torch.from_numpy(data.b[rows]), ids
