"""`estimate_mi`: from two sets of rows to a number that can be trusted."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from mirepr.data.keys import as_keys
from mirepr.data.tables.joining import join, join_all, without_shared_columns
from mirepr.data.tables.reading import Table, as_table
from mirepr.data.tables.table import is_id_name
from mirepr.estimation import independence, methods, uncertainty
from mirepr.estimation.observing import NoEstimate, Observed, as_columns, as_row_keys, is_missing, observe
from mirepr.estimation.result import NATS_PER_UNIT, Finding, MIResult
from mirepr.estimation.samples import Observations
from mirepr.hardware import choose_device
from mirepr.messages import silenced, tell
from mirepr.names import look_up


def estimate_mi(
    x: Any,
    y: Any,
    *,
    given: Any = None,
    method: str = "auto",
    units: str = "nats",
    ids: Any = None,
    serial: bool | None = None,
    copies: bool | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **options: Any,
) -> MIResult:
    """Estimate the mutual information between x and y, with a 95% interval and a test of independence.

    Args:
        x: An array, a tensor, a data frame or a file that `read_table` reads. Columns may be numbers, text,
            dates or pandas' categories.
        y: The same. Files and data frames are joined to x by a key that they share, and anything else by position.
        given: A third variable, for the information that x and y share beyond what it tells of them.
        method: One of those in docs/estimation.md. "auto" chooses by the kind of data.
        units: "nats" or "bits".
        ids: A value for each row. Rows with equal ids, such as one patient's, are not taken to be independent.
        serial: Whether the rows are a series in which neighbours depend on each other. The default works it out.
        copies: Whether equal rows are copies, to be dropped, and not separate draws. The default works it out.
        seed: The seed of the folds, the networks and the test's shuffles.
        device: Where networks train: "cpu", "cuda", "mps" or "auto". The other work is always on the CPU.
        options: `steps`, the most that a network trains for; `k` for "ksg"; `readout` and the objective's
            own options, as `NeuralEstimator` takes them.

    >>> random = np.random.default_rng(0)
    >>> x = random.normal(size=(2000, 2))
    >>> result = estimate_mi(x, np.exp(x[:, 0] + random.normal(size=2000)))
    >>> result.interval[0] < math.log(2) / 2 < result.interval[1], result.p_value
    (True, 0.001)
    """
    settings = Settings.checked(method, units, serial, copies, seed, device, **options)
    tables, ids = joined_tables(x, y, given, ids)
    observed = settings.observe([_complete_columns(table) for table in tables], ids)
    report(observed)
    name, found = settings.find(observed.data)
    known = [(table.names, len(side.all_columns)) for table, side in zip(tables, observed.data.variables, strict=False)]

    def pmi(x: Any, y: Any, given: Any) -> np.ndarray:
        if (given is not None) != (len(tables) == 3):
            raise ValueError("pmi takes given= if the estimate was conditional, and only then")
        with silenced():
            new = joined_tables(x, y, given, None)[0]
        sides = [_same_columns(table, *each) for table, each in zip(new, known, strict=False)]
        return np.asarray(found.pmi(*sides), dtype=np.float64)

    return settings.result(name, found, observed.data, pmi)


@dataclass(frozen=True)
class Settings:
    """How to estimate, whether for one pair of variables or for each pair in a table."""

    method: str
    units: str
    serial: bool | None
    copies: bool | None
    seed: int
    device: torch.device
    options: dict[str, Any]

    @classmethod
    def checked(
        cls,
        method: str = "auto",
        units: str = "nats",
        serial: bool | None = None,
        copies: bool | None = None,
        seed: int = 0,
        device: str | torch.device = "cpu",
        **options: Any,
    ) -> "Settings":
        method = look_up(method, methods.METHODS, "method", methods.ALIASES)
        methods.check_options(method, options)
        if not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ValueError(f"seed must be a whole number from 0 up, got {seed!r}")
        units = look_up(units, NATS_PER_UNIT, "unit")
        return cls(method, units, serial, copies, seed, choose_device(device), options)

    def observe(self, sides: list[list[np.ndarray]], keys: np.ndarray | None) -> Observed:
        counts_all = self.method == "counting"
        copies = False if counts_all and self.copies is None else self.copies
        least = 2 if counts_all else methods.LEAST_ROWS
        if len(sides[0][0]) < least:
            raise NoEstimate(f"too few rows: an estimate needs {least}, and there are {len(sides[0][0])} rows")
        observed = observe(sides, keys, self.seed, copies=copies, serial=self.serial)
        data = observed.data
        if (count := len(data) if data.memory else data.group_count) < least:
            kind = "distinct ids" if count < len(data) else "distinct rows (copies=False keeps the equal ones)"
            raise NoEstimate(f"too few rows: an estimate needs {least}, and there are {count} {kind}")
        if any(c.is_category and len(c.levels) == len(data) for side in (data.x, data.y) for c in side.columns):
            raise NoEstimate("a column has a different text in every row, as ids have: leave it out, or embed it")
        return observed

    def find(self, data: Observations) -> tuple[str, Finding]:
        name, found = methods.run(self.method, data, self.seed, self.device, **self.options)
        if not math.isfinite(found.estimate.mi):
            raise FloatingPointError(f'{name} diverged on this data; "auto" cannot')
        return name, found

    def result(self, name: str, found: Finding, data: Observations, pmi: Any, least_p: float = 0.001) -> MIResult:
        unit, bounds = NATS_PER_UNIT[self.units], uncertainty.bounded(found, data)
        low, high = uncertainty.interval(found, data, bounds)
        return MIResult(
            mi=bounds.mi / unit,
            interval=(float(low / unit), float(high / unit)),
            stderr=float(max(high - bounds.mi, bounds.mi - low) / uncertainty.Z / unit),
            units=self.units,
            method=name,
            is_lower_bound=found.estimate.is_lower_bound,
            ceiling=bounds.ceiling / unit,
            at_ceiling=bounds.at_ceiling,
            rows=len(data),
            _pmi=pmi,
            _test=lambda: independence.p_value(data, found, self.seed, least_p),
        )


def joined_tables(x: Any, y: Any, given: Any, ids: Any) -> tuple[list[Table], np.ndarray | None]:
    """x, y and anything given, row for row and with no column in common, and a key for each row if they have any."""
    if all(side is None or isinstance(side, np.ndarray) or _is_plain_series(side) for side in (x, y, given)):
        x, y, given = (side if side is None else np.asarray(side) for side in (x, y, given))
    pair = join(as_table(x, "x", categories=True), as_table(y, "y", categories=True))
    tables, keys = [pair.a, pair.b], pair.ids if ids is None else as_keys(pair.per_pair(ids, "ids"), "ids")
    if given is not None:
        tables = join_all(*tables, as_table(given, "given", categories=True))
        if len(tables[0]) != len(pair.a):
            raise ValueError(
                f"given must have a row for each row of x, and it has {len(tables[0]):,} for {len(pair.a):,}"
            )
        keys = tables[0].ids if keys is None else keys
        for index in (0, 1):
            tables[index] = without_shared_columns(tables[index], tables[2])[0]
    tables[:2] = without_shared_columns(*tables[:2])
    keys = groups_or(keys, tables) if ids is None else keys
    return tables, None if keys is None else as_row_keys(keys)


def groups_or(ids: Any, tables: list[Table]) -> Any:
    """Unless the ids repeat, a column such as "patient" that is no feature says which rows are related."""
    named = [(name, values) for table in tables for name, values in table.keys.items() if is_id_name(name)]
    if not named or (ids is not None and len(set(ids)) < len(ids)):
        return ids
    features = {name for table in tables for name in table.names or ()}
    for name, values in named:
        distinct = set(values.tolist())
        if name not in features and "" not in distinct and methods.LEAST_ROWS <= len(distinct) < len(values):
            tell(f"rows with the same {name!r} are taken to be related, in {len(distinct):,} groups")
            return values
    return ids


def _is_plain_series(side: Any) -> bool:
    """Numbers whose index only counts the rows. Joining by that would take far longer than counting them does."""
    if not (isinstance(side, pd.Series) and isinstance(side.dtype, np.dtype) and side.dtype.kind in "buif"):
        return False
    return side.index.name is None and side.index.equals(pd.RangeIndex(len(side)))


def report(observed: Observed) -> None:
    if observed.copies:
        warnings.warn(
            f"{observed.copies:,} rows look like copies of others, and were left out. If they are separate draws "
            "of discrete values, set copies=False",
            stacklevel=3,
        )
    if memory := observed.data.memory:
        tell(
            f"neighbouring rows depend on each other, over about {memory:,} rows, so they are kept together in "
            "blocks. If the rows are only sorted, set serial=False"
        )


def _complete_columns(table: Table) -> list[np.ndarray]:
    columns = as_columns(table.features, table.source)
    for index, column in enumerate(columns):
        if (gaps := is_missing(column)).any():
            name = f" ({table.names[index]!r})" if table.names and table.names[index] else ""
            raise ValueError(
                f"{table.source} has NaN, infinity or no value in row {gaps.argmax()}, column {index}{name}, "
                "counting from 0: leave out such rows, or fill them in"
            )
    return columns


def _same_columns(table: Table, names: list[str] | None, width: int) -> list[np.ndarray]:
    is_named = names is not None and all(names) and table.names is not None and all(table.names)
    columns = _complete_columns(Table(table.features_named(names) if is_named else table.features, source=table.source))
    if len(columns) != width:
        raise ValueError(f"{table.source} must have {width} columns, got shape {table.features.shape}")
    return columns
