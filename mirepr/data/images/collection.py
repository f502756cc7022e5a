"""A data set of images: its splits and classes, and how it is divided for scoring."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from mirepr.arrays import fingerprint
from mirepr.data.images.scale import EIGHT_BIT, PixelScale
from mirepr.data.images.split import Split as Split
from mirepr.data.keys import UNLABELLED as UNLABELLED
from mirepr.data.splits import TEST_SHARE, hold_out
from mirepr.files import printable
from mirepr.messages import tell

LARGEST_DEFAULT_SIZE = 224


@dataclass(frozen=True)
class ImageData:
    """What `load_images` returns.

    Attributes:
        train: The images to train on.
        test: The images to score on, if the data has such a split.
        classes: The names that labels index.
        image_size: The side of the square that an encoder is given.
        is_text: Whether the images are known to be digits or letters, which must not be mirrored.
        paths: The files and folders that were read.

    >>> from mirepr.data import load_images
    >>> load_images("shapes").for_scoring(validation=0.1).describe()
    '3,600 training and 400 test images at 24 px, 10 classes'
    """

    train: Split
    test: Split | None
    classes: list[str]
    image_size: int
    is_text: bool = False
    paths: list[Path] = field(default_factory=list, repr=False)

    @property
    def splits(self) -> list[Split]:
        return [self.train] if self.test is None else [self.train, self.test]

    @property
    def channels(self) -> int:
        return self.train.channels

    @property
    def scale(self) -> PixelScale:
        """The raw values that became 0 and 1. An encoder stores it, so that later images are read alike."""
        return self.train.scale

    @property
    def can_be_probed(self) -> bool:
        known = np.setdiff1d(self.train.labels, [UNLABELLED])
        return len(known) > 1 and self.test is not None and bool(np.isin(self.test.labels, known).any())

    def for_scoring(self, validation: float | None = None) -> Self:
        """The splits for a run, in which `test` is what gets scored.

        Labelled data with no labelled test split gives up a fifth of each class for one. With `validation`, that
        share of what is left for training takes the test split's place. The parts depend on the data alone, so
        runs with different seeds share them, and copies of an image stay on one side.
        """
        data = self
        if not self.can_be_probed and (divided := self._holding_out(TEST_SHARE)).can_be_probed:
            data = divided
            held = len(divided.splits[1].labelled())
            tell(f"No test split has these classes, so {held:,} images, a fifth of each class, are held out for one.")
        if validation is None:
            return data
        data = data._holding_out(validation)
        if not data.can_be_probed:
            raise ValueError("a validation split needs labelled images of two or more classes")
        tell(f"Scoring on {len(data.splits[1].labelled()):,} validation images, which training does not see.")
        return data

    def _holding_out(self, fraction: float) -> Self:
        labels, digests = self.train.labels, self.train.digests
        is_in_test = np.isin(digests, self.splits[1].digests) if self.can_be_probed else False
        eligible = np.flatnonzero((labels != UNLABELLED) & ~np.asarray(is_in_test))
        chosen = eligible[hold_out(labels[eligible], fraction, seed=0, groups=digests[eligible])]
        is_held = np.isin(digests, digests[chosen])
        return replace(self, train=self.train.select(~is_held), test=self.train.select(is_held))

    def fingerprint(self) -> str:
        """Changes if the images, their order or their labels do, and not if they move."""
        parts = [part for split in self.splits for part in (np.int64(len(split)), split.digests, split.labels)]
        return fingerprint(*parts, np.array(self.scale))

    def describe(self) -> str:
        test = f" and {len(self.test):,} test" if self.test else ""
        classes = f"{len(self.classes):,} classes" if len(self.classes) > 1 else "no labels"
        return f"{len(self.train):,} training{test} images at {self.image_size} px, {classes}"

    def report(self, name: str) -> None:
        """Say what was found, and warn of what would make a score mislead."""
        named = f" ({listing(self.classes)})" if len(self.classes) > 1 else ""
        tell(f"{name}: {self.describe()}{named}.")
        if self.channels not in (1, 3) or self.scale != EIGHT_BIT:
            bands = f"The images have {self.channels} bands. " * (self.channels not in (1, 3))
            tell(f"{bands}A value of {self.scale.black:g} is black, and {self.scale.white:g} is white.")
        for kind, split in zip(("training", "test"), self.splits, strict=False):
            if len(self.classes) > 1 and (count := int((split.labels == UNLABELLED).sum())):
                tell(f"Unlabelled {kind} images, which are not scored: {count:,}.")
            if count := len(split) - len(np.unique(split.digests)):
                tell(f"Copies of other {kind} images: {count:,}, such as {_a_copy(split)}.")
        if self.test is None:
            return
        if (is_copy := np.isin(self.test.digests, self.train.digests)).any():
            warnings.warn(
                f"{is_copy.sum():,} of the {len(is_copy):,} test images are copies of training images, which flatters "
                f"scores. One is {_called(self.test.names[is_copy.argmax()])}",
                stacklevel=3,
            )
        unseen = np.setdiff1d(self.test.labels, [UNLABELLED, *np.unique(self.train.labels)])
        if unseen.size and self.train.is_labelled:
            names = listing([self.classes[label] for label in unseen])
            warnings.warn(f"only the test split has these classes: {printable(names)}", stacklevel=3)


def listing(names: list[str], most: int = 6) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(name[:60] for name in names[:most]) + more


def _a_copy(split: Split) -> str:
    digests = split.digests
    distinct, counts = np.unique(digests, return_counts=True)
    first, second = split.names[digests == distinct[counts.argmax()]][:2]
    return f"{_called(first)} and {_called(second)}"


def _called(name: str | int) -> str:
    return printable(name) if isinstance(name, str) else f"row {name}"
