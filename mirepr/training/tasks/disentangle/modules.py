"""The Lightning modules of `disentangle`: the default, by sparse change, and the paper's form."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.models.encoder import Encoder
from mirepr.regularizers import AffineWarp, InfoMaxTCLoss, MarginalLowerBound, PixelNoise, batch_lower_bound
from mirepr.regularizers.changes import OneChange
from mirepr.regularizers.sparse_change import SparseChangeLoss
from mirepr.training.loop.module import EpochModule
from mirepr.training.loop.optimizers import create_optimizer
from mirepr.training.tasks.disentangle.neighbours import Observations

# Against a posterior SD of 1, a latent whose means spread less than this carries under 0.02 nats.
ACTIVE_SD = 0.2
# The mean distance between unrelated rows, in nats, below which a latent has died.
_ACTIVE_DISTANCE = 0.25
_CRITIC_LR = 0.02


def as_inputs(stored: Tensor) -> Tensor:
    """Pixels from 0 to 1, or rows of features as they are."""
    return stored if stored.is_floating_point() else stored / 255


class RandomBatches:
    """Inputs, then any given neighbours. An epoch has a set number of steps, so a run's length ignores the data's."""

    def __init__(self, observations: Observations, settings: Any) -> None:
        self.images, self.settings = observations.data.images, settings
        self.groups = np.arange(len(self.images))[:, None] if observations.pairs is None else observations.pairs

    def __len__(self) -> int:
        return self.settings.steps_per_epoch

    def epoch(self, epoch: int) -> Iterator[list[Tensor]]:
        random, count = np.random.default_rng([self.settings.seed, epoch]), len(self.groups)
        for _ in range(len(self)):
            chosen = self.groups[random.choice(count, min(count, self.settings.batch_size), replace=False)]
            yield [as_inputs(self.images[rows]) for rows in chosen.T]


class LatentModule(EpochModule):
    """What the two forms share. `settings` are `DisentangleSettings` with every choice made."""

    loss: Any

    def __init__(self, encoder: Encoder, observations: Observations, settings: Any) -> None:
        batches = RandomBatches(observations, settings)
        super().__init__(batches, settings.seed, settings.epochs * len(batches))
        self.encoder, self.settings = encoder, settings
        self._terms: list[dict[str, Tensor]] = []

    def are_active(self, latents: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return create_optimizer(self, "muon", lr=self.settings.lr, momentum=0.9)

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        self._done = self.step_number(index) / self.total_steps
        self.set_learning_rate(self.settings.lr * min(1, 2 * (1 - self._done)))

    @property
    def _ramp(self) -> float:
        """At full weight from the start, the penalties close latents before they have found anything to carry."""
        return min(1, self._done / self.settings.ramp) if self.settings.ramp else 1

    def epoch_results(self) -> dict[str, float]:
        terms, self._terms = self._terms, []
        return {name: float(torch.stack([step[name] for step in terms]).mean()) for name in terms[0]}


class SparseChangeModule(LatentModule):
    def __init__(self, encoder: Encoder, observations: Observations, settings: Any) -> None:
        super().__init__(encoder, observations, settings)
        self.loss = SparseChangeLoss(settings.latents, settings.tc_weight, settings.latent_cost)
        self.change = OneChange(settings.changes) if observations.pairs is None else None
        if self.change:
            with torch.random.fork_rng(devices=[]):
                self.change.check(as_inputs(observations.data.images[:2]))
        self._are_rows = observations.are_rows

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = create_optimizer(self.encoder, "muon", lr=self.settings.lr, momentum=0.9)
        scale = _CRITIC_LR / self.settings.lr if self.settings.lr else 0
        optimizer.add_param_group({"params": list(self.loss.parameters()), "lr_scale": scale})
        return optimizer

    def batch_loss(self, batch: list[Tensor], index: int) -> Tensor:
        both = torch.cat([batch[0], self.change(batch[0])] if self.change else batch)
        # Noise hides the traces that making a neighbour leaves. Uniform noise is the quickest to draw.
        spread = self.settings.noise * 12**0.5 * (self.encoder.std if self._are_rows else 1)
        latents, neighbours = self.encoder(both + spread * (torch.rand_like(both) - 0.5)).chunk(2)
        loss = self.loss(latents, neighbours, penalty_scale=self._ramp)
        self._terms.append(self.loss.terms)
        return loss

    @torch.no_grad()
    def are_active(self, latents: np.ndarray) -> np.ndarray:
        shuffled = torch.tensor(np.random.default_rng(0).permutation(latents))
        return (self.loss.cpu().critic.distances(shuffled, shuffled.roll(1, 0)).mean(0) >= _ACTIVE_DISTANCE).numpy()


class InfoMaxModule(LatentModule):
    def __init__(self, encoder: Encoder, observations: Observations, settings: Any) -> None:
        super().__init__(encoder, observations, settings)
        warp = AffineWarp(settings.shift, settings.rotation, settings.stretch, settings.noise)
        self.loss = InfoMaxTCLoss(
            settings.tc_weight,
            settings.smoothness_weight,
            tc_budget=settings.tc_budget,
            smoothness_budget=settings.smoothness_budget,
            perturbation=self._with_noise if observations.are_rows else warp,
            lower_bound=MarginalLowerBound(settings.latents) if settings.lower_bound == "js" else batch_lower_bound,
        )

    def _with_noise(self, rows: Tensor) -> Tensor:
        return rows + self.encoder.std * PixelNoise(self.settings.noise)(torch.zeros_like(rows))

    def batch_loss(self, batch: list[Tensor], index: int) -> Tensor:
        loss = self.loss(self.encoder, batch[0], tc_scale=self._ramp)
        self._terms.append(self.loss.terms)
        return loss

    def are_active(self, latents: np.ndarray) -> np.ndarray:
        return latents.std(0) >= ACTIVE_SD
