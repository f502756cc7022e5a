"""Reading a folder of images: its splits, its classes, and whether it fits in memory."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mirepr.data.images.collection import LARGEST_DEFAULT_SIZE, UNLABELLED, ImageData, Split
from mirepr.data.images.files import Archive, ImageFile, ImageFiles
from mirepr.data.images.loading import read_into_memory

IMAGE_SUFFIXES = tuple(f".{x}" for x in "avif bmp gif jfif jpeg jpg pgm png ppm tif tiff webp".split())  # noqa: SIM905
TRAIN_FOLDERS = ("train", "training")
TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")  # the first one found is used
UNLABELLED_FOLDERS = ("unlabeled", "unlabelled")
# Images up to this side are held in memory, if together they stay under this many bytes.
SMALL_SIDE = 96
MEMORY_LIMIT = 4 * 2**30

# A file, and the folders above it that have not been given a meaning yet.
_Entry = tuple[ImageFile, list[str]]


def read_folder(root: Path, image_size: int | None) -> ImageData:
    files = sorted(_find_images(root), key=lambda file: file.name)
    if not files:
        raise ValueError(f"{root} holds no images (looked for {', '.join(IMAGE_SUFFIXES)})")
    train, test = _divide(_unwrapped([(file, file.name.split("/")[:-1]) for file in files]), root)

    spellings = {_key(folders[0]): folders[0] for _, folders in test + train if folders}
    labels = {key: index for index, key in enumerate(sorted(spellings))}
    sample = train[:: max(1, len(train) // 200)]
    size = image_size or min(int(np.median([file.shorter_side() for file, _ in sample])), LARGEST_DEFAULT_SIZE)
    held_side = _side_to_hold([file for file, _ in train + test], size)

    def split(entries: list[_Entry]) -> Split:
        images = ImageFiles([file for file, _ in entries])
        return Split(
            read_into_memory(images, held_side) if held_side else images,
            np.array([labels[_key(folders[0])] if folders else UNLABELLED for _, folders in entries], np.int64),
            np.array([file.name for file, _ in entries]),
        )

    return ImageData(split(train), split(test) if test else None, [spellings[key] for key in labels], size)


def _find_images(root: Path) -> list[ImageFile]:
    """The images under `root` or, if there are none, in the zip archives there."""
    names = list(_walk(root)) if root.is_dir() else []
    found = [ImageFile(name, str(root)) for name in names if _is_image(name)]
    if found:
        return found
    zips = [root / name for name in names if name.lower().endswith(".zip")] if root.is_dir() else [root]
    archives = [Archive(str(path)) for path in sorted(zips)]
    return [ImageFile(name, archive) for archive in archives for name in archive.open().namelist() if _is_image(name)]


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that contains it
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in _walk(Path(entry), (*above, real)))
            else:
                yield entry.name


def _is_hidden(part: str) -> bool:
    return part.startswith(".") or part in ("__MACOSX", "@eaDir")


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not any(map(_is_hidden, name.split("/")))


def _key(folder: str) -> str:
    """Folder names match as they would on any file system."""
    return unicodedata.normalize("NFC", folder).strip().casefold()


def _unwrapped(entries: list[_Entry]) -> list[_Entry]:
    """Without the folders that enclose everything, as unpacking an archive often adds."""
    shared = len(os.path.commonprefix([folders for _, folders in entries]))  # noqa: RUF071
    return [(file, folders[shared:]) for file, folders in entries]


def _divide(entries: list[_Entry], root: Path) -> tuple[list[_Entry], list[_Entry]]:
    by_folder = defaultdict(list)
    for file, folders in entries:
        by_folder[_key(folders[0]) if folders else "."].append((file, folders[1:]))
    train, test, unlabelled = (
        next((name for name in names if name in by_folder), "")
        for names in (TRAIN_FOLDERS, TEST_FOLDERS, UNLABELLED_FOLDERS)
    )
    # Beside "bus" and "car", "train" is a class. With classes inside it, it is a split.
    if not train or not (test or unlabelled or all(folders for _, folders in by_folder[train])):
        return entries, []
    if unused := sorted(set(by_folder) - {train, test, unlabelled, *TEST_FOLDERS}):
        warnings.warn(f"{root} has a {train} folder, so the images in {unused} are not used", stacklevel=2)
    return by_folder[train] + [(file, []) for file, _ in by_folder[unlabelled]], by_folder[test]


def _side_to_hold(files: list[ImageFile], image_size: int) -> int | None:
    """The side at which to hold the images in memory, or None if they should stay on disk."""
    side = 0
    for file in files:
        side = min(max(side, file.shorter_side()), image_size)
        if side == image_size or side > SMALL_SIDE:
            break
    return side if side <= SMALL_SIDE and len(files) * 3 * side**2 <= MEMORY_LIMIT else None
