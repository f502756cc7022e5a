"""Finding the queries in a gallery that holds them too, so that none is scored for finding itself."""

from collections import defaultdict
from typing import Any

import numpy as np


def find_itself(
    queries: np.ndarray, gallery: np.ndarray, codes: list[np.ndarray] | None = None, *, are_names: bool = False
) -> np.ndarray:
    """For each query, the gallery row with the same numbers and the same code, or -1.

    A few rows may be equal by chance, or because a model is right. So they count only if one side is wholly within
    the other or, where the codes `are_names` of single things, if every name that both sides have is such a row.
    """
    codes = codes or [np.zeros(len(side), int) for side in (queries, gallery)]
    if len(queries) > len(gallery):
        return inverted(find_itself(gallery, queries, codes[::-1], are_names=are_names), len(queries))
    # One column rules out most rows at little cost.
    query_column, gallery_column = (side[:, -1].astype(np.float32) for side in (queries, gallery))
    itself = np.full(len(queries), -1)
    if not are_names and query_column[0] not in gallery_column:
        return itself
    if np.array_equal(codes[0], codes[1]) and np.array_equal(queries, gallery):
        return np.arange(len(queries))

    def key(side: np.ndarray, side_codes: np.ndarray, row: Any) -> tuple[int, int]:
        return side_codes[row], hash(side[row].astype(np.float32).tobytes())

    rows_of = defaultdict(list)
    for row in np.flatnonzero(np.isin(gallery_column, query_column))[::-1]:
        rows_of[key(gallery, codes[1], row)].append(row)
    sole_rows = sum(len(rows) == 1 for rows in rows_of.values())
    for query in np.flatnonzero(np.isin(query_column, gallery_column)):
        if rows := rows_of.get(key(queries, codes[0], query)):
            itself[query] = rows.pop()
        elif not are_names:
            break
    if are_names:
        is_within = not np.isin(codes[0][itself < 0], codes[1]).any()
    else:
        is_within = -1 not in itself and sole_rows > max(1, len(queries) / 2)
    return itself if is_within else np.full(len(queries), -1)


def inverted(itself: np.ndarray, gallery_rows: int) -> np.ndarray:
    """The same pairs from the gallery's side."""
    result = np.full(gallery_rows, -1)
    result[itself[itself >= 0]] = np.flatnonzero(itself >= 0)
    return result
