"""What the probes take: features, and targets that are classes, sets of labels or measurements."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import numpy as np

from mirepr.arrays import as_features, as_numpy, check_same_width
from mirepr.data.keys import UNLABELLED, Keys, is_continuous, shared_keys, shared_labels
from mirepr.data.tables.joining import with_same_columns
from mirepr.data.tables.reading import as_table
from mirepr.files import printable
from mirepr.messages import tell

Task = Literal["classification", "multilabel", "regression"]

_NAMES_SHOWN = 5


@dataclass(frozen=True)
class ProbeData:
    """Rows that have targets: class numbers of shape (rows,), or else floats of shape (rows, outputs).

    The classes of the training rows are numbered first, so one from `outputs` up is in the test rows alone.
    """

    task: Task
    train_x: np.ndarray
    train_y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray
    names: list[Any]  # of each class or column
    train_rows: np.ndarray  # in the caller's arrays
    test_rows: np.ndarray

    @property
    def outputs(self) -> int:
        return int(self.train_y.max()) + 1 if self.task == "classification" else self.train_y.shape[1]

    def with_features(self, train_x: np.ndarray, test_x: np.ndarray) -> Self:
        """The same rows and targets, with other features of everything that `read_probe_data` was given."""
        return replace(self, train_x=_select(train_x, self.train_rows), test_x=_select(test_x, self.test_rows))


def read_probe_data(
    train_x: Any,
    train_y: Any,
    test_x: Any,
    test_y: Any,
    *,
    task: Task | None = None,
    shots: int | None = None,
    seed: int = 0,
) -> ProbeData:
    """The probes' arguments, checked, with the unlabelled rows left out. The caller's arrays are not copied."""
    if task not in (None, *get_args(Task)):
        raise ValueError(f"task must be one of {', '.join(get_args(Task))}, got {task!r}")
    train_y, test_y = _in_row_order(train_y, train_x, "train"), _in_row_order(test_y, test_x, "test")
    train_x, test_x = _read_features(train_x, test_x)
    task = task or _task_of(train_y, test_y)
    read = _read_classes if task == "classification" else _read_columns
    train_y, test_y, names = read(train_y=(train_y, len(train_x)), test_y=(test_y, len(test_x)))
    if task == "multilabel":
        train_y, test_y = _as_indicators(train_y, test_y)

    train_rows, test_rows = _labelled_rows(train_y, "train_y"), _labelled_rows(test_y, "test_y")
    if shots is not None:
        train_rows = train_rows[_few_shot_rows(train_y[train_rows], task, shots, seed)]
    train_y, test_y = train_y[train_rows], test_y[test_rows]
    if task == "classification":
        train_y, test_y, names = _number_classes(train_y, test_y, names)
    train_x, test_x = _select(train_x, train_rows), _select(test_x, test_rows)
    return ProbeData(task, train_x, train_y, test_x, test_y, names, train_rows, test_rows)


def places_in_class(labels: np.ndarray, seed: int) -> np.ndarray:
    """Each row's place, from 0, in a random order of its class."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    places = np.empty(len(labels), dtype=np.int64)
    places[by_class] = np.arange(len(labels)) - labels[by_class].searchsorted(labels[by_class])
    return places


def _read_features(train_x: Any, test_x: Any) -> tuple[np.ndarray, np.ndarray]:
    if hasattr(train_x, "columns") or hasattr(test_x, "columns"):
        train, test = with_same_columns(as_table(train_x, "train_x"), as_table(test_x, "test_x"))
        train_x, test_x = train.features, test.features
    train_x, test_x = as_features(train_x, "train_x"), as_features(test_x, "test_x")
    check_same_width(train_x=train_x, test_x=test_x)
    return train_x, test_x


def _in_row_order(y: Any, x: Any, split: str) -> Any:
    """pandas targets in the order of pandas features, where the two have one index in different orders."""
    if not (hasattr(x, "iloc") and hasattr(y, "iloc")) or x.index.equals(y.index):
        return y
    if len(x) != len(y) or not (x.index.is_unique and x.index.isin(y.index).all()):
        return y
    if any(np.array_equal(each.index, np.arange(len(x))) for each in (x, y)):  # it may only have been reset
        ways = f"pass {split}_y.loc[{split}_x.index] to pair them by index, or {split}_y.to_numpy() by position"
        raise ValueError(f"the indexes of {split}_x and {split}_y are in different orders: {ways}")
    return y.loc[x.index]


def _task_of(train_y: Any, test_y: Any) -> Task:
    if isinstance(train_y, Keys):
        return "classification"
    if _is_label_lists(train_y):
        return "multilabel"
    columns = [_as_floats(y) for y in (train_y, test_y) if np.ndim(y) == 2 and np.shape(y)[1] > 1]
    if not columns:
        return "regression" if is_continuous(train_y) else "classification"
    if not all(map(_holds_indicators, columns)):
        return "regression"
    is_one_hot = all((y >= 0).all() and (y.sum(1) == 1).all() for y in columns)
    return "classification" if is_one_hot else "multilabel"


def _holds_indicators(y: np.ndarray) -> bool:
    return bool(np.isin(y[~np.isnan(y)], (-1, 0, 1)).all())


def _as_indicators(*splits: np.ndarray) -> list[np.ndarray]:
    """−1 means absent where the only other value is 1, as in CelebA. Beside 0 and 1 it means unknown."""
    if not all(map(_holds_indicators, splits)):
        raise ValueError("multi-label targets must be 0 or 1, or a list of labels for each row")
    meaning = np.nan if any((y == 0).any() for y in splits) else 0
    return [np.where(y == -1, meaning, y) for y in splits]


def _is_label_lists(y: Any) -> bool:
    """Whether each row names its labels, as ["cat", "dog"] does. Lists of numbers of one length are columns."""
    if getattr(y, "ndim", 1) != 1 or not isinstance(first := next(iter(y), None), set | frozenset | list | tuple):
        return False
    rows = [row for row in y if isinstance(row, set | frozenset | list | tuple)]
    if isinstance(first, set | frozenset) or len({len(row) for row in rows}) > 1:
        return True
    return len(first) > 1 and isinstance(first[0], str)


def _read_classes(**named: tuple[Any, int]) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    (train_y, train_rows), (test_y, test_rows) = named.values()
    test_y = _in_column_order(test_y, train_y)
    train, test = shared_labels(train_y=(train_y, train_rows), test_y=(test_y, test_rows))
    names = train.values.tolist()
    is_one_hot_frame = len(getattr(train_y, "columns", ())) > 1
    return train.codes, test.codes, [train_y.columns[name] for name in names] if is_one_hot_frame else names


def _read_columns(**named: tuple[Any, int]) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    (train_y, _), (test_y, _) = named.values()
    if _is_label_lists(train_y):
        arrays, names = _label_columns(train_y, test_y)
    else:
        arrays = [_as_floats(y) for y in (train_y, _in_column_order(test_y, train_y))]
        arrays = [y[:, None] if y.ndim == 1 else y for y in arrays]
        names = list(getattr(train_y, "columns", range(arrays[0].shape[-1])))
    for (name, (_, rows)), y in zip(named.items(), arrays, strict=True):
        if y.shape != (rows, len(names)):
            raise ValueError(f"{name} must have {len(names)} values for each of {rows} rows, got shape {y.shape}")
    return arrays[0], arrays[1], names


def _label_columns(*splits: Any) -> tuple[list[np.ndarray], list[Any]]:
    """A column of 0 and 1 for each label. A row that holds no list is unlabelled."""
    arrays = []
    lists = [[list(row) if isinstance(row, set | frozenset | list | tuple) else None for row in y] for y in splits]
    flat = [[label for row in rows for label in row or ()] for rows in lists]
    keys = shared_keys(train_y=(flat[0], None), test_y=(flat[1], None))
    for rows, each in zip(lists, keys, strict=True):
        columns = np.zeros((len(rows), len(each.values)))
        columns[np.repeat(np.arange(len(rows)), [len(row or ()) for row in rows]), each.codes] = 1
        columns[[row is None for row in rows]] = np.nan
        arrays.append(columns)
    return arrays, keys[0].values.tolist()


def _in_column_order(test_y: Any, train_y: Any) -> Any:
    if not (hasattr(train_y, "columns") and hasattr(test_y, "columns")) or len(train_y.columns) == 1:
        return test_y
    if set(train_y.columns) != set(test_y.columns):
        different = sorted(map(str, set(train_y.columns) ^ set(test_y.columns)))
        raise ValueError(f"train_y and test_y must have the same columns, and only one has {different[0]!r}")
    return test_y[train_y.columns]


def _as_floats(y: Any) -> np.ndarray:
    try:
        return y.to_numpy(float, na_value=np.nan) if hasattr(y, "iloc") else as_numpy(y).astype(float)
    except (ValueError, TypeError) as error:
        raise ValueError(f"targets for regression, or with several columns, must be numbers: {error}") from error


def _labelled_rows(y: np.ndarray, name: str) -> np.ndarray:
    rows = np.flatnonzero(y != UNLABELLED if y.ndim == 1 else np.isfinite(y).all(1))
    if len(rows) == 0:
        raise ValueError(f"{name} has no labelled row")
    if len(rows) < len(y):
        tell(f"the probes leave out {len(y) - len(rows):,} of the {len(y):,} rows of {name}, which have no label")
    return rows


def _select(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return x if len(rows) == len(x) else x[rows]


def _few_shot_rows(y: np.ndarray, task: Task, shots: int, seed: int) -> np.ndarray:
    if task == "regression" or shots < 1:
        raise ValueError(f"shots is a number of rows for each class, so it needs classes and at least 1, got {shots}")
    if task == "classification":
        return np.flatnonzero(places_in_class(y, seed) < shots)
    shuffled = np.random.default_rng(seed).permutation(len(y))
    is_among_first = (y[shuffled] == 1) & (y[shuffled].cumsum(0) <= shots)
    return np.sort(shuffled[is_among_first.any(1)])


def _number_classes(train_y: np.ndarray, test_y: np.ndarray, names: list[Any]) -> tuple[Any, Any, list[Any]]:
    seen, unseen = np.unique(train_y), np.setdiff1d(test_y, train_y)
    misses = int(np.isin(test_y, unseen).sum())
    hint = '. If they are measurements, use task="regression"' if not isinstance(names[0], str) else ""
    if misses == len(test_y):
        raise ValueError(f"no label in test_y is also in train_y{hint}")
    if misses:
        shown = ", ".join(printable(str(names[code])) for code in unseen[:_NAMES_SHOWN])
        more = f" and {len(unseen) - _NAMES_SHOWN:,} more" if len(unseen) > _NAMES_SHOWN else ""
        message = f"{misses:,} test rows count as wrong, since no training row has their class: {shown}{more}"
        warnings.warn(message + (hint if more else ""), stacklevel=4)
    order = np.concatenate([seen, unseen])
    numbers = np.zeros(len(names), dtype=np.int64)
    numbers[order] = np.arange(len(order))
    return numbers[train_y], numbers[test_y], [names[code] for code in order]
