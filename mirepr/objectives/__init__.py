"""The mathematics: each objective once, with its read-out to mutual information.

P is the joint distribution (`pairs.joint`), Q the product of the marginals (`pairs.marginal`), f the
critic's score and K the number of negatives per positive.
"""

from mirepr.objectives.base import Estimate, Objective
from mirepr.objectives.classifiers import JS, PCC
from mirepr.objectives.density_ratio import DRFC
from mirepr.objectives.infonce import InfoNCE
from mirepr.objectives.reverse_jensen import RJE

__all__ = ["DRFC", "JS", "PCC", "RJE", "Estimate", "InfoNCE", "Objective"]
