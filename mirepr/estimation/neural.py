"""Any objective on any critic, with any read-out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mirepr import objectives
from mirepr.losses.inputs import Keys, read_rows
from mirepr.names import look_up
from mirepr.objectives import Estimate, Objective, readouts
from mirepr.pairs import Pairs, log
from mirepr.pairs.critics import Critic, SeparableCritic
from mirepr.pairs.layouts import Pairing

# Six nats of depth keep RJE within 0.012 of Donsker-Varadhan. As a loss it trains better with less.
_RJE_DEPTH = 6.0

OBJECTIVES: dict[str, Callable[..., Objective]] = {
    "infonce": objectives.InfoNCE,
    "infonce-anchor": objectives.AnchoredInfoNCE,
    "interpolated": objectives.Interpolated,
    "js": objectives.JS,
    "smile": objectives.SMILE,
    "pcc": objectives.PCC,
    "drfc": objectives.DRFC,
    "rpc": objectives.RPC,
    "dv": objectives.DV,
    "mine": objectives.MINE,
    "nwj": objectives.NWJ,
    "tuba": objectives.TUBA,
    "dm1": objectives.DensityMatchingI,
    "dm2": objectives.DensityMatchingII,
    "rje": partial(objectives.RJE, k=_RJE_DEPTH),
    "rje-b": partial(objectives.RJE, form="b", k=_RJE_DEPTH),
}
ALIASES = {"cpc": "infonce", "rjea": "rje", "uba": "tuba", "anchor": "infonce-anchor"}
READOUTS: dict[str, Callable[[Pairs], Estimate]] = {
    "mean": readouts.mean,
    "calibrated": readouts.calibrated,
    "infonce": objectives.InfoNCE().estimate,
    "nwj": readouts.nwj,
    "dv": readouts.dv,
    "smile": readouts.smile,
    "rje": objectives.RJE(k=_RJE_DEPTH).estimate,
}


class NeuralEstimator(nn.Module):
    """A critic to train in your own loop. Calling it gives the loss, and `estimate` reads a batch.

    Args:
        method: The objective, one of `OBJECTIVES`. `options` go to its constructor, as tau does to "smile".
        critic: The default is a `SeparableCritic`. The papers use a `ConcatCritic`, which is far slower.
        readout: One of `READOUTS`, in place of the objective's own.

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
        self.objective = OBJECTIVES[look_up(method, OBJECTIVES, "objective", ALIASES)](**options)
        self.readout = readout and look_up(readout, READOUTS, "read-out")
        self.critic = critic or SeparableCritic(x_features, y_features)
        self.bias = nn.Parameter(torch.zeros(()))
        self.baseline = (
            nn.Sequential(nn.Linear(x_features, 128), nn.ReLU(), nn.Linear(128, 1), nn.Flatten(0))
            if self.objective.uses_baseline
            else None
        )

    def forward(self, x: Tensor, y: Tensor, *, ids: Keys = None) -> Tensor:
        _check_rows(x)
        return self.objective.loss(self._for_batch_size(self._pairs(x, y, ids)))

    @torch.no_grad()
    def estimate(self, x: Tensor, y: Tensor, *, ids: Keys = None, readout: str | None = None) -> Estimate:
        """From a batch of any size that the critic has not trained on. `readout` replaces the estimator's."""
        _check_rows(x)
        readout = readout or self.readout
        if readout is None:
            return self.objective.estimate(self._for_batch_size(self._pairs(x, y, ids)))
        return READOUTS[look_up(readout, READOUTS, "read-out")](self.pmi_pairs(x, y, ids))

    @torch.no_grad()
    def pmi_pairs(self, x: Tensor, y: Tensor, ids: Keys = None) -> Pairs:
        """All pairs of a batch, scored by their pointwise mutual information."""
        return self._pairs(x, y, ids).mapped(self.objective.pmi)

    def pmi(self, x: Tensor, y: Tensor) -> Tensor:
        """Of each row of x with its row of y. InfoNCE, DV, MINE and RJE give it up to a constant."""
        return self.pmi_pairs(x, y).positive_by_anchor[: len(x)]

    def _pairs(self, x: Tensor, y: Tensor, ids: Keys) -> Pairs:
        rows, pairing = read_rows([x, y], ids, gather=False), Pairing(self.critic)
        if self.baseline is None:
            return pairing.between(*rows).shifted(self.bias)
        return replace(pairing.one_way(rows[0], rows[1]).shifted(self.bias), log_baseline=self.baseline(x))

    def _for_batch_size(self, pairs: Pairs) -> Pairs:
        """PCC's best score is the PMI less log K. Given that offset, one critic serves batches of any size."""
        if not isinstance(self.objective, objectives.PCC):
            return pairs
        return pairs.shifted(-torch.as_tensor(log(pairs.negatives_per_positive)))


def _check_rows(x: Tensor) -> None:
    if len(x) < 2:
        raise ValueError(f"a batch needs at least two rows, got {len(x)}")
