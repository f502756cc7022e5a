"""One scale from a data set's raw values to pixels."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class PixelScale(NamedTuple):
    """The raw values that become 0 and 1."""

    black: float
    white: float


EIGHT_BIT = PixelScale(0.0, 255.0)
UNIT = PixelScale(0.0, 1.0)
# Resizing leaves floats a little outside their range, by up to this share of it.
_OVERSHOOT = 0.05
# Pixels that were normalised by a mean and a standard deviation stay within this of zero.
_NORMALISED_BOUND = 8


class ValueRange(NamedTuple):
    """The lowest and highest raw value of some images."""

    low: float
    high: float
    is_uint8: bool = False
    is_float: bool = False

    @property
    def seems_normalised(self) -> bool:
        return self.is_float and -_NORMALISED_BOUND < self.low < 0 < self.high < _NORMALISED_BOUND

    def lies_within(self, scale: PixelScale) -> bool:
        margin = _OVERSHOOT * (scale.white - scale.black) if self.is_float else 0
        return scale.black - margin <= self.low and self.high <= scale.white + margin


FULL_BYTES = ValueRange(0, 255, is_uint8=True)


def measure_range(values: np.ndarray) -> ValueRange:
    if values.size == 0 or values.dtype.kind not in "buif":
        raise ValueError(f"images must hold pixel values, got shape {values.shape} and type {values.dtype}")
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"pixels must be finite, got {low:g} to {high:g}")
    return ValueRange(low, high, values.dtype == np.uint8, values.dtype.kind == "f")


def joint_range(ranges: Iterable[ValueRange]) -> ValueRange:
    """8-bit images have a scale of their own, so they count only where there are no others."""
    distinct = set(ranges)
    counted = [each for each in distinct if not each.is_uint8] or distinct
    lows, highs, are_uint8, are_float = zip(*counted, strict=True)
    return ValueRange(min(lows), max(highs), all(are_uint8), any(are_float))


def as_scale(scale: Iterable[float] | None) -> PixelScale | None:
    if scale is None:
        return None
    values = np.array(scale, dtype=float)
    if values.shape != (2,) or not np.isfinite(values).all() or values[0] >= values[1]:
        raise ValueError(f"scale must be the value of black and then a higher one for white, got {scale}")
    return PixelScale(*values.tolist())


def choose_scale(found: ValueRange, channels: int, told: PixelScale | None) -> PixelScale:
    """The scale for these values: the one that was `told` if it can be theirs, and otherwise one that they fill."""
    if told is not None and told != EIGHT_BIT and _can_apply(told, found):
        span = told.white - told.black
        if found.high > told.white + span or found.low < told.black - span:
            values, ends = f"{found.low:g} to {found.high:g}", f"{told.black:g} to {told.white:g}"
            warnings.warn(f"the pixels run from {values}, and are clipped to the scale of {ends}", stacklevel=2)
        return told

    may_stretch = told is None and not found.is_uint8 and found.high > 0
    if found.lies_within(UNIT):
        return _filled_scale(found) if may_stretch and found.high < 1 / 16 else UNIT
    if channels in (1, 3) and found.seems_normalised:
        raise ValueError(
            f"the pixels run from {found.low:.3g} to {found.high:.3g}, so they seem to be normalised already. Give "
            "plain pixels from 0 to 1, or say which values are black and white, as in load_images(data, scale=(-1, 1))"
        )
    is_dim = (may_stretch and found.high < 64) or (found.is_float and found.high < _NORMALISED_BOUND)
    is_signed = found.low < -_OVERSHOOT * found.high
    return EIGHT_BIT if found.lies_within(EIGHT_BIT) and not is_dim and not is_signed else _filled_scale(found)


def _can_apply(told: PixelScale, found: ValueRange) -> bool:
    """Bytes, and floats from 0 to 1, are plain pixels even for an encoder that was trained on deeper ones."""
    if found.is_uint8:
        return told.black == 0 and found.high <= told.white < 255
    is_prepared = found.is_float and (found.lies_within(UNIT) or found.seems_normalised)
    return not (is_prepared and told.white - told.black > 2 * _NORMALISED_BOUND)


def _filled_scale(found: ValueRange) -> PixelScale:
    # Black is zero unless that would leave over half of the scale empty, as in a thermal image.
    black = found.low if found.low < 0 or found.high > found.low > found.high / 2 else 0.0
    if black == 0 and not found.is_float:
        full_depth = 2.0 ** int(found.high).bit_length() - 1
        return PixelScale(0.0, full_depth if found.high >= 0.9 * full_depth else found.high)
    return PixelScale(black, found.high if found.high > black else black + 1)


def fits_a_byte(found: ValueRange, scale: PixelScale, channels: int) -> bool:
    """Whether these are ordinary pixels, for which 256 levels are enough."""
    return scale in (UNIT, EIGHT_BIT) and (not found.is_float or (channels <= 4 and found.high >= scale.white / 4))


def to_bytes(raw: np.ndarray, scale: PixelScale) -> np.ndarray:
    if raw.dtype == np.uint8 and scale == EIGHT_BIT:
        return raw
    above_black = raw - scale.black if scale.black else raw
    return (above_black * np.float32(255 / (scale.white - scale.black))).round().clip(0, 255).astype(np.uint8)


def to_floats(raw: np.ndarray, scale: PixelScale) -> np.ndarray:
    above_black = raw.astype(np.result_type(raw.dtype, np.float32)) - scale.black
    return (above_black / (scale.white - scale.black)).clip(0, 1).astype(np.float32, copy=False)
