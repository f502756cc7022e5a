"""`embed` and `probe`."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mirepr.data import ImageData
from mirepr.evaluation.embedding_files import Embeddings, read_embeddings
from mirepr.evaluation.probes.inputs import read_probe_data
from mirepr.evaluation.scoring import probe_scores, sampled_rank
from mirepr.files import atomic_write, check_output
from mirepr.messages import tell
from mirepr.models.encoder import after_whitening
from mirepr.models.whitening import Whitening
from mirepr.training.schema import takes
from mirepr.training.tasks.embed.embedder import Embedder
from mirepr.training.tasks.embed.settings import EmbedSettings, FeatureSettings, ProbeSettings


@takes(EmbedSettings)
def embed(settings: EmbedSettings) -> np.ndarray:
    """A row of float32 features for each image or text, in order. A test split's rows follow the training split's.

    Each model gets its own preprocessing. A module of your own gets pixels from 0 to 1, and keeps its weights
    and its modes. The file that `out` names records the model, so that other models' features are never
    compared with these.

    >>> import mirepr
    >>> embed(mirepr.create_encoder("convnet"), np.zeros((5, 32, 32, 3), np.uint8), progress=False).shape
    (5, 256)
    """
    out = None if settings.out is None else Path(settings.out).expanduser()
    given = [settings.encoder, settings.data, settings.pretrained, settings.whiten_on]
    if out is not None:
        check_output(out, overwrite=settings.overwrite, inputs=given, suffix=".npz")
    embedder = Embedder(settings)
    data = embedder.read(settings.data, id=settings.id)
    if out is not None and isinstance(data, ImageData):  # a run's own data is known only now
        check_output(out, overwrite=settings.overwrite, inputs=data.paths)

    # Opened first, so that a path that cannot be written fails before the work.
    with nullcontext() if out is None else atomic_write(out, replace=settings.overwrite) as file:
        plain = embedder.embed(data, settings.precision)
        whitening = _chosen_whitening(settings, embedder.whitening, _rows_to_fit(settings, embedder, plain))
        embeddings = plain.whitened(whitening)
        if file is not None:
            maker = after_whitening(embedder.maker, whitening)
            embeddings.write(file, maker if whitening is embedder.whitening else replace(maker, source=None))
    if embeddings.test is None:
        return embeddings.train.x
    tell(f"The first {len(embeddings.train.x):,} rows are the training split, and the rest are the test split.")
    return np.concatenate([embeddings.train.x, embeddings.test.x])


@takes(ProbeSettings)
def probe(settings: ProbeSettings) -> dict[str, Any]:
    """Score a model's features by the kNN and linear probes, on every labelled row.

    The encoder may also be an .npz file of features, as `embed` writes. Data with no labelled test split gives up
    a fifth of each class for one. The scores have the names of a run's metrics, such as `knn_top1` and
    `linear_interval`, and `knn_per_class` and `linear_per_class` are added. Where the features are whitened,
    `backbone_knn_top1` is the kNN accuracy without that.

    >>> import torch
    >>> scores = probe(torch.nn.Flatten(), "shapes", image_size=4, progress=False)
    >>> scores["majority_share"], len(scores["knn_per_class"])
    (0.1, 10)
    """
    if isinstance(settings.encoder, str | os.PathLike) and Path(settings.encoder).suffix.lower() == ".npz":
        if settings.data is not None:
            raise ValueError(f"{settings.encoder} holds embeddings already, so it takes no data")
        plain, saved = read_embeddings(Path(settings.encoder).expanduser()).with_test_split(), None
    else:
        embedder = Embedder(settings)
        plain, saved = embedder.embed_for_probes(embedder.read(settings.data), settings.precision), embedder.whitening
    whitening = _chosen_whitening(settings, saved, plain.train.x if settings.whiten else None)
    final = plain.whitened(whitening)
    assert plain.test is not None and final.test is not None

    arrays = (final.train.x, final.targets(final.train), final.test.x, final.targets(final.test))
    data = read_probe_data(*arrays, shots=settings.shots, seed=settings.seed)
    before = None if whitening is None else data.with_features(plain.train.x, plain.test.x)
    scores = probe_scores(data, before, k=settings.k, seed=settings.seed, device=settings.device, details=True)
    return {**scores, "effective_rank": sampled_rank(plain.train.x)}


def _rows_to_fit(settings: EmbedSettings, embedder: Embedder, plain: Embeddings) -> np.ndarray | None:
    if settings.whiten_on is None:
        return plain.train.x if settings.whiten else None
    if settings.whiten is False:
        raise ValueError("whiten_on names the data to fit a whitening on, so whitening cannot be turned off")
    other = embedder.read(settings.whiten_on)
    return embedder.embed(
        replace(other, test=None) if isinstance(other, ImageData) else other, settings.precision
    ).train.x


def _chosen_whitening(settings: FeatureSettings, saved: Whitening | None, rows: np.ndarray | None) -> Whitening | None:
    """A new one if there are rows to fit it on, and otherwise the saved one unless that was turned off."""
    if rows is None:
        return None if settings.whiten is False else saved
    if len(rows) < 2:
        raise ValueError("a whitening cannot be fitted on one row: name the data to fit it on with whiten_on")
    tell(f"Whitening the features, as fitted on {len(rows):,} training rows without their labels.")
    return Whitening(rows.shape[1]).fit(rows)
