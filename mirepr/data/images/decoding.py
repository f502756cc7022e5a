"""From an image file's bytes to raw values of shape (bands, height, width), as a person sees it and at full depth."""

import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

LARGEST_JPEG_PIXELS = 500_000_000
# A larger JPEG is always decoded at a reduced size. This is also the limit on the values in a TIFF with many bands.
_LARGEST_DECODED_PIXELS = 180_000_000
# Pillow knows these formats, and leaves their pixels to other programs.
_UNDECODED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MISPLACED_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd9\xff]")
_LIMIT_LOCK = threading.Lock()
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def image_suffixes() -> set[str]:
    """What Pillow reads, with any plug-in that the program has registered."""
    known = Image.registered_extensions().items()
    return {suffix for suffix, name in known if name in Image.OPEN and name not in _UNDECODED_FORMATS}


def is_jpeg(content: bytes) -> bool:
    return content.startswith(b"\xff\xd8\xff")


def decode(content: bytes, at_least: int | None = None) -> np.ndarray:
    """A JPEG may come smaller, though no side is cut below `at_least`."""
    with _as_value_error():
        if content.startswith(_TIFF_STARTS) and (bands := _tiff_bands(content)) is not None:
            return bands
        image = _open(content)
        if image.format == "PNG" and image.mode in ("RGB", "RGBA") and str(image.tile[0].args).endswith(";16B"):
            return _deep_png(content)
        if image.format == "JPEG" and at_least is None and image.width * image.height > _LARGEST_DECODED_PIXELS:
            at_least = min(image.size) // 4
        if at_least is not None:
            image.draft(None, (at_least, at_least))
        return picture_values(image)


def checked_jpeg_size(content: bytes) -> tuple[int, int]:
    """Its upright height and width. It is decoded only if it does not end as a whole JPEG does."""
    with _as_value_error():
        image = _open(content)
        width, height = image.size
        last_scan = max(0, content.rfind(b"\xff\xda"))
        if not content.endswith(b"\xff\xd9") or _MISPLACED_JPEG_MARKER.search(content, last_scan + 2):
            image.draft(None, (1, 1))
            image.load()
        return (width, height) if _orientation(image) > 4 else (height, width)


def picture_values(image: Image.Image) -> np.ndarray:
    """Upright, with transparency laid on white. Grey has one band, and colour three."""
    image.load()
    if turn := _UPRIGHTING.get(_orientation(image)):
        image = image.transpose(turn)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 8 bits
        values = np.asarray(image)
        return values.astype(values.dtype.newbyteorder("="), copy=False)[None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))[None]
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)


@contextmanager
def _as_value_error() -> Iterator[None]:
    """Decoders raise errors of many types on damaged files."""
    try:
        yield
    except Image.UnidentifiedImageError as error:
        raise ValueError("it is not an image") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, the limit") from error
    except (ValueError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(str(error) or "it is damaged") from error


def _open(content: bytes) -> Any:
    if not is_jpeg(content):
        return Image.open(io.BytesIO(content), formats=_formats(len(Image.ID)))
    try:
        image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    except Image.DecompressionBombError:  # the largest photos take little memory at a reduced size
        with _without_pillows_limit():
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(content))
    if image.width * image.height > LARGEST_JPEG_PIXELS:
        raise ValueError(f"it has over {LARGEST_JPEG_PIXELS:,} pixels, the limit")
    return image


@contextmanager
def _without_pillows_limit() -> Iterator[None]:
    with _LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


@cache
def _formats(_registered: int) -> list[str]:
    """Those to try, found again whenever a plug-in changes how many are registered."""
    Image.init()
    return sorted(set(Image.ID) - _UNDECODED_FORMATS, key=lambda name: (name != "PNG", Image.ID.index(name)))


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG" and not image.info:  # asking a bare PNG is slow
        return 1
    try:
        found = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata says nothing against the pixels
        return 1
    return found if found in _UPRIGHTING else 1


def _deep_png(content: bytes) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour. Told that the bytes are in the other order, it keeps the low one."""
    high, low = _open(content), _open(content)
    low.tile = [tile._replace(args=tile.args.replace(";16B", ";16L")) for tile in low.tile]
    values = (np.asarray(high).astype(np.uint16) << 8 | np.asarray(low)).transpose(2, 0, 1)
    if len(values) == 3:
        return values
    colour, opacity = values[:3], values[3] / 65535
    return (colour * opacity + colour.max() * (1 - opacity)).round().astype(np.uint16)


def _tiff_bands(content: bytes) -> np.ndarray | None:
    """The values of a TIFF that Pillow would refuse, or cut to 8 bits or to fewer bands. Otherwise None."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        series = file.series[0]
        page = series.keyframe
        shape = [(axis, length) for axis, length in zip(series.axes, series.shape, strict=True) if length > 1]
        is_stack = series.kind not in ("generic", "uniform") and series.size > page.size
        has_alpha = any(sample != tifffile.EXTRASAMPLE.UNSPECIFIED for sample in page.extrasamples)
        has_extra_bands = len(page.extrasamples) > has_alpha
        is_grey = page.samplesperpixel == 1 and page.dtype in ("uint16", "int32", "float32")
        if not is_stack and not has_extra_bands and (is_grey or (page.bitspersample <= 8 and page.dtype != "int8")):
            return None
        if series.size > 4 * _LARGEST_DECODED_PIXELS:
            raise ValueError(f"it has over {4 * _LARGEST_DECODED_PIXELS:,} values, the limit")
        values = series.asarray().squeeze() if is_stack else page.asarray()
    axes = "".join(axis for axis, _ in shape) if is_stack else page.axes
    if values.ndim > 3:
        raise ValueError(f"it has shape {values.shape}, and an image has a height, a width and bands")
    if values.ndim < 3:
        return np.atleast_2d(values)[None]
    # An array that was saved as it stood has no names for its axes, and its bands are at the end that is not square.
    is_last = axes[2] == "S" or ("Q" in axes and bands_are_last(values.shape))
    return values.transpose(2, 0, 1) if is_last else values


def bands_are_last(shape: tuple[int, ...]) -> bool:
    """Whether one image's shape is (height, width, bands), and not (bands, height, width)."""
    first, middle, last = shape
    if (first <= 4) != (last <= 4):
        return last <= 4
    if (first == middle) != (middle == last):
        return first == middle
    if last <= 4 or last < min(first, middle):
        return True
    if first < min(middle, last):
        return False
    raise ValueError(
        f"an image of shape {shape} could have its {first} bands first or its {last} bands last: "
        "say which with load_images(data, channels_last=)"
    )
