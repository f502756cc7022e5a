"""A data set of images, whatever it was read from."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from mirepr.arrays import fingerprint
from mirepr.data.images.files import ImageFiles
from mirepr.data.splits import TEST_SHARE, hold_out

UNLABELLED = -1
LARGEST_DEFAULT_SIZE = 224


@dataclass(frozen=True)
class Split:
    images: Tensor | ImageFiles  # uint8 of shape (N, C, H, W), or files that stay on disk
    labels: np.ndarray  # indices into the data set's classes, or UNLABELLED
    names: np.ndarray  # each image's file, or its row in the source

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).any())

    def select(self, rows: np.ndarray) -> "Split":
        images = self.images[rows] if isinstance(self.images, Tensor) else self.images.select(rows)
        return Split(images, self.labels[rows], self.names[rows])

    def labelled(self) -> "Split":
        known = self.labels != UNLABELLED
        return self if known.all() else self.select(np.flatnonzero(known))


@dataclass(frozen=True)
class ImageData:
    train: Split
    test: Split | None
    classes: list[str]
    image_size: int  # the side of the square that an encoder is given

    @property
    def channels(self) -> int:
        return self.train.images.shape[1] if isinstance(self.train.images, Tensor) else 3

    @property
    def can_be_probed(self) -> bool:
        has_classes = len(np.setdiff1d(self.train.labels, [UNLABELLED])) > 1
        return has_classes and self.test is not None and self.test.is_labelled

    def with_validation_split(self, fraction: float) -> Self:
        """The same data with part of each training class in the place of the test split.

        The part depends on the labels alone, so runs with different seeds share it.
        """
        known = np.flatnonzero(self.train.labels != UNLABELLED)
        held = known[hold_out(self.train.labels[known], fraction, seed=0)]
        kept = np.setdiff1d(np.arange(len(self.train)), held)
        return replace(self, train=self.train.select(kept), test=self.train.select(held))

    def with_test_split(self) -> Self:
        """Labelled data that has no labelled test split gives up part of each class for one."""
        if self.can_be_probed:
            return self
        divided = self.with_validation_split(TEST_SHARE)
        return divided if divided.can_be_probed else self

    def fingerprint(self) -> str:
        """Changes if the images or labels do, and not if they move."""
        parts: list[Tensor | np.ndarray] = []
        for split in filter(None, (self.train, self.test)):
            images = split.images
            parts += [
                images if isinstance(images, Tensor) else np.frombuffer(str(images).encode(), np.uint8),
                split.labels,
            ]
        return fingerprint(*parts)

    def describe(self) -> str:
        test = f" and {len(self.test):,} test" if self.test else ""
        classes = f"{len(self.classes):,} classes" if len(self.classes) > 1 else "no labels"
        return f"{len(self.train):,} training{test} images at {self.image_size} px, {classes}"
