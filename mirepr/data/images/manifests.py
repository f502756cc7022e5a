"""Reading a table with a row for each image: its path, and perhaps its label and its split."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mirepr.data.images.decoding import image_suffixes
from mirepr.data.images.files import ImageFile
from mirepr.data.images.folders import list_files
from mirepr.data.images.items import LABEL_KEYS, Items, find_key
from mirepr.data.images.layouts import folder_key, split_role
from mirepr.data.images.parts import Options, Part, choose_splits
from mirepr.data.images.scanning import scan
from mirepr.data.keys import UNLABELLED, as_keys, as_labels, as_text
from mirepr.data.tables.file_names import match_file_names
from mirepr.data.tables.frames import read_frame
from mirepr.files import existing_paths
from mirepr.messages import tell

_PATH_KEYS = ("path", "image", "img", "file", "filename", "file_name", "filepath", "file_path", "image_path")
_SPLIT_KEYS = ("split", "subset", "set", "partition")
_CELLS_TRIED = 5


def read_manifest_file(path: Path, options: Options) -> list[Part]:
    frame = read_frame(path)
    # A header over text looks like any other row, but it names no image.
    if _names_an_image(frame.columns):
        frame = read_frame(path, header=False)
    elif frame.columns[0] == 0 and len(frame) > 1 and _names_an_image(frame.iloc[1]) > _names_an_image(frame.iloc[0]):
        frame = read_frame(path, header=True)
    return read_manifest(frame, path.absolute().parent, str(path), options)


def read_manifest(frame: pd.DataFrame, folder: Path, name: str, options: Options) -> list[Part]:
    """Paths are absolute, or start at `folder` or at the working folder, or are names of files below `folder`."""
    if frame.empty:
        raise ValueError(f"{name} has no rows")
    column, images = _find_images(frame, folder, name)
    split_column = find_key(list(frame.columns), _SPLIT_KEYS)
    label_column = _label_column(frame, [column, split_column], name, options.label)
    splits = None if split_column is None else _splits(frame[split_column])
    used = {"images": column, "labels": label_column, "splits": None if splits is None else split_column}
    tell(f"{name}: {', '.join(f'{what} from the column {key}' for what, key in used.items() if key is not None)}.")

    labels = None if label_column is None else _in_one_case(_stripped(frame[label_column]))
    masks = [np.ones(len(frame), bool)]
    if splits is not None:
        codes = as_labels([None] * len(frame) if labels is None else labels, str(label_column)).codes
        is_labelled = {str(split): bool((codes[splits == split] != UNLABELLED).any()) for split in np.unique(splits)}
        masks = [splits == split for split in choose_splits(is_labelled)]

    rows = np.flatnonzero(np.any(masks, axis=0))
    items = Items([images[row] for row in rows.tolist()], channels_last=options.channels_last)
    store = scan(items, options.workers).store
    files = [image for image in images if isinstance(image, ImageFile)]
    names = as_text(_stripped(frame[column]))[rows] if files else rows
    paths = [Path(str(file) if isinstance(file.container, str) else str(file.container)) for file in files]
    whole = Part.of(store, None if labels is None else labels[rows], names=names, paths=list(dict.fromkeys(paths)))
    return [whole.select(mask[rows]) for mask in masks]


def _names_an_image(cells: Iterable[Any]) -> bool:
    suffixes = tuple(image_suffixes())
    return any(isinstance(cell, str) and cell.strip().lower().endswith(suffixes) for cell in cells)


def _stripped(column: pd.Series) -> np.ndarray:
    return np.array([cell.strip() if isinstance(cell, str) else cell for cell in column], dtype=object)


def _splits(column: pd.Series) -> np.ndarray | None:
    """Each row's split, or None if the column holds something else, such as the numbers of folds."""
    keys = as_keys(_stripped(column), str(column.name), allow_missing=True)
    roles = [split_role(name) or name for name in keys.names]
    return np.array([*roles, "rows with none"])[keys.codes] if "train" in roles else None


def _in_one_case(labels: np.ndarray) -> np.ndarray:
    """Classes match in any letter case, as folders do. Single letters do not, since they may be what is shown."""
    spellings: dict[str, str] = {}
    is_word = [isinstance(label, str) and len(label) > 1 for label in labels]
    labels[is_word] = [spellings.setdefault(folder_key(label), label) for label in labels[is_word]]
    return labels


def _find_images(frame: pd.DataFrame, folder: Path, name: str) -> tuple[Any, Sequence[Any]]:
    """The column of images, and a file or the stored bytes for each of its cells."""
    cells = {column: frame[column].dropna().head(_CELLS_TRIED).tolist() for column in frame.columns}
    stored = [column for column, some in cells.items() if some and isinstance(some[0], bytes | dict)]
    if stored:
        column = find_key(stored, _PATH_KEYS) or stored[0]
        return column, frame[column].tolist()

    named = [column for column, some in cells.items() if _names_an_image(some)]
    if not named:
        return _find_by_id(frame, folder, name)
    if len(named) > 1 and find_key(named, _PATH_KEYS) is None:
        raise ValueError(f"the columns {named} of {name} all name images: call the one to use path")
    column = find_key(named, _PATH_KEYS) or named[0]
    paths = [text.replace("\\", "/") for text in as_text(_stripped(frame[column]))]
    if "" in paths:
        raise ValueError(f"row {frame.index[paths.index('')]} of {name} has no path in the column {column}")
    for start in (folder, Path.cwd()):
        if existing_paths(start / Path(path).expanduser() for path in paths[:_CELLS_TRIED]):
            return column, [ImageFile(str(Path(path).expanduser()), str(start)) for path in paths]
    known = _images_below(folder)
    found = match_file_names(paths, [file.name for file in known])
    if found.min() < 0:
        row = int(found.argmin())
        raise ValueError(f"row {frame.index[row]} of {name} names {paths[row]!r}, which is not one image in {folder}")
    return column, [known[index] for index in found]


def _find_by_id(frame: pd.DataFrame, folder: Path, name: str) -> tuple[Any, Sequence[Any]]:
    """By the names of files, less their suffix. A column with no heading is the row numbers that pandas writes."""
    known = _images_below(folder)
    names, columns = [file.name for file in known], [column for column in frame.columns if column != ""]
    found = {column: match_file_names(as_text(_stripped(frame[column])), names) for column in columns}
    found = {column: places for column, places in found.items() if places.min() >= 0 and len({*places}) == len(places)}
    if not found:
        raise ValueError(f"{name} needs a column of the images' paths, and has {columns[:10]}")
    column = find_key(list(found), _PATH_KEYS) or next(iter(found))
    if len(found) > 1 and find_key([column], _PATH_KEYS) is None:
        raise ValueError(f"the columns {list(found)} of {name} could each name the images: call the one to use path")
    return column, [known[place] for place in found[column]]


def _images_below(folder: Path) -> list[ImageFile]:
    suffixes = tuple(image_suffixes())
    loose, zipped = ([file for file in files if file.name.lower().endswith(suffixes)] for files in list_files(folder))
    return max(loose, zipped, key=len)


def _label_column(frame: pd.DataFrame, taken: list[Any], name: str, wanted: str | None) -> Any:
    others = [column for column in frame.columns if column not in taken]
    if wanted is not None:
        if (column := find_key(others, [wanted])) is None:
            raise ValueError(f"{name} has no column named {wanted} among {others}")
        return column
    if (column := find_key(others, LABEL_KEYS)) is not None:
        return column
    # Classes repeat, and ids, captions and measurements do not.
    repeating = [column for column in others if frame[column].astype(str).nunique() <= len(frame) / 2]
    if len(repeating) > 1:
        tell(f"None of the columns {repeating} of {name} is taken as the label. Name one label, or use label=.")
    return repeating[0] if len(repeating) == 1 else None
