"""Small square images, with the factors that made them if those are known."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mirepr.arrays import as_numpy, fingerprint, open_arrays, reading
from mirepr.data.builtin import dsprites
from mirepr.data.builtin.sprites import draw_sprites
from mirepr.data.images.preprocessing import central_squares
from mirepr.data.images.scale import EIGHT_BIT, PixelScale
from mirepr.data.images.sources import Source, load_images
from mirepr.data.keys import as_keys, as_text
from mirepr.data.tables.file_names import match_file_names
from mirepr.data.tables.frames import is_frame_file, read_frame
from mirepr.data.tables.reading import read_table
from mirepr.data.tables.table import counts_rows
from mirepr.messages import silenced

BUILT_IN = "sprites"


@dataclass(frozen=True)
class FactoredImages:
    """What `load_factored` returns.

    Attributes:
        images: uint8 of shape (N, C, size, size).
        factors: Of shape (N, factors), if they are known. Text becomes the number of its category.
        factor_names: A name for each of those columns.
        scale: The raw values that became black and white.
        files: Each image's file, if they came from files.
    """

    images: Tensor
    factors: np.ndarray | None
    factor_names: list[str]
    is_built_in: bool = False
    scale: PixelScale = EIGHT_BIT
    files: np.ndarray | None = None

    def fingerprint(self) -> str:
        return fingerprint(self.images, *([] if self.factors is None else [self.factors]))

    def describe(self) -> str:
        kind = "sprites that mirepr drew (not dSprites)" if self.is_built_in else "images"
        factors = "no factors" if self.factors is None else f"factors {', '.join(self.factor_names)}"
        return f"{len(self.images):,} {kind} at {self.images.shape[-1]} px, {factors}"


def load_factored(source: Source = None, factors: Any = None, *, image_size: int = 32) -> FactoredImages:
    """Images from anything that `load_images` reads, from "dsprites", or from "sprites", the default.

    Args:
        factors: An array or a file with a row per image. For a folder, a table with a column of the
            images' file names. The default is the source's array named "factors", or dSprites' own.
        image_size: The side to which each image's central square is resized.

    >>> load_factored().factor_names
    ['shape', 'scale', 'orientation', 'x', 'y']
    """
    is_named = isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists()
    name = str(source).lower() if is_named else None
    is_built_in = source is None or name == BUILT_IN
    source = draw_sprites() if is_built_in else dsprites.download_dsprites() if name == "dsprites" else source

    if name and name.startswith(("dsprite", "sprite")) and name not in ("dsprites", BUILT_IN):
        raise FileNotFoundError(f"{source} is not a file, a folder, dsprites or {BUILT_IN}")

    images, own, names, files, scale = None, None, None, None, EIGHT_BIT
    if isinstance(source, Mapping):
        own, names = source.get("factors"), source.get("factor_names")
    elif isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).suffix.lower() == ".npz":
        with open_arrays(path) as arrays:
            own, names = arrays.get("factors"), arrays.get("factor_names")
            if "imgs" in arrays and "latents_classes" in arrays:
                own = arrays["latents_classes"]
                names = dsprites.FACTOR_NAMES[-own.shape[-1] :] if own.shape[-1] in (5, 6) else None
                squares = (central_squares(batch / 255, image_size) for batch in dsprites.stream_images(path))
                images = _as_bytes(squares, len(own))
    if images is None:
        with silenced(is_built_in):
            read = load_images(source, image_size=image_size)
        splits = [read.train, *([read.test] if read.test and own is None else [])]
        squares = (batch for split in splits for batch in split.batches(image_size, 1024))
        images, scale = _as_bytes(squares, sum(map(len, splits))), read.scale
        files = np.concatenate([split.names for split in splits]) if read.train.names.dtype.kind in "UO" else None

    data = FactoredImages(images, None, [], is_built_in, scale, files)
    return with_factors(data, own, names) if factors is None else with_factors(data, factors)


def with_factors(data: FactoredImages, factors: Any, names: Any = None) -> FactoredImages:
    """The data with factors from an array, a data frame or a file."""
    if factors is None:
        return data
    if isinstance(factors, str | os.PathLike):
        factors, names = _read_factors(Path(factors).expanduser(), data.files)
    factors, names = _varying(factors, getattr(factors, "columns", names), len(data.images))
    return replace(data, factors=factors, factor_names=names)


def _as_bytes(batches: Iterable[Tensor], count: int) -> Tensor:
    result, filled = None, 0
    for batch in batches:
        if result is None:
            result = torch.empty(count, *batch.shape[1:], dtype=torch.uint8)
        if filled + len(batch) <= count:
            result[filled : filled + len(batch)] = (batch * 255).round_()
        filled += len(batch)
    if result is None or filled != count:
        raise ValueError(f"there are {filled} images, and factors for {count}")
    return result


def _varying(factors: Any, names: Any, count: int) -> tuple[np.ndarray, list[str]]:
    factors = as_numpy(factors)
    factors = factors[:, None] if factors.ndim == 1 else factors
    if factors.ndim != 2 or len(factors) != count:
        raise ValueError(f"factors must have a row for each of the {count} images, got shape {factors.shape}")
    names = [f"factor {index}" for index in range(factors.shape[1])] if names is None else list(map(str, names))
    if len(names) != factors.shape[1]:
        raise ValueError(f"there are {factors.shape[1]} factors and {len(names)} names for them")
    columns = [np.array(column.tolist()) for column in factors.T]
    for index, name in enumerate(names):
        if columns[index].dtype.kind not in "iuf":
            columns[index] = as_keys(factors[:, index], name).codes
    for name, column in zip(names, columns, strict=True):
        if not np.isfinite(column).all():
            raise ValueError(f"{name} has no value in row {np.argmin(np.isfinite(column))} (from 0)")
    varying = [index for index, column in enumerate(columns) if np.ptp(column)]
    if not varying:
        raise ValueError("every factor is constant")
    return np.column_stack([columns[index] for index in varying]), [names[index] for index in varying]


def _read_factors(path: Path, files: np.ndarray | None) -> tuple[np.ndarray, list[str] | None]:
    if not is_frame_file(path):
        if files is not None:
            raise ValueError(f"{path} cannot say which row is which image: use a table with a column of file names")
        return read_table(path).features, None
    frame = read_frame(path)
    with reading(path):
        key, rows = (None, slice(None)) if files is None else _match_files(frame, files)
        columns = {place: _factor(frame.iloc[:, place]) for place in range(frame.shape[1]) if place != key}
        # Row numbers and names differ in every row, and are no factors.
        columns = {
            place: values.astype(object)[rows]
            for place, values in columns.items()
            if not (counts_rows(values) if values.dtype.kind == "f" else len(set(values)) == len(values))
        }
        if not columns:
            raise ValueError("it has no column of factors")
    has_header = isinstance(frame.columns[0], str)
    return np.column_stack(list(columns.values())), list(frame.columns[list(columns)]) if has_header else None


def _factor(column: pd.Series) -> np.ndarray:
    """Its numbers, or its categories as text."""
    if column.isna().any():
        raise ValueError(f"row {column.isna().idxmax()} has no value in the column {column.name}")
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float)
    texts, spellings = as_text(column), dict[str, str]()
    for row, text in zip(column.index, texts.tolist(), strict=True):
        if (known := spellings.setdefault(text.casefold(), text)) != text:
            raise ValueError(f"row {row} has {text!r}, and another row has {known!r}: spell one category one way")
    return texts


def _match_files(frame: pd.DataFrame, files: np.ndarray) -> tuple[int, np.ndarray]:
    """The column that names the images, and its row for each. A name may lack folders or the suffix."""
    missing = np.arange(len(files))
    # Text is tried first, since row numbers can pass for the names of files that are numbered.
    for place in np.argsort([pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes], kind="stable"):
        cells = as_text(frame.iloc[:, place])
        file_of_row = match_file_names(cells, files)
        matched = np.flatnonzero(file_of_row >= 0)
        named, firsts, counts = np.unique(file_of_row[matched], return_index=True, return_counts=True)
        if len(named) == len(files):
            if counts.max() > 1:
                raise ValueError(f"it names {files[counts.argmax()]} twice")
            return int(place), matched[firsts]
        missing = min(missing, np.setdiff1d(np.arange(len(files)), named), key=len)
    raise ValueError(f"it needs a column of the images' file names, and no row names {files[missing[0]]}")
