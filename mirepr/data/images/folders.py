"""Reading a folder or a zip of images."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mirepr.data.images.collection import listing
from mirepr.data.images.decoding import image_suffixes
from mirepr.data.images.files import Archive, ImageFile
from mirepr.data.images.items import Items
from mirepr.data.images.layouts import Folders, folder_key, read_layout, split_role
from mirepr.data.images.parts import Options, Part
from mirepr.data.images.scanning import scan
from mirepr.data.keys import UNLABELLED
from mirepr.messages import tell

_JUNK = ("__MACOSX", "@eaDir", "__pycache__", "Thumbs.db", "desktop.ini")
# Such files lie beside images, often one for each, and are never images that we failed to read.
_DOCUMENTS = {"", *(f".{x}" for x in "csv html ipynb json jsonl log md py toml tsv txt xml yaml yml zip".split())}  # noqa: SIM905


def read_folder(root: Path, options: Options) -> list[Part]:
    files = find_images(root)
    folders = _folders_of(files, root)
    places = read_layout(dict.fromkeys(folders), str(root))
    used = [row for row, folder in enumerate(folders) if folder in places]
    found = scan(Items([files[row] for row in used]), options.workers, skips_broken=True)
    kept = [used[row] for row in found.rows]

    in_use = {folder: places[folder] for folder in dict.fromkeys(folders[row] for row in kept)}
    test_first = sorted(in_use.values(), key=lambda place: place.split)  # so that the training folder's spelling wins
    spellings = {folder_key(place.label): place.label for place in test_first if place.label}
    index = {key: label for label, key in enumerate(sorted(spellings))} if len(spellings) > 1 else {}
    label_of = {folder: index.get(folder_key(place.label or ""), UNLABELLED) for folder, place in in_use.items()}
    whole = Part.of(
        found.store,
        np.array([label_of[folders[row]] for row in kept]),
        names=np.array([files[row].name for row in kept]),
        classes=[spellings[key] for key in index],
        title=root.absolute().name,
    )
    is_test = np.array([in_use[folders[row]].split == "test" for row in kept])
    if is_test.all():
        raise ValueError(f"{root} has test images, and none to train on")
    return [whole.select(mask) for mask in (~is_test, is_test) if mask.any()]


def find_images(root: Path) -> list[ImageFile]:
    """The image files under `root` or, if they are more, in the zips there, by name. It says what it passes over."""
    suffixes = image_suffixes()

    def are_images(files: Sequence[ImageFile]) -> list[ImageFile]:
        return [file for file in files if _suffix(file.name) in suffixes]

    loose, zipped = list_files(root)
    if len(are_images(zipped)) > len(are_images(loose)):
        files, others, where = zipped, are_images(loose), "beside the zips"
    else:
        files, others, where = loose, are_images(zipped), "in zips"
    images = sorted(are_images(files), key=lambda file: file.name)
    for file in images:
        if isinstance(file.container, Archive):
            file.container.check(file.name)

    skipped = [file.name for file in files if _suffix(file.name) not in suffixes]
    counts = listing(
        [f"{count:,} {x or 'with no suffix'}" for x, count in Counter(map(_suffix, skipped)).most_common()]
    )
    if not images:
        advice = f" (its files are {counts}). If one of those holds the data, give its own path" if skipped else ""
        raise ValueError(f"{root} holds no images that Pillow reads{advice}")
    unread = [name for name in skipped if _suffix(name) not in _DOCUMENTS]
    if len(unread) > len(images) and len({*map(_stem, unread)} - {_stem(file.name) for file in images}) > len(images):
        raise ValueError(
            f"most files in {root} are not images that Pillow reads ({counts}, beside {len(images):,} images): "
            "convert them, or give a list or a table of the images to use"
        )
    if skipped:
        tell(f"Skipped files that Pillow does not read: {counts}.")
    if others:
        tell(f"Skipped images {where}: {len(others):,}, such as {others[0]}.")
    return images


def list_files(root: Path) -> tuple[list[ImageFile], list[ImageFile]]:
    """The files under `root`, and those in the zips there. Hidden ones are left out."""
    loose = [ImageFile(name, str(root.absolute())) for name in _walk(root)] if root.is_dir() else []
    zips = [root / file.name for file in loose if _suffix(file.name) == ".zip"] if root.is_dir() else [root]
    zipped = []
    for path in sorted(zips):
        try:
            archive = Archive(path)
        except ValueError as error:
            if len(loose) <= 2 * len(zips):  # the zips are the data
                raise
            warnings.warn(f"a zip is skipped: {error}", stacklevel=2)
        else:
            zipped += [
                ImageFile(name, archive) for name in archive.members if not any(map(_is_hidden, name.split("/")))
            ]
    return loose, zipped


def _folders_of(files: list[ImageFile], root: Path) -> list[Folders]:
    """A zip counts as unpacked where it lies. One that is named as a split is a folder of that name."""
    above: dict[str | Archive, Folders] = dict.fromkeys((file.container for file in files), ())
    for archive in above:
        if isinstance(archive, Archive) and root.is_dir():
            above[archive] = archive.path.parent.relative_to(root.absolute()).parts
    archives = [each for each in above if isinstance(each, Archive)]
    roles = [split_role(archive.path.stem) for archive in archives]
    if all(roles) and len(set(roles)) > 1:
        for archive, role in zip(archives, roles, strict=True):
            above[archive] += (str(role),)
    return [(*above[file.container], *file.name.split("/")[:-1]) for file in files]


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that contains it
        return
    with os.scandir(folder) as listed:
        entries = {entry.name: entry.is_dir() for entry in listed}
    if above and (".lock" in entries or {"comparison.png", "metrics.json"} <= entries.keys()):
        return  # the pictures of one of our own runs
    for name, is_folder in entries.items():
        if _is_hidden(name):
            continue
        if is_folder:
            yield from (f"{name}/{inner}" for inner in _walk(folder / name, (*above, real)))
        else:
            yield name


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part != ".") or part in _JUNK


def _suffix(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return dot and f".{suffix.lower()}"


def _stem(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]
