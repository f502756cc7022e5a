"""Small square images, with the factors that made them if those are known."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.arrays import as_numpy, fingerprint, open_arrays, reading
from mirepr.data.builtin import dsprites
from mirepr.data.builtin.sprites import draw_sprites
from mirepr.data.images.files import ImageFiles
from mirepr.data.images.loading import square_batches
from mirepr.data.images.sources import Source, load_images
from mirepr.data.tables.delimited import Sheet, read_sheet
from mirepr.data.tables.reading import TEXT_SUFFIXES, counts_rows, read_table

BUILT_IN = "sprites"


@dataclass(frozen=True)
class FactoredImages:
    images: Tensor  # uint8 of shape (N, C, size, size)
    factors: np.ndarray | None  # of shape (N, factors)
    factor_names: list[str]
    is_built_in: bool = False

    def fingerprint(self) -> str:
        return fingerprint(self.images, *([] if self.factors is None else [self.factors]))

    def describe(self) -> str:
        kind = "sprites that mirepr drew (not dSprites)" if self.is_built_in else "images"
        factors = "no factors" if self.factors is None else f"factors {', '.join(self.factor_names)}"
        return f"{len(self.images):,} {kind} at {self.images.shape[-1]} px, {factors}"


def load_factored(source: Source = None, factors: Any = None, *, image_size: int = 32) -> FactoredImages:
    """Images from anything that `load_images` reads, from "dsprites", or from "sprites", the default.

    Args:
        factors: An array or a file with a row per image. For a folder, a text file with a column of the
            images' file names. The default is the source's array named "factors", or dSprites' own.
    """
    is_named = isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists()
    name = str(source).lower() if is_named else None
    is_built_in = source is None or name == BUILT_IN
    source = draw_sprites() if is_built_in else dsprites.download_dsprites() if name == "dsprites" else source

    if name and name.startswith(("dsprite", "sprite")) and name not in ("dsprites", BUILT_IN):
        raise FileNotFoundError(f"{source} is not a file, a folder, dsprites or {BUILT_IN}")

    images, own, names, files = None, None, None, None
    if isinstance(source, Mapping):
        own, names = source.get("factors"), source.get("factor_names")
    elif isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).suffix.lower() == ".npz":
        with open_arrays(path) as arrays:
            own, names = arrays.get("factors"), arrays.get("factor_names")
            if "imgs" in arrays and "latents_classes" in arrays:
                own = arrays["latents_classes"]
                names = dsprites.FACTOR_NAMES[-own.shape[-1] :] if own.shape[-1] in (5, 6) else None
                images = _squares(dsprites.stream_images(path), len(own), image_size)
    if images is None:
        data = load_images(source, image_size=image_size)
        splits = [data.train, *([data.test] if data.test and own is None else [])]
        images = _squares([split.images for split in splits], sum(map(len, splits)), image_size)
        files = np.concatenate([split.names for split in splits]) if data.train.names.dtype.kind in "UO" else None

    if isinstance(factors, str | os.PathLike):
        own, names = _read_factors(Path(factors).expanduser(), files)
    elif factors is not None:
        own, names = factors, getattr(factors, "columns", None)
    if own is None:
        return FactoredImages(images, None, [])
    return FactoredImages(images, *_varying(own, names, len(images)), is_built_in)


def _squares(parts: Iterable[Tensor | ImageFiles], count: int, size: int) -> Tensor:
    result, filled = None, 0
    for part in parts:
        for batch in square_batches(part, size, 1024, torch.device("cpu")):
            if result is None:
                result = torch.empty(count, *batch.shape[1:], dtype=torch.uint8)
            if filled + len(batch) <= count:
                result[filled : filled + len(batch)] = batch.mul_(255).round_()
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
    columns = [x if x.dtype.kind in "iuf" else np.unique(x.astype(str), return_inverse=True)[1] for x in columns]
    for name, column in zip(names, columns, strict=True):
        if not np.isfinite(column).all():
            raise ValueError(f"{name} has no value in row {np.argmin(np.isfinite(column))} (from 0)")
    varying = [index for index, column in enumerate(columns) if np.ptp(column)]
    if not varying:
        raise ValueError("every factor is constant")
    return np.column_stack([columns[index] for index in varying]), [names[index] for index in varying]


def _read_factors(path: Path, files: np.ndarray | None) -> tuple[np.ndarray, list[str] | None]:
    if path.suffix.lower() not in TEXT_SUFFIXES:
        if files is not None:
            raise ValueError(f"{path} cannot say which row is which image: use a CSV file with a column of file names")
        return read_table(path).features, None
    with reading(path):
        sheet = read_sheet(path, header=None, decimal=None)
        key, rows = (None, slice(None)) if files is None else _match_files(sheet, files)
        columns = {column: sheet.values(column) for column in range(len(sheet.columns)) if column != key}
        # Row numbers and names differ in every row, and are no factors.
        columns = {
            column: x.astype(object)[rows]
            for column, x in columns.items()
            if not (counts_rows(x) if x.dtype.kind == "f" else len(set(x)) == len(x))
        }
        if not columns:
            raise ValueError("it has no column of factors")
    return np.column_stack(list(columns.values())), sheet.names and [sheet.names[column] for column in columns]


def _match_files(sheet: Sheet, files: np.ndarray) -> tuple[int, list[int]]:
    """The column that names the images, and its row for each. A name may lack folders or the suffix."""
    missing = list(files)
    for part in (str, lambda path: path.name, lambda path: path.stem):
        wanted = [part(PurePosixPath(file)).lower() for file in files]
        for column, cells in enumerate(sheet.columns if len(set(wanted)) == len(wanted) else ()):
            given = [part(PurePosixPath(cell.strip().replace("\\", "/"))).lower() for cell in cells]
            row_of = {name: row for row, name in enumerate(given)}
            absent = [file for file, name in zip(files, wanted, strict=True) if name not in row_of]
            if not absent and len(row_of) < len(given):
                raise ValueError(f"it names {next(x for row, x in enumerate(given) if row_of[x] != row)} twice")
            if not absent:
                return column, [row_of[name] for name in wanted]
            missing = min(missing, absent, key=len)
    raise ValueError(f"it needs a column of the images' file names, and no row names {missing[0]}")
