"""Any model that `embed` and `probe` take, with the way that it reads its data."""

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mirepr.arrays import as_features
from mirepr.data import ImageData, Split, load_images
from mirepr.data.keys import UNLABELLED
from mirepr.data.tables.reading import Table, as_table
from mirepr.evaluation.embedding import embed_images, flops_per_image, scoring_precision
from mirepr.evaluation.embedding_files import Embeddings, Rows
from mirepr.hardware import choose_device
from mirepr.messages import tell
from mirepr.models.encoder import Encoder, create_encoder
from mirepr.models.lookup import expected_input, find_encoder, is_saved_encoder
from mirepr.models.modules import evaluating
from mirepr.models.pretrained.loading import is_pretrained_name, load_model
from mirepr.models.pretrained.model import Model
from mirepr.models.whitening import Whitening
from mirepr.provenance import Maker
from mirepr.training.loop.run_folder import Run
from mirepr.training.tasks.embed.settings import FeatureSettings
from mirepr.training.tasks.embed.texts import Texts, holds_texts, read_texts


class Embedder:
    """Gives plain features. A whitening that the encoder was saved with is `whitening`, for the caller to apply."""

    def __init__(self, settings: FeatureSettings) -> None:
        self.settings = settings
        self.model: Model | nn.Module = _load(settings)

    @property
    def whitening(self) -> Whitening | None:
        return self.model.whitening if isinstance(self.model, Encoder) else None

    @property
    def maker(self) -> Maker:
        if isinstance(self.model, Model):
            return self.model.maker
        assert isinstance(self.model, Encoder)
        given = self.settings.encoder
        if isinstance(given, nn.Module):
            return self.model.plain_maker()
        return self.model.plain_maker(str(Path(given).expanduser().resolve()) if is_saved_encoder(given) else given)

    def read(self, data: Any, *, id: str | None = None) -> ImageData | Texts | Table:
        settings, model = self.settings, self.model
        if isinstance(model, Model):
            is_text = model.image is None or settings.text is not None
            if is_text or (model.text is not None and holds_texts(data, settings.encoding)):
                return read_texts(data, text=settings.text, label=settings.label, id=id, encoding=settings.encoding)
            return load_images(data, scale=(0, 255), label=settings.label, workers=settings.workers)

        if isinstance(model, Encoder) and model.takes_rows:
            run = _run_of(settings.encoder) if data is None else None
            return as_table(data if run is None else run.data_source, "data")
        if settings.text is not None or (not isinstance(data, str | os.PathLike) and holds_texts(data)):
            raise ValueError("this encoder takes images, and the data holds texts: use a text model or a CLIP model")
        expected = expected_input(model)
        if isinstance(model, Encoder) and settings.image_size not in (None, model.image_size):
            raise ValueError(f"the encoder takes {model.image_size} px, so image_size cannot be {settings.image_size}")
        run = _run_of(settings.encoder) if data is None else None
        images = load_images(
            data if run is None else run.data_source,
            image_size=settings.image_size or expected.image_size,
            scale=expected.pixel_scale,
            label=settings.label or (run.settings.get("label") if run else None),
            workers=settings.workers,
        )
        if not isinstance(model, Encoder):  # a bare module takes its size and its bands from the first data
            shape: dict[str, Any] = {"image_size": images.image_size, "in_channels": images.channels}
            self.model = create_encoder(model, pixel_scale=images.scale, **shape)
        return images

    def embed(self, data: ImageData | Texts | Table, precision: str) -> Embeddings:
        if isinstance(data, Table):
            assert isinstance(self.model, Encoder)
            return Embeddings(_embedded_rows(self.model, data), None, [])
        if isinstance(data, Texts):
            assert isinstance(self.model, Model)
            return Embeddings(Rows(self.model.embed_texts(data.texts), data.labels, data.names), None, data.classes)
        train, *test = (Rows(self._features(split, precision), split.labels, split.names) for split in data.splits)
        return Embeddings(train, test[0] if test else None, data.classes)

    def embed_for_probes(self, data: ImageData | Texts | Table, precision: str) -> Embeddings:
        """With a test split, and without the images that neither the probes nor a new whitening would use."""
        if not isinstance(data, ImageData):
            return self.embed(data, precision).with_test_split()
        data = data.for_scoring()
        if data.test is None or not data.can_be_probed:
            raise ValueError("probes need labelled images of two or more classes, such as a folder for each class")
        data = replace(
            data, train=data.train if self.settings.whiten else data.train.labelled(), test=data.test.labelled()
        )
        if precision == "auto" and isinstance(self.model, Encoder):
            precision = scoring_precision(self.model, flops_per_image(self.model) * sum(map(len, data.splits)))
        return self.embed(data, precision)

    def _features(self, images: Split, precision: str) -> np.ndarray:
        if isinstance(self.model, Model):
            return self.model.embed_images(images)
        assert isinstance(self.model, Encoder)
        batch_size, workers = self.settings.batch_size, self.settings.workers
        return embed_images(self.model, images, batch_size=batch_size, workers=workers, precision=precision)


def _embedded_rows(encoder: Encoder, table: Table) -> Rows:
    rows = as_features(table.features_named(encoder.recipe.get("columns")), table.source)
    if rows.shape[1] != encoder.in_channels:
        raise ValueError(f"the encoder takes {encoder.in_channels} features, and {table.source} has {rows.shape[1]}")
    with evaluating(encoder):
        latents = [encoder(part.to(encoder.mean.device)).cpu() for part in torch.tensor(rows).split(8192)]
    names = np.arange(len(rows)) if table.row_names is None else table.row_names
    return Rows(torch.cat(latents).numpy(), np.full(len(rows), UNLABELLED), names)


def _load(settings: FeatureSettings) -> Model | nn.Module:
    given = settings.encoder
    if is_pretrained_name(given):
        if settings.pretrained is not True or settings.image_size is not None:
            raise ValueError("this model has its own weights and image size: pretrained and image_size are for timm's")
        return load_model(given, device=settings.device)
    if isinstance(given, str | os.PathLike):
        options: dict[str, Any] = {"pretrained": settings.pretrained, "image_size": settings.image_size}
        return find_encoder(given, **options, seed=settings.seed, device=settings.device)
    if not isinstance(given, nn.Module):
        raise TypeError(f"the encoder must be a name, a path or a torch.nn.Module, got {type(given).__name__}")
    if settings.device == "auto":
        return given
    device = choose_device(settings.device)
    is_there = all(tensor.device == device for tensor in (*given.parameters(), *given.buffers()))
    return given if is_there else copy.deepcopy(given).to(device)


def _run_of(encoder: Any) -> Run | None:
    """The run whose data is the default for this folder or file. A name or a module has none."""
    if not is_saved_encoder(encoder):
        return None
    path = Path(encoder).expanduser()
    run = Run(path if path.is_dir() else path.parent)
    if run.find_record() is None or not (path.is_dir() or path == run.encoder_file):
        raise ValueError(f"{encoder} is not part of a run, so its data must be given")
    tell(f"Using the data of the run in {run.folder}.")
    return run
