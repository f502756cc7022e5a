"""Texts to embed, from a list, a file of lines or a table."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mirepr.data.images.decoding import image_suffixes
from mirepr.data.keys import UNLABELLED, as_keys, as_labels
from mirepr.data.tables.frames import is_frame_file, read_frame, read_lines
from mirepr.data.tables.table import is_id_name
from mirepr.files import existing_paths
from mirepr.messages import tell

_TEXT_COLUMNS = ("text", "caption", "sentence")
_FILE_COLUMNS = ("file", "filename", "file_name", "path")


@dataclass(frozen=True)
class Texts:
    texts: list[str]
    labels: np.ndarray  # indices into `classes`, or UNLABELLED
    names: np.ndarray
    classes: list[str]


def holds_texts(data: Any, encoding: str | None = None) -> bool:
    """For a model that takes both: a .txt file or a list holds texts, unless its entries name files."""
    if _is_file_of_lines(data):
        data = read_lines(Path(data).expanduser(), encoding)
    is_list = (isinstance(data, Sequence) and not isinstance(data, str)) or getattr(data, "ndim", 0) == 1
    if not is_list or not isinstance(first := next(iter(data), None), str):
        return False
    return not existing_paths([first]) and Path(first).suffix.lower() not in image_suffixes()


def read_texts(data: Any, *, text: str | None, label: str | None, id: str | None, encoding: str | None) -> Texts:
    """`text`, `label` and `id` name a table's columns."""
    if data is None:
        raise ValueError("a text model needs data: a .txt file, a table of texts, or a list of them")
    is_path = isinstance(data, os.PathLike) or (isinstance(data, str) and bool(existing_paths([data])))
    is_path = is_path or (isinstance(data, str) and " " not in data and is_frame_file(data))
    if is_path and not is_frame_file(data):
        raise ValueError(f"this model embeds text, and {data} is neither a .txt file nor a table")
    if is_path and not (_is_file_of_lines(data) and text is None):
        return _from_table(
            read_frame(Path(data).expanduser(), text=True, encoding=encoding), str(data), text, label, id
        )
    if isinstance(data, Mapping) or hasattr(data, "columns") or hasattr(data, "column_names"):
        return _from_table(data, "the table", text, label, id)
    if text or label or id:
        raise ValueError("text, label and id name the columns of a table, and this data is not one")
    if is_path:
        data = read_lines(Path(data).expanduser(), encoding)
    if not isinstance(data, Iterable):
        raise TypeError(f"this model embeds text, and got a {type(data).__name__}")
    texts = [data] if isinstance(data, str) else list(data)
    return Texts(texts, np.full(len(texts), UNLABELLED), np.arange(len(texts)), [])


def _is_file_of_lines(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".txt"


def _from_table(table: Any, source: str, text: str | None, label: str | None, id: str | None) -> Texts:
    columns = {str(name).strip().lower(): name for name in getattr(table, "column_names", table)}

    def find(wanted: str | None, role: str, usual: Sequence[str]) -> Any:
        if wanted is not None and wanted.strip().lower() not in columns:
            raise ValueError(
                f"{source} has no {role} column {wanted!r}; it has {', '.join(map(str, columns.values()))}"
            )
        return next(
            (columns[name] for name in ([wanted.strip().lower()] if wanted else usual) if name in columns), None
        )

    text = find(text, "text", list(columns) if len(columns) == 1 else _TEXT_COLUMNS)
    if text is None:
        raise ValueError(f"say with --text which column of {source} holds the texts: {', '.join(columns)}")
    label = find(label, "label", ["label"])
    others = [name for name in columns if columns[name] not in (text, label)]
    id = find(id, "id", [*_FILE_COLUMNS, *(name for name in others if is_id_name(str(columns[name])))])
    chosen = {"texts": text, "labels": label, "names": id}
    used = "; ".join(f"{role} from {name!r}" for role, name in chosen.items() if name is not None)

    texts = list(table[text])
    tell(f"{source}: {len(texts):,} rows; {used}")
    labels = as_labels([None] * len(texts) if label is None else list(table[label]), "the labels")
    names = np.arange(len(texts)) if id is None else as_keys(list(table[id]), f"the column {id!r}").text()
    return Texts(texts, labels.codes, names, labels.names)
