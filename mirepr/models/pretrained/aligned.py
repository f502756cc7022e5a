"""A run of `align` as a model: its two encoders, each followed by its side of the aligner."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mirepr.models.aligner import TUNED_ENCODERS_FILE, load_aligner
from mirepr.models.pretrained.loading import load_model
from mirepr.models.pretrained.model import Model
from mirepr.models.storage import find_file, load_module


def load_aligned(path: Path, device: torch.device) -> Model:
    """From a run on images and captions, or on files of `embed` that an image model and a text model made."""
    aligner = load_aligner(path, device=device)
    makers = [maker for maker in aligner.input_makers if maker and maker.source]
    refusal = ValueError(f"{path} aligns features, and cannot read images and text: use `mirepr retrieve --model`")
    if len(makers) < 2:
        raise refusal
    load = functools.cache(lambda source: load_model(source, device))
    models = [load(maker.source) for maker in makers]
    # Files of features do not say what they were made from, so only one way round may be possible.
    ways: Any = [aligner.reads] if aligner.reads else [["image", "text"], ["text", "image"]]
    ways = [way for way in ways if all(map(getattr, models, way))]
    if len(ways) != 1:
        raise refusal
    branches = [model.branch(modality) for model, modality in zip(models, ways[0], strict=True)]

    if aligner.is_fine_tuned:
        weights = find_file(path, "aligner").with_name(TUNED_ENCODERS_FILE)
        load_module(weights, "encoders", lambda _: nn.ModuleList(branch.module for branch in branches))
    for model, maker in zip(models, makers, strict=True):
        if model.maker.space != maker.space:
            raise ValueError(
                f"{path} was aligned on other features than {maker.source} gives now, "
                "since its weights or its preprocessing differ: align again"
            )
    followed = {branch.modality: branch.followed_by(aligner.side(side)) for side, branch in enumerate(branches)}
    digests = None if aligner.trained_on is None else aligner.trained_on.numpy(force=True).view(np.uint64)
    return Model(followed["image"], followed["text"], str(path), source=str(path), trained_on=digests)
