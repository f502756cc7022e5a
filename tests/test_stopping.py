import math

import pytest
import torch
from torch import nn

from mirepr.stopping import BestAverage, best_check, has_stalled


def test_the_average_is_even_at_first_and_then_exponential():
    model = nn.Linear(1, 1).double()
    weights = BestAverage(model, steps=3)
    seen = []
    for step, value in enumerate([3.0, 6, 12, 1], start=1):
        nn.init.constant_(model.bias, value)
        weights.update(step)
        seen.append(float(weights.average.bias))
    assert seen == pytest.approx([3, 4.5, 7, 7 * 2 / 3 + 1 / 3])


def test_the_best_average_is_kept_through_ties_and_nan():
    model = nn.Linear(1, 1)
    weights, scores = BestAverage(model, steps=1), []
    for step, score in enumerate([0.1, 0.5, 0.5, math.nan, 0.2], start=1):
        nn.init.constant_(model.bias, step)
        weights.update(step)
        scores.append(score)
        weights.keep_if_best(scores)
    assert torch.equal(weights.best.bias, torch.tensor([2.0]))
    assert best_check(scores) == 1
    assert [has_stalled(scores[:count], patience=2) for count in range(6)] == [False] * 4 + [True] * 2
