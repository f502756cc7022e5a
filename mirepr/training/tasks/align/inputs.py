"""What `align` and `audit` learn from: two tables of features, or images and captions with an encoder for each."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from mirepr.data.tables.paired import PairedData, read_pairs
from mirepr.models.aligner import Aligner
from mirepr.training.loop.run_folder import Record
from mirepr.training.tasks.align.settings import TowerSettings, holds_images

_Settings = TypeVar("_Settings", bound=TowerSettings)
_FOR_IMAGES = ("image_encoder", "text_encoder", "column", "fine_tune")


@dataclass(frozen=True, eq=False)
class Features:
    """Two tables of features.

    Attributes:
        pairs: Which rows belong together, with their ids and labels.
        paths: What was read, so that none of it is written over.
        own_splits: Each pair's split, if the data names one.
    """

    pairs: PairedData
    paths: list[Any]
    own_splits: np.ndarray | None = None

    def fingerprint(self, *more: np.ndarray) -> str:
        return self.pairs.fingerprint(*more)

    def embedded(self) -> PairedData:
        return self.pairs

    def record_in(self, aligner: Aligner, seen: np.ndarray) -> None:
        """Tells an aligner what made its features, and what it needs to know of the pairs that it has `seen`."""
        aligner.input_makers = [table.made_by for table in self.pairs.tables]

    def describe(self) -> dict[str, np.ndarray]:
        """Columns that say which pair each is."""
        pairs, rows = self.pairs, np.arange(len(self.pairs))
        origins = {name: x for name, x in (("row_a", pairs.rows_a), ("row_b", pairs.rows_b)) if (x != rows).any()}
        return {"row": rows, **({} if pairs.ids is None else {"id": pairs.ids}), **origins}

    def names(self) -> list[np.ndarray]:
        """For each side, what a list of matches calls each pair's row."""
        pairs = self.pairs
        return [rows if pairs.ids is None else pairs.ids for rows in (pairs.rows_a, pairs.rows_b)]


def read_inputs(settings: _Settings, earlier: Record | None, device: torch.device) -> tuple[Features, _Settings]:
    """The pairs, and the settings with any encoders chosen."""
    if holds_images(settings.a):
        from mirepr.training.tasks.align.captioned import read_captioned  # features need none of its libraries

        return read_captioned(settings, device)
    for name in _FOR_IMAGES:
        if getattr(settings, name, None):
            raise ValueError(f"{name} goes with a folder or a zip of images, and the first input is not one")
    if settings.b is None:
        raise ValueError("give two sets of features, or a folder of images and their captions")
    pairs = read_pairs(settings.a, settings.b, settings.ids, settings.labels)
    paths = [settings.a, settings.b, *(table.source for table in pairs.tables)]
    return Features(pairs.as_released() if earlier and earlier.format_version == 1 else pairs, paths), settings
