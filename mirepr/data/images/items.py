"""Images that are read one at a time: files, or the items of a list or a Dataset."""

import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from mirepr.arrays import as_numpy
from mirepr.data.images.decoding import bands_are_last, checked_jpeg_size, decode, is_jpeg, picture_values
from mirepr.data.images.files import ImageFile
from mirepr.data.images.scale import FULL_BYTES, ValueRange, measure_range
from mirepr.data.images.workers import generators_restored, seed_generators

IMAGE_KEYS = ("images", "image", "imgs", "img", "x", "data", "pixel_values", "arr_0")
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "class", "category", "fine_label", "arr_1")


class Inspection(NamedTuple):
    """What a first reading learns of one image."""

    shape: tuple[int, ...]  # bands, height and width
    digest: int
    values: ValueRange
    is_picture: bool  # a file or a PIL image, and not an array
    label: Any
    raw: np.ndarray | None


@dataclass(frozen=True)
class Items:
    """Each item is an image, or a tuple or dict with an image and perhaps a label."""

    sequence: Sequence[Any]
    runs_user_code: bool = False
    label_key: str | None = None
    channels_last: bool | None = None

    def __len__(self) -> int:
        return len(self.sequence)

    def isolated(self) -> AbstractContextManager[None]:
        """A block for reading in, after which the caller's random state is as it was."""
        return generators_restored() if self.runs_user_code else nullcontext()

    def read(self, row: int, at_least: int | None = None, *, seed: int | None = None) -> np.ndarray:
        """Raw values of shape (bands, height, width). A JPEG may come smaller, with no side below `at_least`."""
        with self._naming(row):
            return self._values(self._fetch(row, seed)[0], at_least)

    def inspect(self, row: int, wanted: tuple[int, ...] | None) -> Inspection:
        """A JPEG is decoded only if its shape is the one that is `wanted`."""
        with self._naming(row):
            image, label = self._fetch(row, None)
            if isinstance(image, bytes) and is_jpeg(image):
                shape = (3, *checked_jpeg_size(image))
                raw = self._values(image, None) if shape == wanted else None
                return Inspection(shape, digest_of(image), FULL_BYTES, True, label, raw)
            raw, is_picture = np.ascontiguousarray(self._values(image, None)), isinstance(image, bytes | Image.Image)
            values = FULL_BYTES if is_picture and raw.dtype == np.uint8 else measure_range(raw)
            return Inspection(
                raw.shape, digest_of(raw), values, is_picture, label, raw if raw.shape == wanted else None
            )

    def name(self, row: int) -> str:
        item = None if self.runs_user_code else self.sequence[row]
        return str(item) if isinstance(item, ImageFile | str | os.PathLike) else f"item {row}"

    @contextmanager
    def _naming(self, row: int) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            raise ValueError(f"cannot read {self.name(row)}: {error}") from error

    def _fetch(self, row: int, seed: int | None) -> tuple[Any, Any]:
        if self.runs_user_code:
            seed_generators(row if seed is None else seed)
        image, label = _image_and_label(self.sequence[row], self.label_key)
        if isinstance(image, Mapping):  # as Hugging Face stores an image
            image = image.get("bytes") or image.get("path")
        if isinstance(image, str | os.PathLike):
            image = ImageFile(str(Path(image).expanduser()), "")
        return image.content() if isinstance(image, ImageFile) else image, label

    def _values(self, image: Any, at_least: int | None) -> np.ndarray:
        if isinstance(image, bytes):
            values = decode(image, at_least)
            return np.broadcast_to(values, (3, *values.shape[1:])) if len(values) == 1 else values
        if isinstance(image, Image.Image):
            return picture_values(image)
        if isinstance(image, list | tuple) and image and isinstance(image[0], Tensor | Image.Image):
            raise ValueError("it holds several views. Give a Dataset of plain images, and its transform as transform=")
        values = as_numpy(image)
        if values.ndim not in (2, 3):
            found = f"has shape {values.shape}" if values.ndim else f"is of type {type(image).__name__}"
            raise ValueError(f"an image must be a file, a PIL image or an array of two or three axes, and this {found}")
        if values.ndim == 2:
            return values[None]
        is_last = bands_are_last(values.shape) if self.channels_last is None else self.channels_last
        return values.transpose(2, 0, 1) if is_last else values


def digest_of(content: bytes | np.ndarray) -> int:
    """64 bits that are equal for copies."""
    digest = hashlib.sha256(content if isinstance(content, bytes) else np.ascontiguousarray(content).data)
    if isinstance(content, np.ndarray):
        digest.update(b"%d %d" % content.shape[1:])
    return int.from_bytes(digest.digest()[:8], "little")


def find_key(keys: Sequence[Any], wanted: Sequence[str]) -> Any:
    """The first of `wanted` that is among `keys` in any letter case, as `keys` spell it, or None."""
    spellings = {str(key).strip().lower(): key for key in keys}
    return next((spellings[name.lower()] for name in wanted if name.lower() in spellings), None)


def _image_and_label(item: Any, label_key: str | None) -> tuple[Any, Any]:
    if isinstance(item, ImageFile):
        return item, None
    if isinstance(item, Mapping) and set(item) != {"bytes", "path"}:
        keys = list(item)
        image_key = find_key(keys, IMAGE_KEYS) or next((key for key in keys if _is_image(item[key])), None)
        found_label = find_key(keys, [label_key] if label_key else LABEL_KEYS)
        if image_key is None or (label_key and found_label is None):
            raise ValueError(f"it has no {'image' if image_key is None else repr(label_key)} among {keys}")
        return item[image_key], _plain(item.get(found_label))
    if isinstance(item, tuple) or (isinstance(item, list) and item and _is_image(item[0])):
        return item[0], _plain(item[1]) if len(item) > 1 else None
    return item, None


def _is_image(value: Any) -> bool:
    is_stored = isinstance(value, Mapping) and set(value) == {"bytes", "path"}
    return is_stored or isinstance(value, Image.Image | os.PathLike) or getattr(value, "ndim", 0) in (2, 3)


def _plain(label: Any) -> Any:
    """One class as a Python value. What is no class, such as a mask or some boxes, becomes an Ellipsis."""
    if isinstance(label, Tensor | np.ndarray | np.generic):
        values = as_numpy(label)
        is_one_hot = values.ndim == 1 and np.count_nonzero(values) == 1 and values.max() == 1
        return values.item() if values.size == 1 else int(values.argmax()) if is_one_hot else ...
    return label if label is None or isinstance(label, int | float | str | bytes) else ...


def is_instance(value: Any, module: str, *names: str) -> bool:
    """isinstance, for classes of a library that is imported only if the caller uses it."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)
