"""The Lightning modules that train two sides to agree, and stop early on validation pairs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mirepr.data.tables.paired import PairedData
from mirepr.losses import InfoNCELoss, create_loss
from mirepr.models.aligner import Aligner, standardisation
from mirepr.models.modules import evaluating
from mirepr.stopping import BestAverage, best_check, has_stalled
from mirepr.training.loop.module import EpochModule
from mirepr.training.tasks.align.settings import TOWER_DIM, TowerSettings
from mirepr.training.tasks.align.splits import Splits, match_keys

CURVES = {"loss": "loss", "validation_mi": "MI on validation pairs (nats)"}
_AVERAGED_STEPS = 50
_VALIDATION_TEMPERATURES = (0.025, 0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.4, 1.0)


class PairBatches:
    """The training pairs in random batches. Each is both sides' inputs, and what says which rows match."""

    # Small data is passed over several times in an epoch, so that patience means about as much at any size.
    least_steps = 32

    def __init__(self, data: PairedData, rows: np.ndarray, settings: TowerSettings) -> None:
        self.data, self.rows, self.seed = data, rows, settings.seed
        self.batches_per_pass = max(1, len(rows) // settings.batch_size)
        self.passes = -(-self.least_steps // self.batches_per_pass)
        self.keys, self.key_name = match_keys(data, settings), "labels" if settings.supervised else "ids"
        self.has_repeated_keys = len(np.unique(self.keys[rows])) < len(rows)

    def __len__(self) -> int:
        return self.passes * self.batches_per_pass

    def rows_of(self, epoch: int) -> Iterator[np.ndarray]:
        random = np.random.default_rng([self.seed, epoch])
        for _ in range(self.passes):
            yield from np.array_split(random.permutation(self.rows), self.batches_per_pass)

    def epoch(self, epoch: int) -> Iterator[tuple[Any, Any, dict[str, Tensor]]]:
        for rows in self.rows_of(epoch):
            yield torch.from_numpy(self.data.a[rows]), torch.from_numpy(self.data.b[rows]), self.named_keys(rows)

    def named_keys(self, rows: np.ndarray) -> dict[str, Tensor]:
        return {self.key_name: torch.from_numpy(self.keys[rows])} if self.has_repeated_keys else {}


class PairModule(EpochModule):
    """Trains `trained`. `average` follows its weights, and `best` is the average at its best epoch."""

    def __init__(
        self, trained: nn.Module, batches: PairBatches, splits: Splits, settings: TowerSettings, **for_loss: Any
    ) -> None:
        super().__init__(batches, settings.seed, settings.epochs * len(batches))
        self.settings, self.checked, self.trained = settings, splits.checked, trained
        self._weights = BestAverage(trained, _AVERAGED_STEPS)
        self.average, self.best = self._weights.average, self._weights.best
        self._checked_labels = torch.from_numpy(batches.keys[self.checked]) if settings.supervised else None
        options = {"temperature": settings.temperature, "negatives": "cross", **for_loss}
        self.loss = create_loss(settings.loss, **options | settings.loss_options)

    def validation_mi(self, model: Any) -> float:
        raise NotImplementedError

    def bound(self, x: Tensor, y: Tensor, temperatures: tuple[float, ...] = _VALIDATION_TEMPERATURES) -> float:
        """InfoNCE's bound at its best temperature: smooth, and the same measure whichever loss is trained."""
        if self._checked_labels is None:
            return max(InfoNCELoss(temperature).estimate(x, y).mi for temperature in temperatures)
        labels = self._checked_labels.to(x.device)
        losses = (InfoNCELoss(temperature, negatives="cross")(x, y, labels=labels) for temperature in temperatures)
        return math.log(len(x)) - float(min(losses))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = [x for x in (*self.trained.parameters(), *self.loss.parameters()) if x.requires_grad]
        return torch.optim.AdamW(weights, self.settings.lr, weight_decay=self.settings.weight_decay, fused=True)

    def on_train_batch_end(self, *_: object) -> None:
        self._weights.update(self.global_step)

    @property
    def scores(self) -> list[float]:
        """On validation, before training and then after each epoch."""
        return [self.notes.get("starting_mi", -math.inf), *(row["validation_mi"] for row in self.history)]

    @property
    def best_epoch(self) -> int:
        return best_check(self.scores)

    def epoch_results(self) -> dict[str, float]:
        mi = self.validation_mi(self.average)
        self._weights.keep_if_best([*self.scores, mi])
        return {"validation_mi": mi}

    def end_epoch(self) -> None:
        super().end_epoch()
        self._stop_if_stalled()

    def on_train_start(self) -> None:
        self._stop_if_stalled()  # a run may resume from its last epoch

    def _stop_if_stalled(self) -> None:
        if has_stalled(self.scores, self.settings.patience):
            self.trainer.should_stop = True


class TowerModule(PairModule):
    """Trains an aligner's two towers on fixed features."""

    best: Aligner

    def __init__(self, data: PairedData, splits: Splits, settings: TowerSettings) -> None:
        torch.manual_seed(settings.seed)
        shape = {name: getattr(settings, name) for name in ("hidden", "depth", "dim", "dropout", "noise")}
        shape["dim"] = settings.dim or TOWER_DIM
        widths, columns = [data.a.shape[1], data.b.shape[1]], [table.names for table in data.tables]
        aligner = Aligner(widths, columns, **shape)
        for tower, features in zip(aligner.towers, (data.a, data.b), strict=True):
            tower.mean, tower.gain = standardisation(features[splits.train])
        super().__init__(aligner, PairBatches(data, splits.train, settings), splits, settings)
        self._validation = [torch.from_numpy(features[self.checked]) for features in (data.a, data.b)]
        for tower in aligner.towers if settings.compile else ():
            tower.compile()

    def batch_loss(self, batch: tuple[Tensor, Tensor, dict[str, Tensor]], index: int) -> Tensor:
        a, b, keys = batch
        towers: Any = self.trained.towers
        return self.loss(towers[0](a), towers[1](b), **keys)

    def validation_mi(self, model: Aligner) -> float:
        self._validation = [rows.to(self.device) for rows in self._validation]
        with evaluating(model):
            return self.bound(*(model.side(side)(rows) for side, rows in enumerate(self._validation)))
