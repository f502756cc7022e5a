"""`disentangle`: from images to a few independent latents, with no decoder and no labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.data import load_images
from mirepr.data.factored import BUILT_IN, FactoredImages, load_factored
from mirepr.data.images.sources import describe_source
from mirepr.evaluation import dci, factorvae_score, mig, plot_information, plot_selectivity, sap
from mirepr.evaluation.disentanglement.factors import read_codes
from mirepr.evaluation.embedding import embed_images
from mirepr.messages import silenced, tell
from mirepr.models.encoder import Encoder, create_encoder
from mirepr.models.momentnet import MOMENTNET
from mirepr.regularizers import AffineWarp, InfoMaxTCLoss, MarginalLowerBound, batch_lower_bound
from mirepr.training.loop.fitting import run_task
from mirepr.training.loop.module import EpochModule
from mirepr.training.loop.optimizers import create_optimizer
from mirepr.training.loop.processes import joined_processes
from mirepr.training.loop.resuming import Claim, resumed_settings
from mirepr.training.loop.run_folder import LOOP_FILES, Run
from mirepr.training.schema import takes
from mirepr.training.tasks.disentangle.settings import DisentangleSettings

# Against a posterior SD of 1, a latent whose means spread less than this carries under 0.02 nats.
ACTIVE_SD = 0.2
_MOST_SCORED = 50_000
_CURVES = {"information": "I(X;Y) (nats)", "total_correlation": "TC (nats)", "smoothness": "smoothness KL (nats)"}


@takes(DisentangleSettings)
def disentangle(settings: DisentangleSettings) -> Run:
    """Train an encoder with `InfoMaxTCLoss`, and score it if the factors are known. It resumes as `train` does.

    `load_encoder(run.folder)` gives the encoder.
    """
    run = Run(settings.out)
    settings, earlier = resumed_settings(run, "disentangle", settings)
    data, factors = run.data_source if earlier and settings.data is None else settings.data, settings.factors
    with joined_processes(settings.device, alone=True) as processes:
        images = load_factored(data, factors, image_size=settings.image_size)
        if len(images.images) < 2:
            raise ValueError(f"training needs at least two images, got {len(images.images)}")
        if images.factors is not None:  # what the metrics would refuse should show before the training
            read_codes(np.zeros((len(images.factors), settings.latents)), images.factors)
        torch.manual_seed(settings.seed)
        module = InfoMaxModule(images.images, settings)
        if settings.compile:
            module.encoder.compile()

        def finish() -> dict[str, Any]:
            encoder, scored = module.encoder.to(processes.device), scored_part(images)
            with silenced():
                latents = embed_images(encoder, load_images(scored.images).train)
            is_active = latents.std(0) >= ACTIVE_SD
            unpruned = latents.copy()
            if is_active.any():
                encoder.backbone.switch_off(torch.from_numpy(~is_active))
                latents *= is_active
            encoder.save(run.encoder_file)
            found: dict[str, Any] = {"active_latents": int(is_active.sum()), "images": len(images.images)}
            found |= {name: module.history[-1][name] for name in _CURVES}
            if scored.factors is None:
                return found
            tell("scoring the latents")
            plot_selectivity(latents, scored.factors, scored.factor_names, run.folder / "selectivity.png")
            plot_information(latents, scored.factors, scored.factor_names, run.folder / "information.png")
            found["mig_before_switch_off"] = mig(unpruned, scored.factors).score
            return {**score_latents(latents, scored), **found, "built_in_data": images.is_built_in}

        tell(images.describe())
        claim = Claim(
            run,
            "disentangle",
            settings,
            data_fingerprint=images.fingerprint(),
            files=[*LOOP_FILES, run.encoder_file.name, "selectivity.png", "information.png"],
            data=BUILT_IN if data is None else describe_source(data),
            inputs=[data, factors],
        )
        run_task(claim, module, processes, finish=finish, curves=_CURVES)
    return run


def scored_part(data: FactoredImages) -> FactoredImages:
    """The same random images for every run."""
    rows = np.sort(np.random.default_rng(0).permutation(len(data.images))[:_MOST_SCORED])
    return FactoredImages(data.images[rows], None if data.factors is None else data.factors[rows], data.factor_names)


def score_latents(latents: np.ndarray, data: FactoredImages) -> dict[str, Any]:
    gap, trees = mig(latents, data.factors), dci(latents, data.factors)
    return {
        "mig": gap.score,
        "dci": trees.score,
        "sap": sap(latents, data.factors).score,
        "factorvae_score": factorvae_score(latents, data.factors).score,
        "dci_completeness": trees.completeness,
        "dci_informativeness": trees.informativeness,
        "best_latents": {
            data.factor_names[factor]: {"latent": int(column.argmax()), "share": float(column.max())}
            for factor, column in zip(gap.factors, gap.matrix.T, strict=True)
        },
    }


class RandomBatches:
    """Pixels from 0 to 1. An epoch has a set number of steps, so that a run's length ignores the data's."""

    def __init__(self, images: Tensor, settings: DisentangleSettings) -> None:
        self.images, self.settings = images, settings

    def __len__(self) -> int:
        return self.settings.steps_per_epoch

    def epoch(self, epoch: int) -> Iterator[Tensor]:
        random, count = np.random.default_rng([self.settings.seed, epoch]), len(self.images)
        for _ in range(len(self)):
            yield self.images[random.choice(count, min(count, self.settings.batch_size), replace=False)] / 255


class InfoMaxModule(EpochModule):
    def __init__(self, images: Tensor, settings: DisentangleSettings) -> None:
        super().__init__(RandomBatches(images, settings), settings.seed, settings.epochs * settings.steps_per_epoch)
        self.settings = settings
        self.encoder: Encoder = create_encoder(
            MOMENTNET,
            image_size=settings.image_size,
            in_channels=images.shape[1],
            normalize=True,
            latents=settings.latents,
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.loss = InfoMaxTCLoss(
            settings.tc_weight,
            settings.smoothness_weight,
            tc_budget=settings.tc_budget,
            smoothness_budget=settings.smoothness_budget,
            perturbation=AffineWarp(settings.shift, settings.rotation, settings.stretch, settings.noise),
            lower_bound=MarginalLowerBound(settings.latents) if settings.lower_bound == "js" else batch_lower_bound,
        )
        self._terms: list[dict[str, Tensor]] = []

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return create_optimizer(self, "muon", lr=self.settings.lr, momentum=0.9)

    def on_train_batch_start(self, batch: Tensor, index: int) -> None:
        self._done = self.step_number(index) / self.total_steps
        self.set_learning_rate(self.settings.lr * min(1, 2 * (1 - self._done)))

    def batch_loss(self, images: Tensor, index: int) -> Tensor:
        # At full weight from the start, the TC term closes latents before they have found anything to carry.
        ramp = min(1, self._done / self.settings.ramp) if self.settings.ramp else 1
        loss = self.loss(self.encoder, images, tc_scale=ramp)
        self._terms.append(self.loss.terms)
        return loss

    def epoch_results(self) -> dict[str, float]:
        terms, self._terms = self._terms, []
        return {name: float(torch.stack([step[name] for step in terms]).mean()) for name in terms[0]}
