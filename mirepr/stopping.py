"""Early stopping on an average of the weights, which is smoother to judge and better to keep than the last step's."""

import copy
from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

Model = TypeVar("Model", bound=nn.Module)


class BestAverage(Generic[Model]):
    """Two frozen copies of a model: `average` follows its parameters, and `best` is that average at its best check.

    The copies are its only state. The caller counts the steps and keeps the scores, so a checkpoint that holds
    those and the two copies resumes exactly. Buffers stay as they were when the copies were made.

    Args:
        model: The model that is being trained.
        steps: About how many of the last steps the average covers.
        forgetting: How quickly the first steps fade. At 1, they are averaged evenly until there are `steps` of them.

    >>> model, scores = nn.Linear(2, 1), [0.1, 0.3]
    >>> weights = BestAverage(model, steps=50)
    >>> weights.update(step=1)
    >>> weights.keep_if_best(scores)
    >>> has_stalled([*scores, 0.2, 0.3], patience=2)
    True
    """

    def __init__(self, model: Model, steps: int, *, forgetting: int = 1) -> None:
        self.average, self.best = (copy.deepcopy(model).requires_grad_(False) for _ in range(2))
        self._steps, self._forgetting = steps, forgetting
        self._parameters = list(self.average.parameters()), list(model.parameters())

    def update(self, step: int) -> None:
        """Move the average towards the model. Call it after each step of the optimizer, counting from 1."""
        share = max(1 / self._steps, self._forgetting / (step - 1 + self._forgetting))
        # AveragedModel would rename the weights in checkpoints, and gather them anew at each step.
        get_ema_multi_avg_fn(1 - share)(*self._parameters, None)

    def keep_if_best(self, scores: Sequence[float]) -> None:
        """Copy the average to `best` if the last score, which is the average's, is higher than all before it."""
        if best_check(scores) == len(scores) - 1:
            self.best.load_state_dict(self.average.state_dict())


def best_check(scores: Sequence[float]) -> int:
    """The index of the first of the highest scores. A later NaN is never the best."""
    return max(range(len(scores)), key=scores.__getitem__)


def has_stalled(scores: Sequence[float], patience: float) -> bool:
    """Whether `patience` checks have passed since the best one."""
    return bool(scores) and len(scores) - 1 - best_check(scores) >= patience
