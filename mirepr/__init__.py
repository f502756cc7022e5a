"""Representation learning with mutual information. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from mirepr.lazy import lazy_names

__version__ = "0.1.0"

if TYPE_CHECKING:
    from mirepr.estimation.estimating import estimate_mi as estimate_mi
    from mirepr.estimation.neural import NeuralEstimator as NeuralEstimator
    from mirepr.evaluation.embedding import embed as embed
    from mirepr.losses import *  # noqa: F403
    from mirepr.models.aligner import load_aligner as load_aligner
    from mirepr.models.encoder import create_encoder as create_encoder
    from mirepr.models.encoder import load_encoder as load_encoder
    from mirepr.regularizers import InfoMaxTCLoss as InfoMaxTCLoss
    from mirepr.regularizers import TotalCorrelationLoss as TotalCorrelationLoss
    from mirepr.training.aligning import align as align
    from mirepr.training.auditing import audit as audit
    from mirepr.training.comparing import compare as compare
    from mirepr.training.disentangling import disentangle as disentangle
    from mirepr.training.pretraining import train as train
else:
    __all__, __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "estimation.estimating": ["estimate_mi"],
            "estimation.neural": ["NeuralEstimator"],
            "evaluation.embedding": ["embed"],
            "losses": [
                *("InfoNCELoss", "PCCLoss", "DRFCLoss", "RJELoss", "JSLoss", "RPCLoss", "DVLoss", "PairLoss"),
                *("create_loss", "list_losses", "GradientCache"),
                *("BilinearCritic", "ConcatCritic", "DotCritic", "LearnedCosineCritic", "SeparableCritic"),
            ],
            "models.aligner": ["load_aligner"],
            "models.encoder": ["create_encoder", "load_encoder"],
            "regularizers": ["InfoMaxTCLoss", "TotalCorrelationLoss"],
            "training.aligning": ["align"],
            "training.auditing": ["audit"],
            "training.comparing": ["compare"],
            "training.disentangling": ["disentangle"],
            "training.pretraining": ["train"],
        },
    )
