"""Searching images with a sentence or a photo, and finding their near-duplicates."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mirepr.arrays import unit_rows
from mirepr.data.images.decoding import image_suffixes
from mirepr.data.tables.file_names import match_file_names
from mirepr.evaluation.search.contact_sheet import MAX_COLUMNS, MAX_ROWS, SIDE, Cell, draw_contact_sheet
from mirepr.evaluation.search.duplicates import check_threshold, find_duplicates
from mirepr.evaluation.search.from_files import File, check_outputs
from mirepr.evaluation.search.gallery import Gallery
from mirepr.evaluation.search.index import Kind
from mirepr.evaluation.search.listing import Listing
from mirepr.files import existing_paths, write_csv
from mirepr.messages import silenced, tell
from mirepr.models.pretrained.model import all_images

_SAME_PICTURE = 0.9999  # the cosine of a picture with itself, in any batch and on any device
_MATCH_COLUMNS, _GROUP_COLUMNS = ["query", "rank", "match", "score"], ["group", "file"]


class _Query(NamedTuple):
    name: str
    vector: np.ndarray | None  # None for an image of the gallery, which has its vector
    itself: int = -1
    picture: Image.Image | None = None


class _Line(NamedTuple):
    """A row of the contact sheet: any query, then gallery rows, each with its note."""

    query: _Query | None
    rows: list[int]
    notes: list[str]


def search(
    gallery: Any,
    query: Any = None,
    *,
    model: Any = None,
    top: int = 10,
    threshold: float | None = None,
    index: Kind = "flat",
    sheet: File | None = None,
    out: File | None = None,
    save_index: File | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> Listing:
    """Find the images that match a sentence or a photo. Or, with a threshold and no query, their near-duplicates.

    Args:
        gallery: A folder, a zip or a list of images, or a saved index of them, or the .npz file that `embed` wrote.
        query: A sentence, an image or its file, or a list of these. A file of the gallery never matches itself.
        model: Anything that `load_model` takes. The default is the one that made a saved gallery, or else SigLIP.
        top: How many matches to list for each query.
        threshold: The lowest cosine to list or, with no query, at which two images are near-duplicates.
        index: "flat" is exact. "ivf" and "hnsw" are faster to search once they are saved, and miss some matches.
        sheet: A .png file for a contact sheet, with a row for each query or group.
        out: A .csv file for the matches or the groups.
        save_index: An .index file, which later searches take as their gallery.
        overwrite: Whether to replace files that exist. An input is never replaced.
        device: Where the model runs.

    >>> search("photos/", "a dog on a beach", sheet="dogs.png").matches[0]["match"]  # doctest: +SKIP
    >>> search("photos/", threshold=0.97).groups  # doctest: +SKIP
    """
    given = [] if query is None else list(query) if isinstance(query, list | tuple) else [query]
    if not given and threshold is None and (save_index is None or sheet is not None or out is not None):
        raise ValueError("give a sentence or a photo to search with, --threshold for near-duplicates, or --save-index")
    if top < 1:
        raise ValueError(f"top must be at least 1, got {top}")
    check_threshold(threshold or 0)
    check_outputs([(sheet, ".png"), (out, ".csv"), (save_index, ".index")], [gallery, *given], overwrite)
    photos = Gallery(gallery, model, index, device)
    if sheet is not None:
        check_outputs([(sheet, None)], list(map(photos.file, photos.rows_named_like(Path(sheet)))), overwrite)

    queries = [_read_query(each, photos) for each in given]
    if save_index is not None:
        photos.index.save(save_index, overwrite=overwrite)
    if queries:
        listing, lines = _matches(queries, photos, top, threshold)
        table = listing.matches
    elif threshold is not None:
        listing, lines = _groups(photos, threshold)
        table = [{"group": n, "file": name} for n, names in enumerate(listing.groups or (), 1) for name in names]
    else:
        return Listing()

    if out is not None:
        write_csv(Path(out).expanduser(), table, columns=_MATCH_COLUMNS if queries else _GROUP_COLUMNS)
    if sheet is not None:
        draw_contact_sheet(_cells(lines, photos), Path(sheet).expanduser(), overwrite=overwrite)
    return listing


def _read_query(query: Any, gallery: Gallery) -> _Query:
    if isinstance(query, str) and Path(query).suffix.lower() not in image_suffixes():
        if not query.strip():
            raise ValueError("a query is empty")
        return _Query(query, gallery.model.embed_texts(query))
    is_file = isinstance(query, str | os.PathLike)
    if is_file and not existing_paths([query]):
        if (row := int(match_file_names([query], gallery.names)[0])) < 0:
            raise FileNotFoundError(f"the query {query} is neither a file nor one image of the gallery")
        return _Query(str(gallery.names[row]), None, row)

    with silenced():
        image = all_images([Path(query).expanduser()] if is_file else query, (0, 255))
    if len(image) != 1:
        raise ValueError(f"a query is one sentence or one image, got {len(image)} images: give a list of them")
    vector, name = gallery.model.embed_images(image), str(query) if is_file else getattr(query, "filename", "")
    return _Query(name or "the image", vector, _own_row(Path(name), vector, gallery), image.picture(0, SIDE))


def _own_row(file: Path, vector: np.ndarray, gallery: Gallery) -> int:
    """The same file or, as in a zip or a folder that has moved, the same picture under the same name."""
    rows, file = gallery.rows_named_like(file), file.expanduser()
    for row in rows:
        if gallery.file(row).is_file() and file.is_file() and gallery.file(row).samefile(file):
            return int(row)
    if vector.shape[1] != gallery.index.vectors.shape[1]:
        return -1  # the search will say so
    rows = rows[unit_rows(gallery.index.vectors[rows]) @ unit_rows(vector)[0] >= _SAME_PICTURE]
    return int(rows[max(0, match_file_names([file.absolute()], gallery.names[rows])[0])]) if len(rows) else -1


def _matches(queries: list[_Query], gallery: Gallery, top: int, threshold: float | None) -> tuple[Listing, list[_Line]]:
    index = gallery.index
    vectors = [index.vectors[[query.itself]] if query.vector is None else query.vector for query in queries]
    matches, lines = [], []
    for query, vector in zip(queries, vectors, strict=True):
        found = index.search(vector, top, leave_out=[query.itself])
        is_kept = (found.rows[0] >= 0) & (found.scores[0] >= (-np.inf if threshold is None else threshold))
        rows, scores = found.rows[0, is_kept], found.scores[0, is_kept].tolist()
        ranked = enumerate(zip(gallery.names[rows].tolist(), scores, strict=True), 1)
        matches += [{"query": query.name, "rank": rank, "match": name, "score": x} for rank, (name, x) in ranked]
        lines.append(_Line(query, rows.tolist(), [f"{score:.3f}" for score in scores]))
    recall = None if index.kind == "flat" else index.measure_recall(np.concatenate(vectors), top)
    return Listing(matches, index_recall=recall), lines


def _groups(gallery: Gallery, threshold: float) -> tuple[Listing, list[_Line]]:
    vectors, lines = gallery.index.vectors, []
    for rows in find_duplicates(vectors, threshold):
        cosines = unit_rows(vectors[rows[1:]]) @ unit_rows(vectors[rows[:1]])[0]
        lines.append(_Line(None, rows.tolist(), [f"one of {len(rows):,}", *(f"{x:.3f}" for x in cosines)]))
    return Listing(groups=[gallery.names[line.rows].tolist() for line in lines]), lines


def _cells(lines: list[_Line], gallery: Gallery) -> list[list[Cell]]:
    if len(lines) > MAX_ROWS or any(len(line.rows) > MAX_COLUMNS for line in lines):
        tell(f"The contact sheet has only the first {MAX_ROWS} rows and {MAX_COLUMNS} images of each.")
    lines = [line._replace(rows=line.rows[:MAX_COLUMNS]) for line in lines[:MAX_ROWS]]
    own_rows = [line.query.itself for line in lines if line.query and line.query.vector is None]
    wanted = sorted({*own_rows, *(row for line in lines for row in line.rows)})
    picture_of = dict(zip(wanted, gallery.pictures(wanted, SIDE) if wanted else [], strict=True))
    cells = []
    for query, rows, notes in lines:
        first = [Cell(query.picture or picture_of.get(query.itself), query.name, "the query")] if query else []
        cells.append(
            first + [Cell(picture_of[row], str(gallery.names[row]), x) for row, x in zip(rows, notes, strict=False)]
        )
    return cells or [[Cell(None, "No near-duplicates")]]
