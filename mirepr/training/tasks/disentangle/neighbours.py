"""What `disentangle` trains on: images or rows of features, and any neighbours that the user has."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mirepr.arrays import as_features, as_numpy, fingerprint, open_arrays, reading
from mirepr.data.factored import FactoredImages, load_factored, with_factors
from mirepr.data.tables.file_names import match_file_names
from mirepr.data.tables.frames import is_frame_file, read_frame
from mirepr.data.tables.reading import as_table
from mirepr.data.tables.table import Table
from mirepr.training.tasks.disentangle.settings import DisentangleSettings

_ROW_ARRAYS = ("features", "rows", "x")
_IMAGE_NAME = re.compile(r".*\.(png|jpe?g|tiff?|bmp|webp|gif|avif|jp2|p[gp]m)", re.IGNORECASE)


@dataclass(frozen=True)
class Observations:
    """Rows of features are held as float images of one pixel, with a band for each feature."""

    data: FactoredImages
    pairs: np.ndarray | None  # of shape (M, 2): rows that differ in few ways
    columns: list[str] | None = None

    @property
    def are_rows(self) -> bool:
        return self.data.images.is_floating_point()

    def fingerprint(self) -> str:
        own = self.data.fingerprint()
        return own if self.pairs is None else fingerprint(np.frombuffer(own.encode(), np.uint8), self.pairs)

    def describe(self) -> str:
        count, width = self.data.images.shape[:2]
        found = f"{count:,} rows of {width:,} features" if self.are_rows else self.data.describe()
        return found if self.pairs is None else f"{found}; {len(self.pairs):,} pairs of neighbours"


def read_observations(source: Any, settings: DisentangleSettings) -> Observations:
    stored = _small_arrays(source)
    if (table := _as_rows(source, stored)) is None:
        data, columns = load_factored(source, settings.factors, image_size=settings.image_size), None
    else:
        rows = torch.tensor(as_features(table.features, table.source))[:, :, None, None]
        factors = stored.get("factors") if settings.factors is None else settings.factors
        names = stored.get("factor_names") if settings.factors is None else None
        data, columns = with_factors(FactoredImages(rows, None, [], files=table.row_names), factors, names), table.names
    if len(data.images) < 2:
        raise ValueError(f"training needs at least two images or rows, got {len(data.images)}")

    given = stored.get("pairs") if settings.pairs is None else settings.pairs
    if settings.ordered and given is not None:
        raise ValueError("give neighbours as pairs or as frames in order, not both")
    observations = Observations(data, None, columns)
    if settings.ordered:
        return replace(observations, pairs=_consecutive(len(data.images), None if table else data.files))
    return observations if given is None else replace(observations, pairs=_checked_pairs(given, data))


def _small_arrays(source: Any) -> Mapping[str, Any]:
    """Those of a dict or an .npz file that are not images."""
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).suffix.lower() == ".npz":
        with open_arrays(path) as arrays:
            return {name: arrays[name] for name in arrays if name in (*_ROW_ARRAYS, "pairs", "factors", "factor_names")}
    return source if isinstance(source, Mapping) else {}


def _as_rows(source: Any, stored: Mapping[str, Any]) -> Table | None:
    """The table of features that the source is, or None if it holds images."""
    if "images" not in stored and (name := next((x for x in _ROW_ARRAYS if np.ndim(stored.get(x, 0)) == 2), None)):
        return as_table(stored[name], name)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.suffix.lower() == ".npy" and path.is_file():
        with reading(path):
            is_flat = np.load(path, mmap_mode="r").ndim == 2
        return as_table(path, "data") if is_flat else None
    frame = read_frame(path) if path and is_frame_file(path) else source
    if hasattr(frame, "iloc") and any(_IMAGE_NAME.fullmatch(str(cell)) for cell in frame.iloc[0]):
        return None
    return as_table(source, "data") if isinstance(frame, Table) or getattr(frame, "ndim", 0) == 2 else None


def _consecutive(count: int, files: np.ndarray | None) -> np.ndarray:
    """Files go by the numbers in their names, so that frame 10 follows frame 9, and each folder is a sequence."""
    if files is None:
        return np.column_stack([np.arange(count - 1), np.arange(1, count)])

    def place(row: int) -> list[Any]:
        parts = re.split(r"(\d+)", Path(files[row]).name)
        return [str(Path(files[row]).parent), *(int(x) if index % 2 else x for index, x in enumerate(parts))]

    order = np.array(sorted(range(count), key=place))
    folders = np.array([str(Path(name).parent) for name in files[order]])
    pairs = np.column_stack([order[:-1], order[1:]])[folders[:-1] == folders[1:]]
    return _enough(pairs)


def _checked_pairs(given: Any, data: FactoredImages) -> np.ndarray:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        given = read_frame(path) if is_frame_file(path) else as_table(path, "pairs").features
    pairs, count = as_numpy(given), len(data.images)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            f"pairs must have shape (M, 2), with the rows of two neighbours on each line, got {pairs.shape}"
        )
    if pairs.dtype.kind in "UO":
        if data.files is None:
            raise ValueError("pairs holds names, and this data has none: give the numbers of the rows, from 0")
        rows = match_file_names(pairs.ravel().astype(str), data.files)
    else:
        rows = np.where((pairs % 1 == 0) & (pairs >= 0) & (pairs < count), pairs, -1).astype(np.int64).ravel()
    if (rows < 0).any():
        wrong = pairs.ravel().tolist()[np.argmax(rows < 0)]
        raise ValueError(f"pairs has {wrong!r}, which names none of the {count:,} images or rows; they count from 0")
    return _enough(rows.reshape(-1, 2))


def _enough(pairs: np.ndarray) -> np.ndarray:
    if len(pairs) < 2:
        raise ValueError(f"training needs at least two pairs of neighbours, got {len(pairs)}")
    return pairs
