"""Cross-fitting: every row is scored once, by a model that neither trained nor stopped on it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mirepr.data.splits import divide_groups
from mirepr.estimation.result import Finding, Witness
from mirepr.estimation.samples import Observations, Sample, Values, Views, stream
from mirepr.objectives import Estimate
from mirepr.stopping import BestAverage, best_check, has_stalled

FOLDS = 5
# Of the rows outside a fold. They choose the model and stop its training.
_VALIDATION_SHARE = 0.15
# A read-out scores all pairs of this many rows at a time.
BLOCK_ROWS = 2048

_BATCH_SIZE = 512
_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 0.15
_STEPS_PER_CHECK = 20
_LEAST_PATIENCE = 4  # checks
# The weights that are checked and kept are an average over about this many steps.
_AVERAGED_STEPS = 30


class Fitted(NamedTuple):
    pmi: Callable[[Views, Views], Tensor]
    estimate: Callable[[Sample], Estimate]


Fit = Callable[[Sample, Sample], Fitted]  # from training rows and validation rows


class Fold(NamedTuple):
    train: np.ndarray  # in random order
    validation: np.ndarray
    held: np.ndarray  # in random order


def mean_of(pmi: Callable[[Views, Views], Tensor], *, is_lower_bound: bool = False) -> Fitted:
    """For a model that normalises itself."""
    return Fitted(pmi, lambda rows: Estimate(float(pmi(rows.x, rows.y).mean()), is_lower_bound=is_lower_bound))


def encoded(data: Observations) -> Sample:
    ids = None if data.groups is None or data.memory else torch.tensor(data.groups)
    return Sample(data.x.encode(), data.y.encode(), ids)


def folds(data: Observations, seed: int) -> Iterator[Fold]:
    """No group is in two parts of a fold. The blocks of a series go to each fold in turn, so that each spans it."""
    random, every_row = stream(seed, "folds"), np.arange(len(data))
    groups = every_row if data.groups is None else data.groups
    if data.memory:
        parts = [np.flatnonzero(groups % FOLDS == fold) for fold in range(FOLDS)]
    else:
        parts = divide_groups(groups, [1 / FOLDS] * (FOLDS - 1), int(random.integers(2**62)))
    for held in parts:
        rest = random.permutation(np.delete(every_row, held))
        share = min(_VALIDATION_SHARE, BLOCK_ROWS / len(rest))
        if data.memory:
            blocks = np.unique(groups[rest])
            is_validation = np.isin(groups[rest], blocks[2 :: round(_VALIDATION_SHARE / share * FOLDS)])
            validation, train = rest[is_validation], rest[~is_validation]
        else:
            validation, train = (rest[i] for i in divide_groups(groups[rest], [share], int(random.integers(2**62))))
        if min(len(np.unique(groups[held])), len(np.unique(groups[validation]))) < 2:
            raise ValueError("a few ids have most of the rows, so the rows cannot be divided into folds")
        yield Fold(train, validation, random.permutation(held))


def cross_fitted(fit: Fit, data: Observations, seed: int) -> Finding:
    sample, parts, pointwise = encoded(data), list(folds(data, seed)), np.empty(len(data))
    models, estimates, sizes, on_training = [], [], [], []
    for fold in parts:
        train = sample.select(fold.train)
        models.append(model := fit(train, sample.select(fold.validation)))
        on_training.append(float(model.pmi(train.x, train.y).mean()))
        for rows in np.array_split(fold.held, math.ceil(len(fold.held) / BLOCK_ROWS)):
            block = sample.select(rows)
            pointwise[rows] = model.pmi(block.x, block.y)
            estimates.append(model.estimate(block))
            sizes.append(len(rows))
    values = np.array([each.mi for each in estimates])
    mi, ceiling = np.average([(each.mi, each.ceiling) for each in estimates], axis=0, weights=sizes)

    def pmi(x: Values, y: Values) -> np.ndarray:
        views = data.x.encode(x), data.y.encode(y)
        return torch.stack([model.pmi(*views) for model in models]).mean(0).numpy()

    def gain_from_more_rows() -> float:
        first, held = parts[0], sample.select(parts[0].held[:BLOCK_ROWS])
        smaller = fit(sample.select(a_quarter(first.train, data)), sample.select(first.validation))
        return models[0].estimate(held).mi - max(0, smaller.estimate(held).mi)

    def score(x_rows: np.ndarray, y_rows: np.ndarray) -> float:
        return float(models[0].pmi(sample.x.select(x_rows), sample.y.select(y_rows)).mean())

    return Finding(
        Estimate(float(mi), float(ceiling), all(each.is_lower_bound for each in estimates)),
        max(standard_error(pointwise, data), values.std(ddof=1) / math.sqrt(len(values))),
        pmi,
        gain_from_more_rows,
        pointwise=pointwise,
        # A fitted model scores its own rows about as far above the truth as it scores new ones below.
        overfit=max(0, np.mean(on_training) - pointwise.mean()),
        witness=Witness(np.sort(parts[0].held[:BLOCK_ROWS]), score),
    )


def a_quarter(rows: np.ndarray, data: Observations) -> np.ndarray:
    """Of rows in random order: those of a quarter of their groups."""
    if data.groups is None:
        return rows[: len(rows) // 4]
    present = np.unique(data.groups[rows])
    return rows[np.isin(data.groups[rows], present[::4])]


def standard_error(pointwise: np.ndarray, data: Observations) -> float:
    """Of the mean of a value for each row, where the rows of a group may err together."""
    errors = pointwise - pointwise.mean()
    sums = errors if data.groups is None else np.bincount(data.groups, errors)
    return math.sqrt(sums @ sums) / len(pointwise)


@dataclass(frozen=True)
class Training:
    """How long a network may train, and where."""

    steps: int
    device: torch.device

    def until_no_gain(
        self, model: nn.Module, columns: Callable[[Sample], list[Any]], train: Sample, validation: Sample
    ) -> None:
        """Minimise ``model(*columns(rows))``. It ends on the CPU, in eval mode, as it did best on `validation`."""
        model.to(self.device)
        inputs, held = ([x if x is None else x.to(self.device) for x in columns(rows)] for rows in (train, validation))
        optimizer = torch.optim.AdamW(
            model.parameters(), _LEARNING_RATE, (0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True
        )
        weights, scores = BestAverage(model, _AVERAGED_STEPS, forgetting=4), []
        weights.average.eval()
        with torch.autocast(self.device.type, enabled=False):
            for step in range(self.steps + 1):
                if step % _STEPS_PER_CHECK == 0:
                    scores.append(-float(weights.average(*held)))
                    weights.keep_if_best(scores)
                    if has_stalled(scores, patience=max(_LEAST_PATIENCE, best_check(scores) / 3)):
                        break
                rows = torch.randperm(len(train), device="cpu")[:_BATCH_SIZE].to(self.device)
                optimizer.zero_grad()
                with torch.enable_grad():
                    model(*(None if x is None else x[rows] for x in inputs)).backward()
                optimizer.step()
                weights.update(step + 1)
        model.load_state_dict(weights.best.state_dict())
        model.cpu().eval()
