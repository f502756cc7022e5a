"""`estimate_mi`: from two sets of rows to a number that can be trusted."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np
import torch

from mirepr.arrays import as_codes
from mirepr.data.tables.paired import agreed_keys, as_table
from mirepr.data.tables.reading import Table
from mirepr.estimation import classical, learned
from mirepr.estimation.crossfit import Fit, cross_fitted
from mirepr.estimation.hybrid import fit_hybrid
from mirepr.estimation.neural import ALIASES, OBJECTIVES
from mirepr.estimation.result import NATS_PER_UNIT, Finding, MIResult
from mirepr.estimation.samples import Sample, Variable, as_columns, rows_without_copies
from mirepr.names import look_up
from mirepr.objectives import Estimate

_CLASSICAL: dict[str, Any] = {"counting": classical.counting, "gaussian": classical.gaussian, "ksg": classical.ksg}
METHODS = ("auto", "hybrid", *_CLASSICAL, "kde", "barber-agakov", "cross-entropy", *OBJECTIVES)
_ALIASES = {**ALIASES, "cca": "gaussian", "knn": "ksg", "ba": "barber-agakov", "ce": "cross-entropy"}

LEAST_ROWS = 50
# Of more rows than this a random part is used, which still gives a standard error near 0.005.
MOST_ROWS = 100_000
# "auto" counts if a new row has at most this chance of being unlike all the others.
_MOST_UNREPEATED = 0.02
# In this few columns, neighbours resolve sharp edges that a network blurs, but only well below their ceiling.
_MOST_KSG_COLUMNS, _KSG_HEADROOM = 3, 2.0
_STEPS = 1500


@torch.inference_mode(False)
def estimate_mi(
    x: Any, y: Any, *, method: str = "auto", units: str = "nats", ids: Any = None, seed: int = 0, **options: Any
) -> MIResult:
    """The mutual information between x and y, whose rows pair up.

    Args:
        x: An array, a tensor, a data frame or a file that `read_table` reads: numbers or text.
        y: The same.
        method: One of `METHODS`. "auto" counts if the values repeat enough, is "ksg" for up to three columns in
            all, and is otherwise "hybrid".
        units: "nats" or "bits".
        ids: Rows with equal ids are not independent, so a learned method keeps them in one fold.
        options: `steps`, the most that a network trains for; `k` for "ksg"; `readout` and the objective's
            own options, as `NeuralEstimator` takes them.

    >>> random = np.random.default_rng(0)
    >>> x = random.normal(size=(2000, 3))
    >>> result = estimate_mi(x, np.exp(x[:, 0] + random.normal(size=2000)))
    >>> abs(result.mi - math.log(2) / 2) < 2 * result.stderr
    True
    """
    method, units = look_up(method, METHODS, "method", _ALIASES), look_up(units, NATS_PER_UNIT, "unit")
    tables = _as_tables(x, y)
    sides = _paired(*((table.features, table.source) for table in tables))
    ids = agreed_keys(*tables, "ids") if ids is None else ids
    groups = None if ids is None else as_codes(ids=(ids, len(sides[0])))[0]

    rows = np.arange(len(sides[0]))
    if len(rows) > MOST_ROWS:
        rows = np.random.default_rng(seed).choice(rows, MOST_ROWS, replace=False)
    variables = [Variable(side[rows], name) for side, name in zip(sides, "xy", strict=True)]
    if method != "counting" and len(distinct := rows[rows_without_copies(*variables)]) < len(rows):
        rows, variables = distinct, [Variable(side[distinct], name) for side, name in zip(sides, "xy", strict=True)]
    independent = len(rows) if groups is None else len(np.unique(groups[rows]))
    if independent < (2 if method == "counting" else LEAST_ROWS):
        kind = "distinct ids" if independent < len(rows) else "rows" if len(rows) == len(sides[0]) else "distinct rows"
        raise ValueError(f"too few rows: an estimate needs {LEAST_ROWS}, and there are {independent} {kind}")
    views = [variable.encode(side[rows]) for variable, side in zip(variables, sides, strict=True)]
    sample = Sample(
        views[0], views[1], None if groups is None or independent == len(rows) else torch.from_numpy(groups[rows])
    )

    if not all(variable.columns for variable in variables):
        method, found = "constant", Finding(Estimate(0), 0, lambda x, _: np.zeros(len(x.scores)))
    else:
        _check_options(method, options)
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
            torch.default_generator.manual_seed(seed)
            if method == "auto":
                method, found = _run_what_suits(sample, variables[1], seed, options)
            else:
                found = _run(method, sample, variables[1], seed, options)
    if not math.isfinite(found.estimate.mi):
        raise FloatingPointError(f'{method} diverged on this data; "auto" cannot')

    names = [table.names for table in tables]

    def pmi(x: Any, y: Any) -> np.ndarray:
        given = zip(_as_tables(x, y), names, strict=True)
        new = _paired(*((table.features_named(known), table.source) for table, known in given))
        with torch.no_grad():
            return np.asarray(found.pmi(*map(Variable.encode, variables, new)), dtype=np.float64)

    mi, ceiling, unit = max(0.0, float(found.estimate.mi)), found.estimate.ceiling, NATS_PER_UNIT[units]
    is_bound, at_ceiling = found.estimate.is_lower_bound, mi >= ceiling - 1
    return MIResult(mi / unit, found.stderr / unit, units, method, is_bound, ceiling / unit, at_ceiling, len(rows), pmi)


def _as_tables(x: Any, y: Any) -> tuple[Table, Table]:
    return as_table(x, "x", categories=True), as_table(y, "y", categories=True)


def _paired(*named: tuple[Any, str]) -> list[np.ndarray]:
    x, y = (as_columns(values, name) for values, name in named)
    if len(x) != len(y):
        raise ValueError(f"{named[0][1]} has {len(x)} rows and {named[1][1]} has {len(y)}: they must pair up")
    return [x, y]


def _run_what_suits(sample: Sample, y: Variable, seed: int, options: dict[str, Any]) -> tuple[str, Finding]:
    if sample.ids is None:  # only folds can keep related rows apart
        if classical.unrepeated_share(sample) <= _MOST_UNREPEATED:
            return "counting", classical.counting(sample, seed)
        if sample.x.scores.shape[1] + sample.y.scores.shape[1] <= _MOST_KSG_COLUMNS:
            found = classical.ksg(sample, seed)
            if found.estimate.mi < found.estimate.ceiling - _KSG_HEADROOM:
                return "ksg", found
    return "hybrid", _run("hybrid", sample, y, seed, options)


def _check_options(method: str, options: dict[str, Any]) -> None:
    known = {"counting": [], "gaussian": [], "ksg": ["k"], "kde": []}.get(method, ["steps"])
    if method in OBJECTIVES:
        known += ["readout", *inspect.signature(OBJECTIVES[method]).parameters]
    for name in options.keys() - known:
        raise TypeError(f"{method} has no option {name!r}" + (f"; it takes {', '.join(known)}" if known else ""))
    if not (isinstance(steps := options.get("steps", 1), int) and steps > 0):
        raise ValueError(f"steps must be a whole number above 0, got {steps!r}")


def _run(method: str, sample: Sample, y: Variable, seed: int, options: dict[str, Any]) -> Finding:
    if method in _CLASSICAL:
        return _CLASSICAL[method](sample, seed, **options)
    fit: Fit
    if method == "kde":
        fit = learned.fit_kernel_density
    elif method == "cross-entropy":
        column, *others = y.columns.values()
        if others or not column.is_discrete or len(column.levels) > learned.MAX_CLASSES:
            raise ValueError(f"cross-entropy needs y to be one column of up to {learned.MAX_CLASSES:,} classes")
        fit = partial(learned.fit_classifier, counts=torch.from_numpy(column.counts), **{"steps": _STEPS, **options})
    elif method == "barber-agakov" and any(column.is_discrete for column in y.columns.values()):
        raise ValueError('barber-agakov needs a continuous y; for classes, use "cross-entropy"')
    else:
        special = {"hybrid": fit_hybrid, "barber-agakov": learned.fit_regression}
        fit = partial(special.get(method, partial(learned.fit_critic, method=method)), **{"steps": _STEPS, **options})
    return cross_fitted(fit, sample, seed)
