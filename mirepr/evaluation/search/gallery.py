"""The images that a search looks through: in a folder, or embedded already in an index or a file."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from mirepr.arrays import open_arrays
from mirepr.data import Split
from mirepr.data.images.sources import load_listed
from mirepr.data.tables.reading import read_table
from mirepr.data.tables.table import Table
from mirepr.evaluation.search.from_files import as_index
from mirepr.evaluation.search.index import Index, Kind
from mirepr.files import existing_paths
from mirepr.messages import silenced, tell
from mirepr.models.pretrained.loading import load_model
from mirepr.models.pretrained.model import Model, all_images
from mirepr.provenance import check_same_maker

DEFAULT_MODEL = "google/siglip-base-patch16-224"


class Gallery:
    """The model is loaded, and the images are embedded, only once something needs them.

    Attributes:
        names: Each image's file.
        root: The folder or zip that the names start from, or None if they are paths of their own.
    """

    def __init__(self, source: Any, model: Any, kind: Kind, device: str) -> None:
        self._given_model, self._kind, self._device = model, kind, device
        self._images: Split | None = None
        self._saved = as_index(source) or _from_embeddings(source, kind)
        if self._saved is None:
            self._images = all_images(source, (0, 255))
            folders = [path for path in existing_paths([source]) if path.is_dir() or path.suffix.lower() == ".zip"]
            self.names, self.root = self._images.names, folders[0].resolve() if folders else None
        else:
            self.names, self.root = self._saved.ids, (folder := self._saved.notes.get("folder")) and Path(folder)

    @cached_property
    def model(self) -> Model:
        name, maker = self._given_model, self._saved.made_by if self._saved else None
        if name is None:
            name = DEFAULT_MODEL if self._saved is None else maker and maker.source
            if name is None:
                raise ValueError("the gallery does not record a model that can be loaded: give its model with --model")
            tell(f"The model is {name}.")
        model = load_model(name, self._device)
        if maker is not None:
            check_same_maker({"the gallery": maker, "the query": model.maker})
        return model

    @cached_property
    def index(self) -> Index:
        if self._saved is not None:
            return self._saved
        features = self.model.embed_images(self._images)
        index = Index(Table(features, made_by=self.model.maker), self.names, kind=self._kind)
        index.notes["folder"] = self.root and str(self.root)
        return index

    def file(self, row: int) -> Path:
        return (self.root or Path()) / str(self.names[row])

    def pictures(self, rows: list[int], side: int) -> list[Image.Image]:
        """Each shrunk to fit a square of that side."""
        images = self._reread(rows) if self._images is None else self._images.select(rows)
        return [ImageOps.contain(picture, (side, side)) for picture in images.pictures(side)]

    def _reread(self, rows: list[int]) -> Split:
        names = [str(self.names[row]) for row in rows]
        try:
            with silenced():
                return load_listed(self.root, names) if self.root else all_images(names, (0, 255))
        except (OSError, ValueError) as error:
            raise ValueError(
                f"a contact sheet needs the images where they were: search their folder ({error})"
            ) from error

    def rows_named_like(self, file: Path) -> np.ndarray:
        """The images that have the file's own name, in any folder."""
        names = (str(name).replace("\\", "/").rpartition("/")[2] for name in self.names.tolist())
        return np.flatnonzero([name.casefold() == file.name.casefold() for name in names])


def _from_embeddings(source: Any, kind: Kind) -> Index | None:
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() != ".npz":
        return None
    with open_arrays(Path(source).expanduser()) as arrays:
        are_embeddings = "names_train" in arrays and "format_version" in arrays
    return Index(read_table(source), kind=kind) if are_embeddings else None
