"""From what a reader found to a data set with one list of classes and one scale."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from mirepr.data.images.collection import LARGEST_DEFAULT_SIZE, ImageData, listing
from mirepr.data.images.layouts import split_role
from mirepr.data.images.scale import EIGHT_BIT, PixelScale, choose_scale, joint_range
from mirepr.data.images.split import Split
from mirepr.data.images.store import Store
from mirepr.data.keys import UNLABELLED, Keys, as_labels, shared_labels
from mirepr.messages import tell

_TEXT_DATA = re.compile(r"(?<![a-z])(?<!fashion[ _-])([ekq]?mnist|svhn|usps|omniglot|semeion)")
_DIGIT_NAMES = {"zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"}


@dataclass(frozen=True)
class Options:
    """What `load_images` passes to every reader."""

    label: str | None = None
    channels_last: bool | None = None
    workers: int | None = None


@dataclass(frozen=True)
class Part:
    """One split, as a reader found it. Labels are the user's own values or, with `classes`, indices into those."""

    store: Store
    rows: np.ndarray
    names: np.ndarray
    labels: Any = None
    classes: list[str] | None = None
    title: str = ""  # what the data calls itself
    paths: list[Path] = field(default_factory=list)

    @classmethod
    def of(cls, store: Store, labels: Any = None, **more: Any) -> Self:
        rows = np.arange(len(store))
        return cls(store, rows, more.pop("names", rows), labels, **more)

    def select(self, rows: np.ndarray) -> Self:
        labels = None if self.labels is None else np.asarray(self.labels)[rows]
        return replace(self, rows=self.rows[rows], names=self.names[rows], labels=labels)

    def keys(self, name: str) -> Keys:
        if self.labels is None:
            return Keys(np.full(len(self.rows), UNLABELLED), np.array([], np.int64))
        if self.classes is None:
            return as_labels(self.labels, name, len(self.rows))
        return Keys(np.asarray(self.labels, np.int64), np.array(self.classes, dtype=object))


def choose_splits(is_labelled: Mapping[str, bool]) -> list[str]:
    """Among named splits, the one to train on, and then any to score on: a labelled one first, and test before val."""
    roles = {name: split_role(name) for name in is_labelled}
    train = [name for name, role in roles.items() if role == "train"] or list(roles)[: len(roles) == 1]
    if not train:
        raise ValueError(f"none of the splits ({listing(list(roles))}) is named train: give one of them alone")
    scored = [name for name, role in roles.items() if role in ("test", "val") and name != train[0]]
    chosen = [train[0], *sorted(scored, key=lambda name: (not is_labelled[name], roles[name]))[:1]]
    if unused := [name for name in roles if name not in chosen]:
        tell(f"Using the splits {' and '.join(chosen)}, and not {listing(unused)}.")
    return chosen


def assemble(parts: list[Part], image_size: int | None, scale: PixelScale | None) -> ImageData:
    """`parts` are the training images, and then any test images."""
    if len({part.store.channels for part in parts}) > 1:
        train_bands, test_bands = (part.store.channels for part in parts)
        raise ValueError(f"the training images have {train_bands} channels, the test images {test_bands}")
    labels, classes = _shared_classes(parts)
    shorter_sides = parts[0].store.shapes[parts[0].rows].min(1)
    size = image_size or min(int(np.median(shorter_sides)), LARGEST_DEFAULT_SIZE)
    splits = [Split(part.store, part.rows, codes, part.names, size) for part, codes in zip(parts, labels, strict=True)]
    paths = [path for part in parts for path in part.paths]
    data = ImageData(splits[0], splits[1] if splits[1:] else None, classes, size, _is_text(parts[0], classes), paths)
    return rescaled(data, scale)


def rescaled(data: ImageData, told: PixelScale | None) -> ImageData:
    stores = dict.fromkeys(split.store for split in data.splits)
    values = joint_range(store.values for store in stores)
    scale = choose_scale(values, data.channels, told)
    scaled = {old: old.with_scale(scale if old.values.is_uint8 == values.is_uint8 else EIGHT_BIT) for old in stores}
    train, *test = (replace(split, store=scaled[split.store]) for split in data.splits)
    return replace(data, train=train, test=test[0] if test else None)


def _shared_classes(parts: list[Part]) -> tuple[list[np.ndarray], list[str]]:
    keys = {name: part.keys(name) for name, part in zip(("the labels", "the test labels"), parts, strict=False)}
    given = [part.classes for part in parts if part.labels is not None]
    if given and given[0] is not None and given[0] == given[-1]:  # the data set's own order stays
        return [each.codes for each in keys.values()], given[0]
    shared = shared_labels(**{name: (each, None) for name, each in keys.items()})
    return [each.codes for each in shared], shared[0].names


def _is_text(part: Part, classes: list[str]) -> bool:
    if _TEXT_DATA.search(part.title.lower()):
        return True
    if part.classes is None and all(name.isdigit() for name in classes):
        # Any classes can be numbered. Ten of them, in grey, are nearly always the digits.
        return len(classes) == 10 and part.store.channels == 1
    return len(classes) > 1 and all(len(name) == 1 or name.lower() in _DIGIT_NAMES for name in classes)
