"""Running a user's own transform, so that what comes out is always plain pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mirepr.arrays import as_numpy
from mirepr.data.images.decoding import bands_are_last, picture_values
from mirepr.data.images.preprocessing import as_floats, as_picture, as_tensor, central_squares, with_channels
from mirepr.data.images.split import Split
from mirepr.data.images.workers import generators_restored, seed_generators
from mirepr.messages import tell

_TRIAL_IMAGES = 4
_LEVEL_TRIALS = 24
# Noise and brightness may take plain pixels this far outside 0 to 1.
_MARGIN = 0.5
# Each gives a copy, since a transform may work in place.
_FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "PIL image": as_picture,
    "float tensor": lambda pixels: as_floats(as_tensor(pixels)).clone(memory_format=torch.contiguous_format),
    "batch of one": lambda pixels: _FORMS["float tensor"](pixels)[None],
}


class UserTransform:
    """A callable on one image. Trials find what it takes, how many views it makes, and whether it normalises.

    Attributes:
        views: How many views are made of each image.
        size: Their side.
    """

    def __init__(self, transform: Callable[[Any], Any], images: Split, views: int) -> None:
        if not callable(transform):
            raise TypeError(f"transform must be a BatchAugment or a callable, got {type(transform).__name__}")
        self._transform, self._channels = transform, images.channels
        self._levels: tuple[np.ndarray, np.ndarray] | None = None
        with generators_restored():
            samples = [images.store.pixels(row) for row in images.rows[:_TRIAL_IMAGES]]
            seed_generators(0)
            self._choose_form(samples[0])
            outputs = [self._outputs(sample) for sample in samples]
            self._check_channels(outputs[0][0])
            self._calls = 1 if len(outputs[0]) > 1 else views
            self.views = self._calls * len(outputs[0])
            shapes = [each[0].shape[1:] for each in outputs]
            sets_size = len(set(shapes)) == 1 and shapes != [sample.shape[1:] for sample in samples]
            self.size = min(shapes[0]) if sets_size else images.image_size
            if len({view.shape for view in outputs[0]}) > 1:
                tell(f"The transform's views have several sizes, and all are resized to the first's, {self.size} px.")
            if outputs[0][0].dtype != np.uint8:
                self._levels = self._measure_levels(samples[0])
                self._check_undone([view for each in outputs for view in each])

    def __call__(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        """One image's views, as uint8 or as floats from 0 to 1. It changes the global generators."""
        seed_generators(seed)
        views = [view for _ in range(self._calls) for view in self._outputs(pixels)]
        if len(views) != self.views:
            raise ValueError(f"the transform made {self.views} views of one image and {len(views)} of another")
        if self._levels is None and {view.shape for view in views} == {(self._channels, self.size, self.size)}:
            return np.stack(views)
        squares = [central_squares(as_floats(as_tensor(self._plain(view)))[None], self.size) for view in views]
        return torch.cat([with_channels(square, self._channels) for square in squares]).numpy()

    def _choose_form(self, sample: np.ndarray) -> None:
        """Deep pixels would be cut to 8 bits in a PIL image, so for them that comes last."""
        picture = ["PIL image"] if len(sample) in (1, 3) else []
        tensors = ["float tensor", "batch of one"]
        errors = []
        for form in picture + tensors if sample.dtype == np.uint8 else tensors + picture:
            self._as_input = _FORMS[form]
            try:
                self._outputs(sample)
            except Exception as error:  # the user's own code, which may raise anything
                errors.append(f"on a {form}, {error!r:.200}")
            else:
                return
        raise ValueError(f"the transform must turn one image into an image or a list of them: {'; '.join(errors)}")

    def _outputs(self, pixels: np.ndarray) -> list[np.ndarray]:
        result = self._transform(self._as_input(pixels))
        results = result if isinstance(result, list | tuple) else [result]
        return [self._as_view(view) for each in results for view in (each if getattr(each, "ndim", 0) == 4 else [each])]

    def _as_view(self, view: Any) -> np.ndarray:
        values = picture_values(view) if isinstance(view, Image.Image) else as_numpy(view)
        if values.ndim not in (2, 3):
            raise TypeError(f"it returned a {type(view).__name__} of shape {values.shape}")
        values = values[None] if values.ndim == 2 else values
        is_last = not isinstance(view, Tensor | Image.Image) and len(values) > 1 and bands_are_last(values.shape)
        values = values.transpose(2, 0, 1) if is_last else values
        return values if values.dtype == np.uint8 else values.astype(np.float32, copy=False)

    def _check_channels(self, view: np.ndarray) -> None:
        if len(view) not in (1, self._channels) and (len(view), self._channels) != (3, 1):
            raise ValueError(f"the transform must keep the images' {self._channels} bands, and it gives {len(view)}")

    def _measure_levels(self, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """What black and white become in each band, or None if they stay about as they are."""
        white = 255 if sample.dtype == np.uint8 else 1
        blanks = [np.full(sample.shape, value, sample.dtype) for value in (0, white)]
        trials = [self._outputs(blank)[0] for _ in range(_LEVEL_TRIALS) for blank in blanks]
        # Medians, since padding, erasing and noise change only some pixels.
        levels = np.array([np.median(view, axis=(1, 2)) for view in trials])
        black, top = levels.min(0)[:, None, None], levels.max(0)[:, None, None]
        if not (top - black > 1e-3).all() or (np.abs(black).max() < 0.05 and top.max() < 1 + _MARGIN):
            return None
        tell("The transform normalises its views. That is undone, since the encoder normalises plain pixels itself.")
        return black, top

    def _plain(self, view: np.ndarray) -> np.ndarray:
        return view if self._levels is None else (view - self._levels[0]) / (self._levels[1] - self._levels[0])

    def _check_undone(self, views: list[np.ndarray]) -> None:
        low, high = np.quantile(np.concatenate([self._plain(view).ravel() for view in views]), [0.05, 0.95])
        if not (low >= -_MARGIN and high <= 1 + _MARGIN):
            raise ValueError(
                f"the transform gives values from {low:.3g} to {high:.3g}, by no fixed normalisation that could be "
                "undone: let it give pixels from 0 to 1, which the encoder normalises itself"
            )
