"""Images with their captions: from COCO's JSON, a Karpathy split, a table, or a text file beside each image."""

import ast
import json
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from mirepr.arrays import reading
from mirepr.data.images.decoding import image_suffixes
from mirepr.data.images.files import Archive, ImageFile
from mirepr.data.images.folders import find_images, list_files
from mirepr.data.images.items import find_key
from mirepr.data.images.sources import load_listed
from mirepr.data.images.split import Split
from mirepr.data.keys import as_keys, as_text
from mirepr.data.tables.file_names import match_file_names
from mirepr.data.tables.frames import is_frame_file, read_frame
from mirepr.data.tables.text import format_of, open_text
from mirepr.messages import silenced, tell

_CAPTION_NAMES = "caption captions raw text sentence sentences comment description prompt alt title name".split()  # noqa: SIM905
_FILE_NAMES = "file file_name filename filepath file_path path image image_path image_name image_id img".split()  # noqa: SIM905
_SPLIT_SPELLINGS = {"validation": "val", "valid": "val", "dev": "val", "testing": "test", "training": "train"}


@dataclass(frozen=True, eq=False)
class Captions:
    """What `read_captions` returns.

    Attributes:
        images: Those that have a caption, in the order that the captions name them.
        texts: Every caption.
        image_rows: For each caption, its image's row in `images`.
        splits: Each image's split, such as "train", "val" or "test", or None if the captions give none.
        paths: The files and folders that it was read from.
    """

    images: Split
    texts: list[str] = field(repr=False)
    image_rows: np.ndarray = field(repr=False)
    splits: np.ndarray | None = field(repr=False)
    paths: list[Path]
    _table: pd.DataFrame = field(repr=False)

    @property
    def names(self) -> np.ndarray:
        """Each image's file."""
        return self.images.names

    def select(self, is_kept: np.ndarray) -> Self:
        """The images where the mask is true, with their captions."""
        captions = np.flatnonzero(is_kept[self.image_rows])
        return replace(
            self,
            images=self.images.select(is_kept),
            texts=[self.texts[row] for row in captions],
            image_rows=(np.cumsum(is_kept) - 1)[self.image_rows[captions]],
            splits=None if self.splits is None else self.splits[is_kept],
            _table=self._table.iloc[captions],
        )

    def column(self, name: str) -> np.ndarray:
        """Another column of the table as text, with a value for each caption."""
        return as_text(self._table[_column_named(self._table, name)], name)


def read_captions(
    images: str | os.PathLike[str],
    captions: Any = None,
    split: str | None = None,
    column: str | None = None,
    *,
    encoding: str | None = None,
) -> Captions:
    """Read images with their captions. An image may have several, and they are joined by its file's name.

    Args:
        images: A folder or a zip. A file of captions stands for the folder that it is in.
        captions: COCO's JSON, a Karpathy split, a table or a data frame of file and caption, or a dict from file to
            captions. The default is the one such file among the images, or else a .txt file beside each image.
        split: The split to keep, such as "test". "auto" keeps the test split if there is one. The default is all.
        column: The table's column of captions, if it is not named like "caption" or "text".
        encoding: Of a text file that is not UTF-8.

    >>> data = read_captions("coco/", "dataset_coco.json", split="test")  # doctest: +SKIP
    >>> data.texts[0], data.names[data.image_rows[0]]  # doctest: +SKIP
    """
    root = Path(images).expanduser()
    if not root.exists():
        raise FileNotFoundError(f"there is no folder or zip of images at {root}")
    if captions is None and is_frame_file(root) and root.is_file():
        root, captions = root.parent, root
    with silenced():
        files = find_images(root)
    frame, source = _read_table(root, files, captions, encoding)
    with reading(source):
        file_column, text_columns = _choose_columns(frame, [file.name for file in files], column)
        pairs = _in_split(_as_pairs(frame, file_column, text_columns), split, source)
        named = as_keys(pairs["file"], "the files")
        found = match_file_names(named.names, [file.name for file in files])
    if (lacking := np.flatnonzero(found < 0)).size:
        raise ValueError(
            f"{source} names {len(lacking):,} of {len(found):,} images that {root} lacks or has twice, "
            f"such as {named.names[lacking[0]]!r}"
        )

    image_rows, used = pd.factorize(found[named.codes])
    splits = None
    if "split" in pairs:
        splits = np.array(pairs["split"].tolist())[np.unique(image_rows, return_index=True)[1]]
    columns = "" if text_columns == ["caption"] else f" from {', '.join(map(repr, text_columns))}"
    spare = f"; {len(files) - len(used):,} more images are left out" if len(files) > len(used) else ""
    tell(f"{source}: {len(pairs):,} captions{columns} for {len(used):,} images{spare}.")
    with silenced():
        chosen = load_listed(root, [files[row].name for row in used], scale=(0, 255))
    paths = [root, *([Path(source)] if Path(source).is_file() else [])]
    return Captions(chosen, pairs["text"].tolist(), image_rows, splits, paths, frame.loc[pairs.index])


def _read_table(root: Path, images: list[ImageFile], captions: Any, encoding: str | None) -> tuple[pd.DataFrame, str]:
    """The captions as a frame whose index tells its rows apart, and their source in words."""
    if isinstance(captions, pd.DataFrame):
        return captions.reset_index(drop=captions.index.name is None), "the captions"
    if isinstance(captions, dict):
        return _from_json(captions), "the captions"
    if captions is not None:
        return _read_file(Path(captions).expanduser(), None, encoding), str(captions)

    others = {file.name: file for files in list_files(root) for file in files if _may_hold_captions(file.name)}
    beside = {image.name: others.get(f"{image.name.rpartition('.')[0]}.txt") for image in images}
    if len(texts := {name: file for name, file in beside.items() if file}) > len(images) / 2:
        rows = [(name, _lines(file, encoding)) for name, file in texts.items()]
        return pd.DataFrame(rows, columns=["file", "caption"]), f"the .txt files of {root}"
    likely = [
        name for name in others if re.search(r"caption|karpathy|dataset_|metadata|token", Path(name).name.lower())
    ]
    tables = [name for name in others if format_of(Path(name)) != ".txt"]
    if len(candidates := sorted(likely or tables or others)) != 1:
        found = f"could be in any of {', '.join(candidates[:5])}" if candidates else "are not there"
        raise ValueError(f"the captions of {root} {found}: name their file with --captions")
    file = others[candidates[0]]
    content = file.content() if isinstance(file.container, Archive) else None
    return _read_file(Path(str(file)), content, encoding), str(file)


def _may_hold_captions(name: str) -> bool:
    return (is_frame_file(name) or name.endswith(".token")) and not re.match(
        "readme|licen[sc]e", Path(name).name.lower()
    )


def _lines(file: ImageFile, encoding: str | None) -> list[str]:
    with reading(str(file)), open_text(Path(file.name), encoding, file.content()) as text:
        return text.read().splitlines()


def _read_file(path: Path, content: bytes | None, encoding: str | None) -> pd.DataFrame:
    if format_of(path) == ".json":
        with reading(path), open_text(path, encoding, content) as text:
            if text.read(2**10).lstrip().startswith("{") and (document := _whole_document(text)) is not None:
                return _from_json(document)
    if path.suffix == ".token":  # Flickr's name for a table
        path, content = path.with_suffix(".tsv"), content or path.read_bytes()
    options: dict[str, Any] = {"text": True, "content": content, "encoding": encoding}
    frame = read_frame(path, **options)
    # Among text alone, a header is known by naming no file.
    is_unnamed = all(isinstance(column, int) for column in frame.columns)
    if is_unnamed and not any(map(_is_image_name, frame.iloc[0])) and any(map(_is_image_name, frame.iloc[-1])):
        return read_frame(path, header=True, **options)
    return read_frame(path, header=False, **options) if any(map(_is_image_name, frame.columns)) else frame


def _whole_document(text: Any) -> Any:
    """None for JSON lines."""
    text.seek(0)
    try:
        return json.loads(text.read().removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return None


def _from_json(document: dict[str, Any]) -> pd.DataFrame:
    try:
        if "annotations" in document:
            file_of = {image["id"]: image["file_name"] for image in document["images"]}
            rows = [(file_of.get(x["image_id"], x["image_id"]), x["caption"]) for x in document["annotations"]]
            return pd.DataFrame(rows, columns=["file", "caption"])
        if "images" in document:
            return pd.DataFrame(map(_from_karpathy, document["images"]))
    except (KeyError, TypeError, AttributeError) as error:
        kind = "COCO's captions" if "annotations" in document else "a Karpathy split"
        raise ValueError(f"it is not laid out as {kind}, since an entry has no {error}") from error
    if all(isinstance(value, dict) for value in document.values()):  # as pandas writes a frame
        return pd.DataFrame(document)
    return pd.DataFrame(document.items(), columns=["file", "caption"])


def _from_karpathy(image: dict[str, Any]) -> dict[str, Any]:
    file = "/".join(filter(None, (image.get("filepath"), image["filename"])))
    texts = [sentence.get("raw") or " ".join(sentence["tokens"]) for sentence in image["sentences"]]
    return {"file": file, "caption": texts, **({"split": image["split"]} if "split" in image else {})}


def _is_image_name(cell: Any) -> bool:
    return Path(_file_name(cell)).suffix.lower() in image_suffixes()


def _file_name(cell: Any) -> str:
    """Flickr's files number an image's captions, as in "dog.jpg#0"."""
    return re.sub(r"#\d+$", "", str(cell).strip())


def _column_named(frame: pd.DataFrame, name: str) -> Any:
    if (column := find_key(list(frame.columns), [name])) is None:
        raise ValueError(f"there is no column named {name!r} among {list(frame.columns)}")
    return column


def _choose_columns(frame: pd.DataFrame, files: list[str], wanted: str | None) -> tuple[Any, list[Any]]:
    """The column of files, and those of captions."""
    if frame.empty:
        raise ValueError("it has no captions")
    columns, some = list(frame.columns), frame.head(20)
    naming = [column for column in columns if any(map(_is_image_name, some[column]))]
    naming = naming or [column for column in columns if (match_file_names(some[column], files) >= 0).all()]
    file_column = find_key(naming, [*_FILE_NAMES, "id"]) if len(naming) > 1 else next(iter(naming), None)
    if file_column is None:
        raise ValueError(f"it needs one column that names the images' files, such as 'file', and has {columns[:10]}")
    if wanted is not None:
        return file_column, [_column_named(frame, wanted)]
    others = [column for column in columns if column != file_column and str(column).lower() != "split"]
    if numbered := [column for column in others if re.fullmatch(r"caption[ _]?\d+", str(column).lower())]:
        return file_column, numbered
    if (named := find_key(others, _CAPTION_NAMES)) is not None:
        return file_column, [named]
    wordy = [column for column in others if any(re.search(r"[^\W\d]", str(cell)) for cell in some[column].dropna())]
    if not wordy:
        raise ValueError(f"it has no column of captions among {columns[:10]}")
    if len(wordy) > 1:
        raise ValueError(f"say which of the columns {others[:10]} has the captions, with --column")
    return file_column, wordy


def _as_pairs(frame: pd.DataFrame, file_column: Any, text_columns: list[Any]) -> pd.DataFrame:
    """A row for each caption, with its file, its text and any split. Its index is that of its row in `frame`."""
    texts = pd.concat([frame[column].map(_listed).explode() for column in text_columns]).sort_index(kind="stable")
    if (is_odd := texts.map(lambda cell: isinstance(cell, dict | list)).astype(bool)).any():
        raise ValueError(f"a caption must be text, got {texts[is_odd].iloc[0]!r:.80}")
    texts = texts.dropna().map(lambda cell: " ".join(str(cell).split()))
    texts = texts[texts != ""]
    if texts.empty:
        raise ValueError("all its captions are empty")
    if empty_rows := len(frame) - texts.index.nunique():
        tell(f"Left out rows with no caption: {empty_rows:,}.")
    rows = frame.loc[texts.index]
    pairs = pd.DataFrame({"file": rows[file_column].map(_file_name).to_numpy(), "text": texts.to_numpy()}, texts.index)
    if (split_column := find_key(list(frame.columns), ["split"])) is not None:
        pairs["split"] = [_split_name(name) for name in as_text(rows[split_column])]
    return pairs


def _listed(cell: Any) -> Any:
    """A CSV file holds an image's list of captions as text."""
    if isinstance(cell, str) and re.fullmatch(r"""\[\s*["'].*["']\s*\]""", cell, re.DOTALL):
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(cell)
    return cell


def _split_name(name: str) -> str:
    return _SPLIT_SPELLINGS.get(name := unicodedata.normalize("NFKC", name).lower().strip(" ."), name)


def _in_split(pairs: pd.DataFrame, split: str | None, source: str) -> pd.DataFrame:
    present = sorted(set(pairs["split"])) if "split" in pairs else []
    if present and (counts := pairs.groupby("file")["split"].nunique()).max() > 1:
        raise ValueError(f"it puts {counts.idxmax()} in two splits, so one would leak into the other")
    if split in (None, "all") or (split == "auto" and "test" not in present):
        return pairs
    if split == "auto":
        tell(f"Using the test split of {source}, which has {', '.join(present)}. --split chooses another, or all.")
    elif _split_name(split) not in present:
        raise ValueError(f"it has no split named {split!r}" + f", only {', '.join(present)}" * bool(present))
    return pairs[pairs["split"] == ("test" if split == "auto" else _split_name(split))]
