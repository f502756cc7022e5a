"""Images and their captions as pairs, with the encoders that turn them into features."""

import functools
import json
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch

from mirepr.arrays import as_features
from mirepr.data.captions import Captions, read_captions
from mirepr.data.images.sources import load_images
from mirepr.data.keys import as_keys
from mirepr.data.tables.paired import PairedData, read_pairs
from mirepr.messages import tell
from mirepr.models.aligner import Aligner
from mirepr.models.pretrained.loading import load_model
from mirepr.models.pretrained.model import Branch, Model
from mirepr.training.tasks.align.inputs import Features
from mirepr.training.tasks.align.settings import IMAGE_ENCODER, TEXT_ENCODER, TowerSettings

_Settings = TypeVar("_Settings", bound=TowerSettings)


@dataclass(frozen=True, eq=False, kw_only=True)
class Captioned(Features):
    """A pair for each caption. Until they are `embedded`, the pairs hold no features."""

    captions: Captions
    models: tuple[Model, Model]

    @property
    def branches(self) -> tuple[Branch, Branch]:
        return self.models[0].branch("image"), self.models[1].branch("text")

    def items(self, side: int, rows: np.ndarray) -> Any:
        """These pairs' images for side 0, or their captions for side 1."""
        if side == 1:
            return [self.captions.texts[row] for row in rows]
        return self.captions.images.select(self.captions.image_rows[rows])

    def fingerprint(self, *more: np.ndarray) -> str:
        """Of the files and the encoders, since features differ in their last digits from one device to another."""
        words = json.dumps([self.captions.texts, [model.maker.space for model in self.models]])
        digests = self.captions.images.digests[self.captions.image_rows]
        return self.pairs.fingerprint(digests, np.frombuffer(words.encode(), np.uint8), *more)

    def embedded(self, rows: np.ndarray | None = None) -> PairedData:
        """With `rows`, the other pairs' features are zeros."""
        rows, sides = np.arange(len(self.pairs)) if rows is None else rows, []
        for side, branch in enumerate(self.branches):
            features = branch.embed(self.items(side, rows))
            sides.append(np.zeros((len(self.pairs), features.shape[1]), np.float32))
            sides[-1][rows] = as_features(features, f"what {self.models[side].description} gives")
        return replace(self.pairs, a=sides[0], b=sides[1])

    def record_in(self, aligner: Aligner, seen: np.ndarray) -> None:
        aligner.input_makers, aligner.reads = [model.maker for model in self.models], ["image", "text"]
        aligner.trained_on = torch.from_numpy(np.unique(self.items(0, seen).digests).view(np.int64))

    def describe(self) -> dict[str, np.ndarray]:
        files, captions = self.names()
        return {"row": np.arange(len(files)), "file": files, "caption": captions}

    def names(self) -> list[np.ndarray]:
        return [self.captions.names[self.captions.image_rows], np.array(self.captions.texts, dtype=object)]


def read_captioned(settings: _Settings, device: torch.device) -> tuple[Captioned, _Settings]:
    captions = read_captions(settings.a, settings.b, column=settings.column, encoding=settings.encoding)
    image_rows = captions.image_rows

    def per_caption(values: Any) -> Any:
        if isinstance(values, str):
            return captions.column(values)
        is_per_image = values is not None and len(image_rows) != len(values) == len(captions.images)
        return np.asarray(values)[image_rows] if is_per_image else values

    ids = _first_of_copies(captions)[image_rows] if settings.ids is None else per_caption(settings.ids)
    # These stand in for features, and order an id's pairs in the same way whatever the order of the file.
    files, texts = (as_keys(x, "captions").codes[:, None] for x in (captions.names[image_rows], captions.texts))
    pairs = replace(read_pairs(files, texts, ids, per_caption(settings.labels)), rows_a=image_rows)

    names, models = _encoders(settings, device)
    tell(f"images go through {models[0].description}, and captions through {models[1].description}")
    images = load_images(captions.images, scale=models[0].branch("image").pixel_scale).train
    inputs = Captioned(
        pairs,
        [*captions.paths, *names.values()],
        None if captions.splits is None else captions.splits[image_rows],
        captions=replace(captions, images=images),
        models=models,
    )
    return inputs, settings.with_values(names)


def _first_of_copies(captions: Captions) -> np.ndarray:
    """For each image, the first name among its copies. That id keeps them on one side of a split."""
    order = np.argsort(captions.names)
    _, first, copies = np.unique(captions.images.digests[order], return_index=True, return_inverse=True)
    return captions.names[order][first][copies][np.argsort(order)]


def _encoders(settings: TowerSettings, device: torch.device) -> tuple[dict[str, Any], tuple[Model, Model]]:
    """Their names as settings, and the models. A model for both images and text serves both sides."""
    load: Any = functools.cache(lambda name: load_model(name, device))
    image_name, text_name = settings.image_encoder, settings.text_encoder
    image_name = image_name or (text_name if text_name and load(text_name).image else IMAGE_ENCODER)
    text_name = text_name or (image_name if load(image_name).text else TEXT_ENCODER)
    models = load(image_name), load(text_name)
    models[0].branch("image"), models[1].branch("text")  # each refuses a model of the wrong kind
    return {"image_encoder": image_name, "text_encoder": text_name}, models
