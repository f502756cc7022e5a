"""Training on from pretrained weights without losing what they know."""

import numpy as np
import torch
from torch import Tensor, nn

from mirepr.data import Split
from mirepr.data.splits import hold_out
from mirepr.evaluation import knn_probe, linear_probe
from mirepr.evaluation.embedding import embed_images, flops_per_image, scoring_precision, whitened
from mirepr.messages import silenced, tell
from mirepr.models.encoder import Encoder
from mirepr.models.whitening import MAX_FEATURES, Whitening
from mirepr.training.tasks.train.settings import TrainSettings

_SHARE_WITHOUT_LABELS = 0.5
_MOST_IMAGES, _SPLITS, _HELD_OUT = 1500, 3, 1 / 3
# A smaller gain on these few images may well be a loss on others.
_LEAST_GAIN = 0.01


def freeze_norms(model: nn.Module) -> None:
    """Keep BatchNorm's statistics. Those of small, distorted views do not fit the images that are embedded later."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()


def copy_weights(encoder: Encoder) -> dict[str, Tensor]:
    weights = encoder.backbone.state_dict()
    return {name: x.to("cpu", copy=True) for name, x in weights.items() if x.is_floating_point()}


def blend_with_start(
    encoder: Encoder, start: dict[str, Tensor], images: Split, settings: TrainSettings
) -> dict[str, float]:
    """Move the weights back to `trained_share` of the way from the start, as in WiSE-FT (Wortsman et al., 2022).

    With no share, the labels of these training images choose one. It returns the share, as a metric.
    """
    share, trained = settings.trained_share, copy_weights(encoder)

    def move_to(share: float) -> None:
        blend = {name: torch.lerp(start[name], trained[name], share) for name in start}
        encoder.backbone.load_state_dict(blend, strict=False)

    def scores_at(share: float) -> np.ndarray:
        move_to(share)
        return _held_out_scores(encoder, sample, settings)

    sample = _labelled_sample(images)
    if share is None and not _can_choose(sample):
        share = _SHARE_WITHOUT_LABELS
        tell("keeping half of what training changed, since there are too few labels to check it by")
    elif share is None:
        tell(f"checking what training changed, by the labels of {len(sample):,} training images")
        at_start = scores_at(0)
        gains = {each: scores_at(each) - at_start for each in (0.5, 1.0)}
        safe = {each: gain.sum() for each, gain in gains.items() if gain.min() >= _LEAST_GAIN}
        share = max(safe, key=safe.__getitem__, default=0.0)
        tell(f"keeping {share:.0%} of the change" if share else "training did not help, so the starting weights stay")
    move_to(share)
    return {"trained_share": share}


def _labelled_sample(images: Split) -> Split:
    """Whole classes are left out before any gets so few images that it cannot be learned."""
    labelled = images.labelled()
    rows = np.random.default_rng(0).permutation(len(labelled))
    labels = labelled.labels[rows]
    kept_classes = labels[np.sort(np.unique(labels, return_index=True)[1])][: _MOST_IMAGES // 10]
    return labelled.select(np.sort(rows[np.isin(labels, kept_classes)][:_MOST_IMAGES]))


def _can_choose(sample: Split) -> bool:
    return int((np.bincount(sample.labels) >= 2).sum()) >= 2


def _held_out_scores(encoder: Encoder, sample: Split, settings: TrainSettings) -> np.ndarray:
    """The kNN and linear accuracies, as means over a few splits."""
    precision = scoring_precision(encoder, flops_per_image(encoder) * len(sample))
    x, y = embed_images(encoder, sample, workers=settings.workers, precision=precision), sample.labels
    if settings.whiten and encoder.num_features <= MAX_FEATURES:
        x = whitened(x, Whitening(encoder.num_features).fit(x))
    splits = [hold_out(y, _HELD_OUT, seed) for seed in range(_SPLITS)]
    with silenced():
        scores = [
            [probe(x[~held], y[~held], x[held], y[held]).top1 for probe in (knn_probe, linear_probe)] for held in splits
        ]
    return np.mean(scores, axis=0)
