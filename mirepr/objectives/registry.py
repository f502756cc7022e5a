"""Every objective that has a name, for losses, estimators and commands. Importing this does not import torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from mirepr import objectives
from mirepr.names import look_up

if TYPE_CHECKING:
    from mirepr.objectives.base import Objective


@dataclass(frozen=True)
class Entry:
    """Classes are given by name, so that listing them loads none."""

    objective: str  # in mirepr.objectives
    loss: str | None = None  # in mirepr.losses, if it is offered as a loss
    is_estimator: bool = True
    settings: Mapping[str, Any] = field(default_factory=dict)


REGISTRY = {
    "infonce": Entry("InfoNCE", "InfoNCELoss"),
    "pcc": Entry("PCC", "PCCLoss"),
    "drfc": Entry("DRFC", "DRFCLoss"),
    "rje": Entry("RJE", "RJELoss", is_estimator=False),
    "js": Entry("JS", "JSLoss"),
    "rpc": Entry("RPC", "RPCLoss"),
    "dv": Entry("DV", "DVLoss"),
    "supcon": Entry("SupCon", "SupConLoss", is_estimator=False),
    "dcl": Entry("DCL", "DCLLoss", is_estimator=False),
    "infonce-anchor": Entry("AnchoredInfoNCE"),
    "interpolated": Entry("Interpolated"),
    "smile": Entry("SMILE"),
    "mine": Entry("MINE"),
    "nwj": Entry("NWJ"),
    "tuba": Entry("TUBA"),
    "dm1": Entry("DensityMatchingI"),
    "dm2": Entry("DensityMatchingII"),
    "rje-tight": Entry("TightRJE"),
    "rje-b": Entry("TightRJE", settings={"form": "b"}),
}

LOSS_NAMES = tuple(name for name, entry in REGISTRY.items() if entry.loss)
ESTIMATOR_NAMES = tuple(name for name, entry in REGISTRY.items() if entry.is_estimator)
LOSS_ALIASES = {"cpc": "infonce", "ntxent": "infonce"}
ESTIMATOR_ALIASES = {
    "cpc": "infonce",
    "anchor": "infonce-anchor",
    "uba": "tuba",
    "rje": "rje-tight",
    "rjea": "rje-tight",
}


def objective_factory(name: str) -> Callable[..., "Objective"]:
    """What builds the objective of one of `ESTIMATOR_NAMES`, given its options.

    >>> objective_factory("SMILE")(tau=1.0)
    SMILE(tau=1.0)
    """
    entry = REGISTRY[look_up(name, ESTIMATOR_NAMES, "objective", ESTIMATOR_ALIASES)]
    return partial(getattr(objectives, entry.objective), **entry.settings)
