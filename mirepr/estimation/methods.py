"""The methods by name, and how the default chooses among them."""

import inspect
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from mirepr.estimation import learned
from mirepr.estimation.classifier import MOST_CLASSES, classifier
from mirepr.estimation.columns import FEW_VALUES, is_discrete
from mirepr.estimation.counting import Counts, counting
from mirepr.estimation.crossfit import Fit, Training, cross_fitted, folds, standard_error
from mirepr.estimation.gaussian import gaussian
from mirepr.estimation.hybrid import hybrid
from mirepr.estimation.neighbours import ksg
from mirepr.estimation.result import Finding, Witness
from mirepr.estimation.samples import Observations, Values, Variable, stream
from mirepr.objectives import Estimate
from mirepr.objectives.registry import ESTIMATOR_ALIASES, ESTIMATOR_NAMES, objective_factory

Method = Callable[[Observations, int], Finding]  # from the rows and a seed

_UNTRAINED: dict[str, Any] = {"counting": counting, "gaussian": gaussian, "ksg": ksg}
METHODS = ("auto", "hybrid", "classifier", *_UNTRAINED, "kde", "barber-agakov", "cross-entropy", *ESTIMATOR_NAMES)
ALIASES = {**ESTIMATOR_ALIASES, "cca": "gaussian", "knn": "ksg", "ba": "barber-agakov", "ce": "cross-entropy"}

LEAST_ROWS = 50
_STEPS = 1500
# In this few columns, neighbours resolve sharp edges that a network blurs, but only well below their ceiling.
_MOST_KSG_COLUMNS, _KSG_HEADROOM = 3, 2.0
# With this many groups, "auto" makes do with a row of each. With fewer, a model learns from all the rows.
_MANY_GROUPS = 500
_MOST_DRAWS = 8
_MOST_WITNESS_ROWS = 2000
# Threads share torch's global generator.
_ONE_AT_A_TIME = threading.RLock()


def check_options(method: str, options: dict[str, Any]) -> None:
    known = {"counting": [], "gaussian": [], "ksg": ["k"], "kde": []}.get(method, ["steps"])
    if method in ESTIMATOR_NAMES:
        known += ["readout", *inspect.signature(objective_factory(method)).parameters]
    for name in options.keys() - known:
        raise TypeError(f"{method} has no option {name!r}" + (f"; it takes {', '.join(known)}" if known else ""))
    if not (isinstance(steps := options.get("steps", 1), int) and steps > 0):
        raise ValueError(f"steps must be a whole number above 0, got {steps!r}")


def run(method: str, data: Observations, seed: int, device: torch.device, **options: Any) -> tuple[str, Finding]:
    """The name of the method that was used, and what it found."""
    if not (data.x.columns and data.y.columns):
        return "constant", Finding.nothing()
    if method in _UNTRAINED:
        if method != "counting" and data.independent_rows < LEAST_ROWS:
            raise ValueError(f'these rows are a series with too long a memory for {method}: use the method "auto"')
        return method, _on_independent_rows(partial(_UNTRAINED[method], **options), data, seed)
    training = Training(options.pop("steps", _STEPS), device)
    if method == "auto":
        return _best(_what_suits(data, seed, training))
    return method, _learn(_learned_method(method, data, training, options), data, seed)


def _best(findings: Iterator[tuple[str, Finding]]) -> tuple[str, Finding]:
    """Each of these reads low where it does not suit the data. So a later one wins if it reads clearly higher."""
    name, best = next(findings)
    for other_name, other in findings:
        if other.estimate.mi - other.stderr > max(best.estimate.mi, other.stderr):
            name, best = other_name, other
    return name, best


def _what_suits(data: Observations, seed: int, training: Training) -> Iterator[tuple[str, Finding]]:
    is_narrow = _numbers_in(*data.variables) <= _MOST_KSG_COLUMNS + (data.given is not None)
    if data.groups is not None and data.group_count < _MANY_GROUPS:
        yield from _learned_findings(data, seed, training)
        yield from [("ksg", _ksg_across_folds(data, seed))] if is_narrow else []
        return
    if (counts := Counts(next(_independent_rows(data, seed)))).are_enough:
        yield "counting", _on_independent_rows(_count, data, seed, counts.estimate())
        return
    found = _on_independent_rows(ksg, data, seed) if is_narrow else None
    has_room = found and found.estimate.mi < found.estimate.ceiling - _KSG_HEADROOM
    if not (found and (has_room or _is_label(data.x) or _is_label(data.y))):
        yield from _learned_findings(data, seed, training)
    yield from [("ksg", found)] if found else []
    yield from _with_numbers_as_categories(data, seed)


def _ksg_across_folds(data: Observations, seed: int) -> Finding:
    """Each row's neighbours come from the other folds, and so from other groups."""
    pointwise = np.empty(len(data))
    for fold in folds(data, seed):
        found = ksg(data.select(np.r_[fold.train, fold.validation]), seed)
        pointwise[fold.held] = found.pmi(*(side.values(fold.held) for side in data.variables))
    estimate = replace(found.estimate, mi=float(pointwise.mean()))
    return found._replace(estimate=estimate, stderr=standard_error(pointwise, data), is_learned=True)


def _with_numbers_as_categories(data: Observations, seed: int) -> Iterator[tuple[str, Finding]]:
    """Numbers that repeat may be codes of categories, whose order means nothing."""
    for index, side in enumerate((data.x, data.y)):
        others = [each for each in data.variables if each is not side]
        has_order = len(side.class_counts) > 2 and not all(column.is_category for column in side.columns)
        if has_order and is_discrete(side.class_counts) and _numbers_in(*others) <= _MOST_KSG_COLUMNS:
            yield "ksg", _on_independent_rows(partial(ksg, as_category=index), data, seed)


def _learned_findings(data: Observations, seed: int, training: Training) -> Iterator[tuple[str, Finding]]:
    label = min(data.y, data.x, key=lambda side: len(side.class_counts))
    if _is_label(label):
        method = partial(_learn, partial(classifier, training=training))
        yield "classifier", method(data, seed) if label is data.y else _swapped(method, data, seed)
        if len(label.class_counts) <= FEW_VALUES:
            return
    yield "hybrid", _learn(partial(hybrid, training=training), data, seed)


def _numbers_in(*sides: Variable) -> int:
    """A side's categories make strata, which cost neighbours about as much as one column does."""
    kinds = [[column.is_category for column in side.columns] for side in sides]
    return sum(each.count(False) + math.ceil(each.count(True) / 2) for each in kinds)


def _is_label(side: Variable) -> bool:
    return len(side.class_counts) <= min(MOST_CLASSES, len(side) / 5) and is_discrete(side.class_counts)


def _count(data: Observations, seed: int) -> Finding:
    return Counts(data).estimate()


def _swapped(method: Method, data: Observations, seed: int) -> Finding:
    found = method(replace(data, x=data.y, y=data.x), seed)
    witness = found.witness
    return found._replace(
        pmi=lambda x, y, *given: found.pmi(y, x, *given),
        witness=witness and Witness(witness.rows, lambda x_rows, y_rows: witness.score(y_rows, x_rows)),
    )


def _independent_rows(data: Observations, seed: int) -> Iterator[Observations]:
    """All the rows or, a few times over, a random one of each group."""
    if data.groups is None:
        yield data
        return
    random, sizes = stream(seed, "a row of each group"), np.bincount(data.groups)
    by_group = np.argsort(data.groups, kind="stable")
    for _ in range(min(_MOST_DRAWS, math.ceil(sizes.mean()) + 1)):
        rows = by_group[sizes.cumsum() - sizes + random.integers(sizes)]
        yield replace(data.select(rows), groups=None, memory=0)


def _on_independent_rows(method: Method, data: Observations, seed: int, first: Finding | None = None) -> Finding:
    """For a method with no folds to keep related rows apart. `first` is its finding on the first draw, if known."""

    def unless_constant(rows: Observations) -> Finding:
        return method(rows, seed) if rows.x.columns and rows.y.columns else Finding.nothing()

    def score(x_rows: np.ndarray, y_rows: np.ndarray) -> float:
        return unless_constant(Observations(data.x.select(x_rows), data.y.select(y_rows))).estimate.mi

    draws = _independent_rows(data, seed)
    first_draw = next(draws)
    findings = [first or unless_constant(first_draw), *map(unless_constant, draws)]
    mi, stderr = np.mean([(each.estimate.mi, each.stderr) for each in findings], axis=0).tolist()
    can_test = data.groups is None and method is not counting
    witness = Witness(np.arange(0, len(data), math.ceil(len(data) / _MOST_WITNESS_ROWS)), score) if can_test else None
    return findings[0]._replace(estimate=replace(findings[0].estimate, mi=mi), stderr=stderr, witness=witness)


def _learned_method(name: str, data: Observations, training: Training, options: dict[str, Any]) -> Method:
    fit: Fit
    if name == "hybrid":
        return partial(hybrid, training=training)
    if name in ("classifier", "cross-entropy"):
        most = MOST_CLASSES if name == "classifier" else learned.MAX_CLASSES
        if len(data.y.class_counts) > most or not is_discrete(data.y.class_counts):
            raise ValueError(f"{name} needs y to be up to {most:,} classes, each of several rows")
        if name == "classifier":
            return partial(classifier, training=training)
        fit = partial(learned.fit_cross_entropy, counts=torch.tensor(data.y.class_counts), training=training)
    elif name == "barber-agakov":
        if any(column.is_category or len(column.levels) <= FEW_VALUES for column in data.y.columns):
            raise ValueError('barber-agakov needs a continuous y; for classes, use "classifier"')
        fit = partial(learned.fit_regression, training=training)
    elif name == "kde":
        fit = learned.fit_kernel_density
    else:
        fit = partial(learned.fit_critic, method=name, training=training, **options)
    return partial(cross_fitted, fit)


def _learn(method: Method, data: Observations, seed: int) -> Finding:
    """I(x; y | z) is I(x, z; y) − I(z; y). Both have the same folds, so much of their error cancels."""
    if data.given is None:
        return _seeded(method, data, seed)
    together = Variable([*data.x.all_columns, *data.given.all_columns])
    whole, part = (_seeded(method, replace(data, x=side, given=None), seed) for side in (together, data.given))
    assert whole.pointwise is not None and part.pointwise is not None

    def pmi(x: Values, y: Values, given: Values) -> np.ndarray:
        return whole.pmi([*x, *given], y) - part.pmi(given, y)

    known = max(0.0, part.estimate.mi)
    return Finding(
        Estimate(whole.estimate.mi - known, max(0.0, whole.estimate.ceiling - known)),
        standard_error(whole.pointwise - part.pointwise, data),
        pmi,
        whole.gain,
        overfit=whole.overfit,
        excess=part.overfit / 2,
        nonlinear=max(0, whole.nonlinear - part.nonlinear),
        is_learned=True,
    )


def _seeded(method: Method, data: Observations, seed: int) -> Finding:
    """Whatever modes the caller is in. Networks start from torch's global generator, which must end as it began."""

    def isolated(work: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with _ONE_AT_A_TIME, torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.no_grad():
                torch.default_generator.manual_seed(int(stream(seed, "networks").integers(2**62)))
                with torch.autocast("cpu", enabled=False):
                    return work(*arguments)

        return call

    found = isolated(method)(data, seed)
    witness = found.witness._replace(score=isolated(found.witness.score))
    return found._replace(gain=isolated(found.gain), pmi=isolated(found.pmi), witness=witness, is_learned=True)
