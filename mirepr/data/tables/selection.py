"""From sheets to a `Table`: which columns are features, and which may be keys."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from mirepr.data.keys import text_type
from mirepr.data.tables.choices import ID_NAMES, Choices, describe_use, pick, pick_one, spans
from mirepr.data.tables.sheet import Sheet
from mirepr.data.tables.table import Table, counts_rows, is_id_name, is_row_number_name

MAX_CELLS = 2**30
# Above this many cells, numbers are kept as float32 for as long as that changes none of them.
_MANY_CELLS = 2**19
_NEVER_FEATURES = re.compile(r"(.*[ _])?(id|ids)|index|row|unnamed: \d+")
_ANSWERS = re.compile(r"(.*[ _])?(label|labels)|class|target|split")
_WITH_UNIT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?\d[\d.,]*( ?[%€$£]| [a-zA-Zµ°]{1,3})")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?")


def key_columns(names: list[str], choices: Choices) -> list[int]:
    """The columns that may be keys although they hold numbers, and must therefore be read as they are written."""
    return [*_roles(names, choices).values(), *(place for place, name in enumerate(names) if is_id_name(name))]


def table_of(sheets: Iterator[Sheet], choices: Choices, *, is_frame: bool = False) -> Table:
    """The first sheet settles what each column is. A data frame's columns were put there by the caller."""
    first = next(sheets)
    names, roles = first.names, _roles(first.names, choices)
    free = [column for column in range(len(names)) if column not in roles.values()]
    if choices.features is None:
        columns = _default_features(first, free, choices.categories, is_frame)
    else:
        columns = [column for column in pick(choices.features, names) if column not in roles.values()]
    if not columns:
        raise ValueError("it has no column of numbers to use as features")
    lengths = {column: length for column in columns if (length := first.vector_length(column))}
    keyed = _key_candidates(first, columns, roles)

    features = None
    cells: dict[int, list[pd.Series]] = {column: [] for column in keyed}
    for sheet in chain([first], sheets):
        sheet = _with_columns_of(first, sheet)
        features = _appended(features, _features(sheet, columns, lengths, choices.categories))
        for column, parts in cells.items():
            is_whole = sheet.frame[column].dtype == np.int64 and column != roles.get("labels")
            parts.append(sheet.frame[column].copy() if is_whole else sheet.keys(column))
            if column == roles.get("ids") and not is_whole and (gaps := np.flatnonzero(parts[-1] == "")).size:
                raise sheet.error(gaps[0], column, "is empty")
    assert features is not None
    if not first.is_typed:
        _refuse_totals(sheet, features)

    if "labels" in roles and (pair := _two_spellings(pd.concat(cells[roles["labels"]]).unique())):
        warnings.warn(f"the labels {pair[0]!r} and {pair[1]!r} are taken as two classes", stacklevel=2)

    keys = {c: _as_array(x) if c in roles.values() else pd.concat(x, ignore_index=True).array for c, x in cells.items()}
    return Table(
        features,
        ids=keys[roles["ids"]] if "ids" in roles else None,
        labels=keys[roles["labels"]] if "labels" in roles else None,
        names=_feature_names(names, columns, lengths),
        used=describe_use(columns, roles, names),
        keys={
            names[c] or ("" if any(names) else f"column {c}"): x for c, x in keys.items() if c != roles.get("labels")
        },
        is_chosen=choices.features is not None,
    )


def _as_array(parts: list[pd.Series]) -> np.ndarray:
    """As text. Each part is let go once it is copied."""
    if all(part.dtype == np.int64 for part in parts):
        numbers = np.concatenate(parts)
        return numbers.astype(f"U{max(len(str(end)) for end in (numbers.min(), numbers.max()))}")
    parts[:] = [part.astype(str) for part in parts]
    sizes = [(lengths.max(), lengths.sum(), len(lengths)) for lengths in (part.str.len() for part in parts)]
    longest, characters, rows = zip(*sizes, strict=True)
    array, end = np.empty(sum(rows), text_type(max(longest), sum(characters), sum(rows))), sum(rows)
    while parts:
        part = parts.pop()
        array[end - len(part) : end] = part.to_numpy(object)
        end -= len(part)
    return array


def _roles(names: list[str], choices: Choices) -> dict[str, int]:
    roles = {role: pick_one(choice, names) for role, choice in choices.roles.items()}
    named = [place for place, name in enumerate(names) if name.lower() in ID_NAMES]
    return {"ids": named[0], **roles} if choices.id is None and named else roles


def _default_features(sheet: Sheet, free: list[int], categories: bool, is_frame: bool) -> list[int]:
    names = sheet.names
    takes_all = categories and is_frame
    free = [column for column in free if not _is_index(names, column)]
    wanted = [column for column in free if not _is_named_as_id(sheet, column)]
    if takes_all:
        columns = [c for c in wanted if sheet.is_numeric[c] or sheet.is_time(c) or not _tells_rows_apart(sheet, c)]
    else:
        wanted = [column for column in wanted if not _ANSWERS.fullmatch(names[column].lower())]
        numbers = [c for c in wanted if sheet.is_numeric[c] or (is_frame and sheet.frame[c].dtype.kind == "b")]
        columns = _without_serial_numbers(sheet, numbers) or (numbers if is_frame else [])

    for column in (column for column in wanted if column not in columns and not sheet.is_numeric[column]):
        if _WITH_UNIT.fullmatch(cell := str(sheet.first(column))):
            warnings.warn(f"column {names[column] or column!r} is text, such as {cell!r}, and no feature", stacklevel=2)

    vectors = [column for column in wanted if sheet.vector_length(column) > len(columns)]
    if len(vectors) > 1:
        raise ValueError(f"columns {spans(vectors)} each hold lists: choose one, as in --features={names[vectors[0]]}")
    columns = vectors or columns
    if not columns and categories:  # such as a file of labels
        targets = [column for column in free if sheet.is_numeric[column] and _ANSWERS.fullmatch(names[column].lower())]
        columns = [column for column in free if not _tells_rows_apart(sheet, column)] or targets
    if not columns:
        columns = [column for column in wanted if sheet.is_boolean(column)]

    for name, count in Counter(names[column] for column in columns).items():
        if name and count > 1 and not is_frame:
            places = [column for column in columns if names[column] == name]
            raise ValueError(
                f"columns {spans(places)} are each named {name!r}, so one may not be a feature: "
                f"choose by position, as in --label={places[-1]} or --features=0:{places[-1]}"
            )
    return columns


def _is_index(names: list[str], column: int) -> bool:
    return column == 0 and not names[0] and len(names) > 1 and all(names[1:])


def _is_named_as_id(sheet: Sheet, column: int) -> bool:
    name = sheet.names[column]
    if _NEVER_FEATURES.fullmatch(name.lower()):
        return True
    is_named = is_id_name(name) or (bool(name) and is_row_number_name(name))
    return is_named and not any(re.search(r"\d[.,]\d*[1-9]", key) for key in map(str, sheet.frame[column].iloc[:1000]))


def _tells_rows_apart(sheet: Sheet, column: int) -> bool:
    return sheet.holds_lists(column) or sheet.keys(column).is_unique


def _without_serial_numbers(sheet: Sheet, columns: list[int]) -> list[int]:
    """Row numbers, and whole numbers that never repeat although measurements as close together would have to."""
    top = replace(sheet, frame=sheet.frame.iloc[:1000])
    values = top.matrix(columns, allow_missing=True).T.astype(np.float64) if columns else np.empty((0, 0))
    kept = []
    for column, x in zip(columns, values, strict=True):
        is_distinct_whole = x[0].is_integer() and (x == x.round()).all() and len(np.unique(x)) == len(x)
        is_crowded = is_distinct_whole and len(columns) > 1 and len(x) ** 2 > 30 * (np.ptp(x) + 1)
        if not (is_distinct_whole and (counts_rows(x) or is_crowded)):
            kept.append(column)
    return kept


def _key_candidates(sheet: Sheet, features: list[int], roles: dict[str, int]) -> list[int]:
    """Numbers that were passed over as features are candidates too, unless most of the columns were."""
    others = sorted(set(range(len(sheet.names))) - {*features, *roles.values()})
    named = [column for column, name in enumerate(sheet.names) if is_id_name(name) and column not in roles.values()]
    words = [c for c in others if not (sheet.is_numeric[c] or sheet.holds_lists(c) or sheet.vector_length(c))]
    numbers = [column for column in others if sheet.is_numeric[column]]
    whole = [column for column in numbers[:16] if re.fullmatch(r"-?\d+([.,]0)?", str(sheet.first(column)).strip())]
    return list(
        dict.fromkeys([*roles.values(), *(c for c in named if not sheet.holds_lists(c)), *sorted(words + whole)])
    )


def _with_columns_of(first: Sheet, sheet: Sheet) -> Sheet:
    """Later JSON records may list their fields in another order."""
    if sheet.names == first.names and sheet.is_numeric == first.is_numeric:
        return sheet
    frame = sheet.frame.set_axis(sheet.names, axis=1).reindex(columns=first.names)
    return replace(first, frame=frame.set_axis(first.frame.columns, axis=1))


def _features(sheet: Sheet, columns: list[int], lengths: dict[int, int], categories: bool) -> np.ndarray:
    if not lengths and (not categories or all(sheet.is_numeric[column] for column in columns)):
        return sheet.matrix(columns, allow_missing=categories)
    parts = [sheet.vectors(c, lengths[c]) if c in lengths else _column(sheet, c, categories) for c in columns]
    return np.column_stack(parts)


def _column(sheet: Sheet, column: int, categories: bool) -> np.ndarray:
    is_category = isinstance(sheet.frame[column].dtype, pd.CategoricalDtype)
    if not categories or sheet.is_numeric[column] or (sheet.frame[column].dtype.kind == "b"):
        return sheet.numbers(column, allow_missing=categories)
    if sheet.is_time(column) and not is_category:
        return sheet.seconds(column)
    names = sheet.keys(column).to_numpy(object)
    if not sheet.is_typed and (pair := _two_spellings(dict.fromkeys(names))):
        advice = "spell one category one way, or give two of them other names"
        problem = f"has {pair[1]!r}, and another row has {pair[0]!r}: {advice}"
        raise sheet.error(np.argmax(names == pair[1]), column, problem)
    return np.array([name or None for name in names], dtype=object)


def _two_spellings(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two of these distinct names that differ only in letter case."""
    spellings: dict[str, str] = {}
    pairs = ((spellings.setdefault(name.casefold(), name), name) for name in names)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _appended(features: np.ndarray | None, block: np.ndarray) -> np.ndarray:
    """Grows one array in place, so that the blocks and the whole are never in memory together."""
    if block.size + (0 if features is None else features.size) > MAX_CELLS:
        raise ValueError(f"it has over {MAX_CELLS:,} values, which is the limit for a table: save it as .npy")
    if features is None:
        is_narrow = block.dtype == np.float32 or (block.size >= _MANY_CELLS and _fits_float32(block))
        return block.astype(
            object if block.dtype.kind == "O" else np.float32 if is_narrow else np.float64,
            copy=not block.flags.writeable,
        )
    features = np.require(features, requirements=["C", "O"])
    if block.dtype.kind == "O":
        features = features.astype(object, copy=False)
    elif features.dtype == np.float32 and not _fits_float32(block):
        features = features.astype(np.float64)
    features.resize((len(features) + len(block), block.shape[1]), refcheck=False)
    features[-len(block) :] = block
    return features


def _fits_float32(block: np.ndarray) -> bool:
    if block.dtype.kind != "f":
        return bool(block.min() >= -(2**24) and block.max() <= 2**24)
    with np.errstate(over="ignore"):
        return all(np.array_equal(part.astype(np.float32), part, equal_nan=True) for part in (block[:1], block))


def _refuse_totals(last: Sheet, features: np.ndarray) -> None:
    if any(isinstance(cell, str) and _TOTAL.fullmatch(cell.strip().lower()) for cell in last.frame.iloc[-1]):
        numbers = features[:, [not isinstance(cell, str | None) for cell in features[0]]].astype(np.float64)
        if numbers.size and np.allclose(np.nansum(numbers[:-1], axis=0), numbers[-1], rtol=1e-3):
            raise ValueError(f"row {last.frame.index[-1]} is the total of the others: remove it")


def _feature_names(names: list[str], columns: list[int], lengths: dict[int, int]) -> list[str] | None:
    if not any(names) or (lengths and len(columns) == 1):
        return None
    expanded = ([f"{names[c]}[{i}]" for i in range(lengths[c])] if c in lengths else [names[c]] for c in columns)
    return list(chain.from_iterable(expanded))
