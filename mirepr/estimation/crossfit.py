"""Cross-fitting: every row is scored once, by a model that neither trained nor stopped on it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mirepr.data.splits import divide_groups
from mirepr.estimation.result import Finding
from mirepr.estimation.samples import Sample, Views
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


class Fit(Protocol):
    def __call__(self, train: Sample, validation: Sample) -> Fitted: ...


def mean_of(pmi: Callable[[Views, Views], Tensor], *, is_lower_bound: bool = False) -> Fitted:
    """For a model that normalises itself."""
    return Fitted(pmi, lambda rows: Estimate(float(pmi(rows.x, rows.y).mean()), is_lower_bound=is_lower_bound))


def cross_fitted(fit: Fit, sample: Sample, seed: int) -> Finding:
    groups = np.arange(len(sample)) if sample.ids is None else sample.ids.numpy()
    random, pointwise = np.random.default_rng(seed), np.empty(len(sample))
    models, estimates, sizes, on_training = [], [], [], []
    for held in divide_groups(groups, [1 / FOLDS] * (FOLDS - 1), seed):
        rest = random.permutation(np.setdiff1d(np.arange(len(sample)), held))
        share = min(_VALIDATION_SHARE, BLOCK_ROWS / len(rest))
        validation, train = (sample.select(rest[part]) for part in divide_groups(groups[rest], [share], seed))
        if min(len(np.unique(groups[held])), len(validation)) < 2:
            raise ValueError("a few ids have most of the rows, so the rows cannot be divided into folds")
        model = fit(train, validation)
        models.append(model)
        on_training.append(float(model.pmi(train.x, train.y).mean()))
        for rows in np.array_split(random.permutation(held), math.ceil(len(held) / BLOCK_ROWS)):
            block = sample.select(rows)
            pointwise[rows] = model.pmi(block.x, block.y)
            estimates.append(model.estimate(block))
            sizes.append(len(rows))

    values = np.array([each.mi for each in estimates])
    mi, ceiling = np.average([(each.mi, each.ceiling) for each in estimates], axis=0, weights=sizes)
    by_rows = np.square(np.bincount(groups, pointwise - pointwise.mean())).sum() / len(sample) ** 2
    sampling = max(by_rows, values.var(ddof=1) / len(values))
    # A fitted model scores its own rows about as far above the truth as it scores new ones below.
    fitting = max(0, np.mean(on_training) - pointwise.mean()) / 2
    undetectable = 1 / len(validation)
    return Finding(
        Estimate(float(mi), float(ceiling), all(each.is_lower_bound for each in estimates)),
        math.sqrt(sampling + fitting**2 + undetectable**2),
        lambda x, y: torch.stack([model.pmi(x, y) for model in models]).mean(0),
    )


def train_until_no_gain(
    model: nn.Module, columns: Callable[[Sample], list[Any]], train: Sample, validation: Sample, steps: int
) -> None:
    """Minimise ``model(*columns(rows))``, and leave the model in eval mode where it did best on `validation`."""
    optimizer = torch.optim.AdamW(
        model.parameters(), _LEARNING_RATE, (0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True
    )
    weights, scores = BestAverage(model, _AVERAGED_STEPS, forgetting=4), []
    weights.average.eval()
    inputs, held = columns(train), columns(validation)
    for step in range(steps + 1):
        if step % _STEPS_PER_CHECK == 0:
            scores.append(-float(weights.average(*held)))
            weights.keep_if_best(scores)
            if has_stalled(scores, patience=max(_LEAST_PATIENCE, best_check(scores) / 3)):
                break
        rows = torch.randperm(len(train))[:_BATCH_SIZE]
        optimizer.zero_grad()
        with torch.enable_grad():
            model(*(None if x is None else x[rows] for x in inputs)).backward()
        optimizer.step()
        weights.update(step + 1)
    model.load_state_dict(weights.best.state_dict())
    model.eval()
