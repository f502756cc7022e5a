"""The mathematics: each objective once, with its read-out to mutual information.

P is the joint distribution (`pairs.joint`), Q the product of the marginals (`pairs.marginal`), f the
critic's score and K the number of negatives per positive. Names load when first used, so that the commands
can list the `registry` without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
