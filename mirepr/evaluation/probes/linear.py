"""The linear probe."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mirepr.data.splits import hold_out
from mirepr.evaluation.probes.inputs import ProbeData, Task, read_probe_data
from mirepr.evaluation.probes.results import ProbeResult, count_hits, score_predictions
from mirepr.evaluation.probes.solver import fit_linear, outputs_of, pointwise_loss, principal_axes
from mirepr.hardware import choose_device
from mirepr.messages import progress_bar

INVERSE_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1, 10, 100)

# Of the objective. A fit that only ranks a penalty may stop sooner than the one that is scored.
_TRIAL_TOLERANCE, _FINAL_TOLERANCE = 1e-4, 1e-6
_ROWS_AT_ONCE = 8192


def linear_probe(
    train_x: Any,
    train_y: Any,
    test_x: Any,
    test_y: Any,
    *,
    cs: Sequence[float] = INVERSE_PENALTIES,
    validation: float = 0.2,
    task: Task | None = None,
    shots: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> ProbeResult:
    """Score standardised features by logistic regression, or by ridge regression if the targets are measurements.

    Args:
        train_x: The training features, as an array, a tensor or a data frame.
        train_y: Their classes, as numbers or text; sets of labels; or measurements. −1 and NaN mark no label.
        test_x: The test features.
        test_y: Their targets.
        cs: The inverse penalties to choose from. Each is scikit-learn's C, or 1 / alpha for its `Ridge`.
        validation: The share of the training rows that chooses. The model is then fitted on all of them.
        task: "classification", "multilabel" or "regression". By default the targets decide.
        shots: If set, only this many training rows of each class are used.
        seed: Chooses those rows, and the validation rows.
        device: Where the model is fitted.

    >>> x, y = [[-2.0], [-1], [1], [2]], ["low", "low", "high", "high"]
    >>> linear_probe(x, y, [[-3.0], [3]], ["low", "high"]).per_class
    {'high': 1.0, 'low': 1.0}
    """
    data = read_probe_data(train_x, train_y, test_x, test_y, task=task, shots=shots, seed=seed)
    return run_linear(data, cs=cs, validation=validation, seed=seed, device=device)


def run_linear(
    data: ProbeData,
    *,
    cs: Sequence[float] = INVERSE_PENALTIES,
    validation: float = 0.2,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> ProbeResult:
    if len(cs) == 0 or not all(0 < c < np.inf for c in cs):
        raise ValueError(f"cs must be positive numbers, got {cs}")
    if data.task == "classification" and data.outputs == 1:
        raise ValueError("train_y has one class, and a linear probe needs two or more")
    target = choose_device(device)
    held = hold_out(data.train_y if data.task == "classification" else np.zeros(len(data.train_y)), validation, seed)
    order = np.argsort(held, kind="stable")  # so that each part is a slice, and the features are copied once
    x, y = torch.from_numpy(data.train_x[order]).to(target), data.train_y[order]
    standardise = _standardise_in_place(x)
    centre, unit = (y.mean(0), y.std(0) + (y.std(0) == 0)) if data.task == "regression" else (0, 1)
    targets = torch.from_numpy(y if y.ndim == 1 else ((y - centre) / unit).astype(np.float32)).to(target)

    with torch.autocast(target.type, enabled=False), progress_bar(0, "linear probe", "passes") as bar:
        fit = partial(fit_linear, task=data.task, axes=principal_axes(x), on_pass=bar.update)
        weights = x.new_zeros(data.outputs, x.shape[1] + 1)
        c, weights = _choose_penalty(fit, x, targets, data.task, weights, sorted(cs), int((~held).sum()))
        weights, converged = fit(x, targets, start=weights, c=c, tolerance=_FINAL_TOLERANCE)
    if not converged:
        warnings.warn(f"the linear probe did not converge at C = {c:g}, so its score may be too low", stacklevel=3)

    def predictions() -> Iterator[np.ndarray]:
        for start in range(0, len(data.test_x), _ROWS_AT_ONCE):
            rows = standardise(torch.tensor(data.test_x[start : start + _ROWS_AT_ONCE], device=target))
            with torch.autocast(target.type, enabled=False):
                outputs = outputs_of(rows, weights).T.cpu().double()
            yield (outputs.sigmoid() if data.task == "multilabel" else outputs).numpy() * unit + centre

    return score_predictions(data, predictions(), c=c, converged=converged)


def _standardise_in_place(x: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns what does the same to other rows. The range comes first, so no square overflows and constants are 0."""
    low, span = x.amin(0), x.amax(0) - x.amin(0)
    span[span == 0] = 1
    mean = x.sub_(low).div_(span).mean(0)
    squares = torch.stack([part.square().sum(0) for part in x.sub_(mean).split(_ROWS_AT_ONCE)])
    deviation = (squares.sum(0) / len(x)).sqrt()
    deviation[deviation == 0] = 1
    x.div_(deviation)
    return lambda rows: ((rows - low) / span - mean) / deviation


def _choose_penalty(
    fit: Any, x: Tensor, y: Tensor, task: Task, weights: Tensor, cs: list[float], fitted: int
) -> tuple[float, Tensor]:
    """The best inverse penalty for the rows from `fitted` on, and the weights that the rows before have there."""
    if len(cs) == 1 or fitted == len(x):
        return cs[len(cs) // 2], weights
    trials: list[tuple[tuple[float, ...], float, Tensor]] = []
    for c in cs:
        # Each fit starts from the one before, so the path from strong to weak penalties costs little more than one.
        weights, _ = fit(x[:fitted], y[:fitted], start=weights, c=c, tolerance=_TRIAL_TOLERANCE)
        outputs = outputs_of(x[fitted:], weights)
        merits = [-float(pointwise_loss(task, outputs, y[fitted:])[0])]
        if task == "classification":
            merits.insert(0, count_hits(outputs.T.cpu().numpy(), y[fitted:].cpu().numpy())[:, 0].sum())
        trials.append((tuple(merits), c, weights))
        # Once every measure falls, weaker penalties only overfit further, and they are the slow ones to fit.
        has_fallen = len(trials) > 1 and all(new < old for new, old in zip(merits, trials[-2][0], strict=True))
        if has_fallen and task != "regression":
            break
    return max(trials, key=lambda trial: trial[0])[1:]
