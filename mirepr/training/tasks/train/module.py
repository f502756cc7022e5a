"""The Lightning module that trains an encoder on several views of each image."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import timm.optim
import torch
from torch import Tensor, nn

from mirepr.data.images.collection import Split
from mirepr.data.images.preprocessing import with_channels
from mirepr.data.images.views import ViewBatch, ViewBatches
from mirepr.data.keys import UNLABELLED
from mirepr.losses import PairLoss
from mirepr.losses.gradient_cache import encode_in_chunks
from mirepr.models.encoder import Encoder, projection_head
from mirepr.regularizers import TotalCorrelationLoss
from mirepr.training.loop.module import EpochModule
from mirepr.training.loop.optimizers import create_optimizer
from mirepr.training.tasks.train.adapting import freeze_norms
from mirepr.training.tasks.train.health import FeatureWatch, has_collapsed, warn_of_collapse
from mirepr.training.tasks.train.objective import build_loss, loss_of_views, takes_all_views


class _Network(nn.Sequential):
    """An encoder and a head. It returns the head's output, then the encoder's."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self[0](images)
        return self[1](features), features


class _SideBySide(nn.Sequential):
    """A `_Network`'s two outputs as one tensor, which is what the gradient cache holds."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self[0](images), dim=1)


class ContrastiveModule(EpochModule):
    """An encoder, a projection head and a loss. `settings` are `TrainSettings` with every choice made."""

    def __init__(self, encoder: Encoder, images: Split, batches: ViewBatches, settings: Any) -> None:
        super().__init__(batches, settings.seed, settings.steps or 1)
        self.settings, self.views = settings, batches.views
        # A backbone may know a head that suits its features better than SimCLR's does.
        make_head = partial(projection_head, encoder.num_features)
        make_head = make_head if callable(settings.encoder) else getattr(encoder.backbone, "projection_head", make_head)
        head = nn.Identity() if settings.keep_head else make_head(settings.projection_dim)
        self.network = _Network(encoder, head)
        if settings.freeze_norms:
            freeze_norms(encoder.backbone)
        self.loss = build_loss(settings)
        self.total_correlation = TotalCorrelationLoss(gather_distributed=True)
        self.has_unused_parameters = callable(settings.encoder) or callable(settings.loss)
        # A caller's module may call view(), which needs the usual layout.
        self._layout = torch.contiguous_format if callable(settings.encoder) else torch.channels_last
        if not callable(settings.encoder):
            self.network.to(memory_format=self._layout)  # type: ignore[call-overload]
        self._takes_all_views = takes_all_views(self.loss)
        self._watch = FeatureWatch(images.labels, batches.batch_size)
        # An unlabelled image is a class of its own.
        self._labels = np.where(images.labels == UNLABELLED, -1 - np.arange(len(images)), images.labels)
        self._has_warned = False
        self.configure_optimizers()  # a mistake in its options should show before a folder is touched

    @property
    def encoder(self) -> Any:
        return self.network[0]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        settings, name = self.settings, self.settings.optimizer.lower()
        if name not in timm.optim.list_optimizers():
            raise ValueError(
                f"unknown optimizer {name!r}; use adamw, muon, sgd or another of timm.optim.list_optimizers()"
            )
        try:
            return create_optimizer(
                self, name, **{"lr": settings.lr, "weight_decay": settings.weight_decay, **settings.optimizer_options}
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"the {name} optimizer does not take these options: {error}") from error

    def transfer_batch_to_device(self, batch: ViewBatch, *_: Any) -> ViewBatch:
        return batch  # the views are made on the device

    def on_train_batch_start(self, batch: ViewBatch, index: int) -> None:
        step, warmup = self.step_number(index), round(self.settings.warmup * self.total_steps)
        decay = (1 + math.cos(math.pi * (step - warmup) / max(1, self.total_steps - warmup))) / 2
        peak = self.settings.optimizer_options.get("lr", self.settings.lr)
        self._lr = peak * ((step + 1) / warmup if step < warmup else decay)
        self.set_learning_rate(self._lr)

    def batch_loss(self, batch: ViewBatch, index: int) -> Tensor:
        rows, (outputs, features) = batch.rows, self._encode(batch.views)
        projected = outputs.float().chunk(self.views)
        features = features[: len(rows)].float()  # of one view only, so that the rows are independent
        self._watch.keep(features, rows)
        self._last_pair = [view.detach() for view in projected[:2]]
        named = {"labels": torch.from_numpy(self._labels[rows]).to(self.device)} if self.settings.supervised else {}
        with torch.autocast(self.device.type, enabled=False):
            if (
                self.step_number(index) + 1 == min(self._watch.first_steps, self.total_steps)
                and features.isfinite().all()
            ):
                self.notes["first_rank"] = self._watch.rank()
            loss = loss_of_views(self.loss, projected, all_at_once=self._takes_all_views, **named)
            if self.settings.tc_weight:
                self._tc = self.total_correlation(features)
                loss = loss + self.settings.tc_weight * self._tc
        return loss

    def _encode(self, views: Tensor) -> Sequence[Tensor]:
        views = with_channels(views, self.encoder.in_channels).contiguous(memory_format=self._layout)
        if not self.settings.chunk_size:
            return self.network(views)
        parts = encode_in_chunks([_SideBySide(self.network)], views.chunk(self.views), self.settings.chunk_size)
        return torch.cat(parts).tensor_split([self.settings.projection_dim], dim=1)

    def epoch_results(self) -> dict[str, float]:
        results = self._watch.scores()
        self._check_for_collapse(results["effective_rank"])
        if isinstance(self.loss, PairLoss):
            results["mi"] = self.loss.estimate(*self._last_pair).mi
        if self.settings.tc_weight:
            results["total_correlation"] = float(self._tc.detach())
        return {**results, "lr": self._lr}

    def _check_for_collapse(self, rank: float) -> None:
        highest = max(rank, self.notes.get("first_rank", 0), *(row.get("effective_rank", 0) for row in self.history))
        classes = len(np.unique(self._labels[self._labels >= 0])) if self.settings.supervised else None
        if has_collapsed(rank, highest, classes) and self.global_rank == 0 and not self._has_warned:
            self._has_warned = True
            is_contrastive = isinstance(self.loss, PairLoss)
            warn_of_collapse(rank, highest, len(self.history) + 1, self.settings.lr, is_contrastive=is_contrastive)
