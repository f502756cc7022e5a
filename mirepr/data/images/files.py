"""Image files, loose or in zip archives, decoded as a person sees them."""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor


class Archive:
    """A zip file that each process opens for itself, since forked readers would share one position."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._opened: dict[int, zipfile.ZipFile] = {}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Archive, (self.path,)

    def open(self) -> zipfile.ZipFile:
        if os.getpid() not in self._opened:
            try:
                self._opened[os.getpid()] = zipfile.ZipFile(self.path)
            except zipfile.BadZipFile as error:
                raise ValueError(f"cannot read {self.path}: {error}") from error
        return self._opened[os.getpid()]


class ImageFile(NamedTuple):
    name: str  # with forward slashes, from the root of its folder or archive
    container: str | Archive

    def __str__(self) -> str:
        return f"{self.container.path if isinstance(self.container, Archive) else self.container}/{self.name}"

    def shorter_side(self) -> int:
        with self._opened() as image:
            return min(image.size)

    def read(self, at_least: int | None = None) -> Image.Image:
        """The upright RGB image. A JPEG may come smaller, though no side is cut below `at_least`."""
        with self._opened() as image:
            if at_least is not None:
                image.draft(None, (at_least, at_least))
            image.load()
            if image.format != "PNG" or image.info:  # asking a bare PNG for its orientation is slow
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)

    def read_square(self, size: int) -> np.ndarray:
        """The central square, as uint8 of shape (3, size, size)."""
        image = self.read(at_least=2 * size)
        if image.size != (size, size):
            image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
        return np.asarray(image).transpose(2, 0, 1)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        try:
            container = self.container
            source = io.BytesIO(container.open().read(self.name)) if isinstance(container, Archive) else str(self)
            with Image.open(source) as image:
                yield image
        except (OSError, SyntaxError, ValueError, zipfile.BadZipFile, Image.DecompressionBombError) as error:
            reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise ValueError(f"cannot read {self}: {reason}") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow would clip these to 8 bits instead of scaling them.
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, dtype=np.float32)
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(frozen=True)
class ImageFiles:
    """Files that are read when they are needed."""

    files: Sequence[ImageFile]

    def __len__(self) -> int:
        return len(self.files)

    def __str__(self) -> str:
        return "\n".join(ascii(file.name) for file in self.files)

    def select(self, rows: Sequence[int] | np.ndarray) -> "ImageFiles":
        return ImageFiles([self.files[row] for row in rows])

    def read_squares(self, size: int) -> Tensor:
        pixels = np.empty((len(self), 3, size, size), dtype=np.uint8)
        for row, file in enumerate(self.files):
            pixels[row] = file.read_square(size)
        return torch.from_numpy(pixels)
