"""Any objective on any critic, with any read-out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mirepr import objectives
from mirepr.losses.inputs import Keys, read_rows
from mirepr.mlp import mlp
from mirepr.names import look_up
from mirepr.objectives import Estimate, readouts
from mirepr.objectives.registry import objective_factory
from mirepr.pairs import Pairs, log
from mirepr.pairs.critics import Critic, SeparableCritic
from mirepr.pairs.layouts import Pairing

READOUTS: dict[str, Callable[[Pairs], Estimate]] = {
    "mean": readouts.mean,
    "calibrated": readouts.calibrated,
    "infonce": objectives.InfoNCE().estimate,
    "nwj": readouts.nwj,
    "dv": readouts.dv,
    "smile": readouts.smile,
    "rje": objectives.TightRJE().estimate,
}


class NeuralEstimator(nn.Module):
    """A critic to train in your own loop. Calling it gives the loss, and `estimate` reads a batch.

    Args:
        method: The name of the objective, such as "infonce", "smile" or "nwj". docs/estimation.md lists them all,
            and each class in `mirepr.objectives` names its paper.
        x_features: The width of a row of x.
        y_features: The width of a row of y.
        critic: The network that scores a pair. The default is a `SeparableCritic`. The papers use a
            `ConcatCritic`, which is far slower.
        readout: How scores become an estimate, in place of the objective's own way: "mean", "calibrated",
            "infonce", "nwj", "dv", "smile" or "rje".
        options: Settings of the objective, such as `tau` for "smile".

    >>> estimator = NeuralEstimator("js", 20, 10, readout="smile")
    >>> x, y = torch.randn(128, 20), torch.randn(128, 10)
    >>> estimator(x, y).backward()
    >>> abs(estimator.estimate(x, y).mi) < 0.1
    True
    """

    def __init__(
        self,
        method: str,
        x_features: int,
        y_features: int,
        *,
        critic: Critic | None = None,
        readout: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.objective = objective_factory(method)(**options)
        self.readout = readout and look_up(readout, READOUTS, "read-out")
        self.critic = critic or SeparableCritic(x_features, y_features)
        self.bias = nn.Parameter(torch.zeros(()))
        self.baseline = None
        if self.objective.uses_baseline:
            self.baseline = mlp(x_features, 128, 1, activation=nn.ReLU).append(nn.Flatten(0))

    def forward(self, x: Tensor, y: Tensor, *, ids: Keys = None) -> Tensor:
        _check_rows(x)
        with _full_precision(x):
            return self.objective.loss(self._for_batch_size(self._pairs(x, y, ids)))

    @torch.no_grad()
    def estimate(self, x: Tensor, y: Tensor, *, ids: Keys = None, readout: str | None = None) -> Estimate:
        """From a batch of any size that the critic has not trained on. `readout` replaces the estimator's."""
        _check_rows(x)
        readout = readout or self.readout
        with _full_precision(x):
            if readout is None:
                return self.objective.estimate(self._for_batch_size(self._pairs(x, y, ids)))
            return READOUTS[look_up(readout, READOUTS, "read-out")](self.pmi_pairs(x, y, ids))

    @torch.no_grad()
    def pmi_pairs(self, x: Tensor, y: Tensor, ids: Keys = None) -> Pairs:
        """All pairs of a batch, scored by their pointwise mutual information."""
        with _full_precision(x):
            return self._pairs(x, y, ids).mapped(self.objective.pmi)

    def pmi(self, x: Tensor, y: Tensor) -> Tensor:
        """Of each row of x with its row of y. InfoNCE, DV, MINE and RJE give it up to a constant."""
        with _full_precision(x):
            return self.pmi_pairs(x, y).positive_by_anchor[: len(x)]

    def _pairs(self, x: Tensor, y: Tensor, ids: Keys) -> Pairs:
        rows, pairing = read_rows([x, y], ids, gather=False), Pairing(self.critic)
        if self.baseline is None:
            return pairing.between(*rows).shifted(self.bias)
        log_baseline = self.baseline(x.to(self.bias.dtype))
        return replace(pairing.one_way(rows[0], rows[1]).shifted(self.bias), log_baseline=log_baseline)

    def _for_batch_size(self, pairs: Pairs) -> Pairs:
        """PCC's best score is the PMI less log K. Given that offset, one critic serves batches of any size."""
        if not isinstance(self.objective, objectives.PCC):
            return pairs
        return pairs.shifted(-torch.as_tensor(log(pairs.negatives_per_positive)))


def _full_precision(x: Tensor) -> torch.autocast:
    """A score's rounding goes through an exponential into the estimate, so autocast is switched off."""
    return torch.autocast(x.device.type, enabled=False)


def _check_rows(x: Tensor) -> None:
    if len(x) < 2:
        raise ValueError(f"a batch needs at least two rows, got {len(x)}")
