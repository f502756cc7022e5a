"""Scoring representations."""

from typing import TYPE_CHECKING

from mirepr.lazy import lazy_names

if TYPE_CHECKING:
    from mirepr.evaluation.disentanglement import dci as dci
    from mirepr.evaluation.disentanglement import factorvae_score as factorvae_score
    from mirepr.evaluation.disentanglement import mig as mig
    from mirepr.evaluation.disentanglement import sap as sap
    from mirepr.evaluation.embedding import embed as embed
    from mirepr.evaluation.factor_plots import plot_information as plot_information
    from mirepr.evaluation.factor_plots import plot_selectivity as plot_selectivity
    from mirepr.evaluation.index import Index as Index
    from mirepr.evaluation.knn import knn_probe as knn_probe
    from mirepr.evaluation.linear import linear_probe as linear_probe
    from mirepr.evaluation.retrieving import retrieval as retrieval
else:
    __all__, __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "disentanglement": ["dci", "factorvae_score", "mig", "sap"],
            "embedding": ["embed"],
            "factor_plots": ["plot_information", "plot_selectivity"],
            "index": ["Index"],
            "knn": ["knn_probe"],
            "linear": ["linear_probe"],
            "retrieving": ["retrieval"],
        },
    )
