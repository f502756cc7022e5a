"""Scoring an encoder as a run does: on a sample that is small enough to take minutes at most."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mirepr.data import ImageData, Split
from mirepr.data.keys import UNLABELLED, Keys
from mirepr.evaluation.embedding import embed_images, flops_per_image, scoring_precision, whitened
from mirepr.evaluation.probes.inputs import ProbeData, places_in_class, read_probe_data
from mirepr.evaluation.probes.knn import run_knn
from mirepr.evaluation.probes.linear import run_linear
from mirepr.evaluation.probes.rank import effective_rank
from mirepr.messages import tell
from mirepr.models.encoder import Encoder
from mirepr.models.whitening import FIT_ROWS, MAX_FEATURES, Whitening

# The limits are counts and not times, so that a run's sample is the same on a busy machine.
_MOST_IMAGES, _LEAST_IMAGES, _TEST_PART = 60_000, 600, 1 / 6
_MOST_PIXELS, _MOST_NUMBERS = 12_000 * 224**2, 60_000 * 2048
_MOST_FLOPS_ON_CPU, _MOST_FLOPS_ELSEWHERE = 15e12, 1e15
_MOST_WEIGHT_ROWS = 2.5e10  # rows × features × classes, which is the cost of one pass of the linear probe
_ROWS_FOR_RANK, _WIDEST_FOR_RANK = 25_600, 4096


@dataclass(frozen=True)
class Sample:
    """Some of a data set's images, with their features before and after the encoder's whitening."""

    train: Split
    test: Split | None
    classes: list[str]
    train_features: np.ndarray
    test_features: np.ndarray | None
    plain_train_features: np.ndarray
    plain_test_features: np.ndarray | None
    device: torch.device


def embed_sample(
    encoder: Encoder, data: ImageData, *, whiten: bool, probes: bool = True, workers: int | None = None
) -> Sample:
    """Embed a sample once. With `whiten`, fit a whitening on its training images, and set it on the encoder."""
    flops = flops_per_image(encoder)
    train, test = _draw_sample(encoder, data, flops, probes=probes and data.can_be_probed)
    precision = scoring_precision(encoder, flops * (len(train) + len(test or ())))
    plain_train = embed_images(encoder, train, workers=workers, precision=precision)
    plain_test = embed_images(encoder, test, workers=workers, precision=precision) if test else None
    if whiten and encoder.num_features > MAX_FEATURES:
        tell(f"The encoder's {encoder.num_features:,} features are too many to whiten, so they stay as they are.")
    elif whiten:
        encoder.set_whitening(Whitening(encoder.num_features).fit(plain_train))
    train_features = whitened(plain_train, encoder.whitening)
    test_features = None if plain_test is None else whitened(plain_test, encoder.whitening)
    device = encoder.mean.device
    return Sample(train, test, data.classes, train_features, test_features, plain_train, plain_test, device)


def score_sample(sample: Sample, *, seed: int = 0) -> dict[str, Any]:
    """The scores under the names that metrics.json gives them. With no test images there is only the rank."""
    rank = {"effective_rank": sampled_rank(sample.plain_train_features)}
    if sample.test is None or sample.plain_test_features is None:
        return rank
    train_y, test_y = (Keys(split.labels, np.array(sample.classes)) for split in (sample.train, sample.test))
    data = read_probe_data(sample.train_features, train_y, sample.test_features, test_y)
    is_whitened = sample.train_features is not sample.plain_train_features
    plain = data.with_features(sample.plain_train_features, sample.plain_test_features) if is_whitened else None
    return {**probe_scores(data, plain, seed=seed, device=sample.device), **rank}


def probe_scores(
    data: ProbeData,
    plain: ProbeData | None,
    *,
    k: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    details: bool = False,
) -> dict[str, Any]:
    """Both probes' scores, each with its probe's name in front. `details` adds k, C and each class's score.

    If the features are whitened, `plain` is the same rows before that.
    """
    knn, linear = run_knn(data, k=k, device=device), run_linear(data, seed=seed, device=device)
    scores: dict[str, Any] = {}
    for probe, result in {"knn": knn, "linear": linear}.items():
        main, *others = [(f"{probe}_{name}", x) for name, x in result.scores.items() if name != "majority_share"]
        scores.update([main, (f"{probe}_interval", list(result.interval)), *others])
    if plain is not None:
        name, score = next(iter(run_knn(plain, k=k, device=device).scores.items()))
        scores[f"backbone_knn_{name}"] = score
    if data.task == "classification":
        scores["majority_share"] = knn.majority_share
    scores |= {"probe_train_images": len(data.train_x), "probe_test_images": len(data.test_x)}
    if details:
        scores |= {"knn_k": knn.k, "linear_c": linear.c}
        scores |= {"knn_per_class": knn.per_class, "linear_per_class": linear.per_class}
    return scores


def sampled_rank(features: np.ndarray) -> float:
    """The effective rank of evenly spaced rows. Its time grows with the cube of the shorter side."""
    most_rows = _WIDEST_FOR_RANK if features.shape[1] > _WIDEST_FOR_RANK else _ROWS_FOR_RANK
    return effective_rank(features[:: -(-len(features) // most_rows)])


def _draw_sample(encoder: Encoder, data: ImageData, flops: int, *, probes: bool) -> tuple[Split, Split | None]:
    most_flops = _MOST_FLOPS_ON_CPU if encoder.mean.is_cpu else _MOST_FLOPS_ELSEWHERE
    limits = (_MOST_PIXELS / encoder.image_size**2, most_flops / max(flops, 1), _MOST_NUMBERS / encoder.num_features)
    count = int(max(_LEAST_IMAGES, min(_MOST_IMAGES, *limits)))
    if data.test is None or not probes:
        return _select(data.train, min(count, FIT_ROWS)), None

    labelled, test = int((data.train.labels != UNLABELLED).sum()), data.test.labelled()
    most_rows = int(_MOST_WEIGHT_ROWS / (encoder.num_features * len(data.classes)))
    # Whichever split is smaller than its part leaves the rest to the other.
    train_count = min(labelled, count - min(len(test), round(count * _TEST_PART)), most_rows)
    train_count = max(train_count, min(labelled, len(data.classes)))
    test_count = min(len(test), max(count - train_count, round(count * _TEST_PART)))
    if (train_count, test_count) != (labelled, len(test)):
        parts = f"{train_count:,} of the {labelled:,} labelled training images and {test_count:,} of the {len(test):,}"
        tell(f"scoring on {parts} test images; `mirepr probe` scores them all")
    # Unlabelled images fill what room is left, for the whitening.
    spare = max(0, min(count - test_count, FIT_ROWS) - train_count) if train_count == labelled else 0
    return _select(data.train, train_count + spare), _select(test, test_count, keep_every_class=False)


def _select(split: Split, count: int, *, keep_every_class: bool = True) -> Split:
    """A seeded sample with the classes in proportion. Unlabelled images are taken last."""
    if count >= len(split):
        return split
    places, sizes = places_in_class(split.labels, seed=0), np.bincount(split.labels + 1)[split.labels + 1]
    turns = (places + (0 if keep_every_class else np.random.default_rng(0).random(len(split)))) / sizes
    return split.select(np.sort(np.argsort(turns + (split.labels == UNLABELLED), kind="stable")[:count]))
