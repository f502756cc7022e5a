"""The mathematics: each objective once, with its read-out to mutual information.

P is the joint distribution (`pairs.joint`), Q the product of the marginals (`pairs.marginal`), f the
critic's score and K the number of negatives per positive.
"""

from mirepr.objectives.base import Estimate, Objective
from mirepr.objectives.classifiers import JS, PCC, SMILE
from mirepr.objectives.density_ratio import DRFC, RPC
from mirepr.objectives.infonce import AnchoredInfoNCE, InfoNCE, Interpolated
from mirepr.objectives.reverse_jensen import RJE
from mirepr.objectives.variational import DV, MINE, NWJ, TUBA, DensityMatchingI, DensityMatchingII

__all__ = [
    "DRFC",
    "DV",
    "JS",
    "MINE",
    "NWJ",
    "PCC",
    "RJE",
    "RPC",
    "SMILE",
    "TUBA",
    "AnchoredInfoNCE",
    "DensityMatchingI",
    "DensityMatchingII",
    "Estimate",
    "InfoNCE",
    "Interpolated",
    "Objective",
]
