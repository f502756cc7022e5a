"""Scoring representations."""

from typing import TYPE_CHECKING

from mirepr.lazy import lazy_names

if TYPE_CHECKING:
    from mirepr.evaluation.embedding import embed as embed
    from mirepr.evaluation.index import Index as Index
    from mirepr.evaluation.knn import knn_probe as knn_probe
    from mirepr.evaluation.linear import linear_probe as linear_probe
    from mirepr.evaluation.retrieving import retrieval as retrieval
else:
    __all__, __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "embedding": ["embed"],
            "index": ["Index"],
            "knn": ["knn_probe"],
            "linear": ["linear_probe"],
            "retrieving": ["retrieval"],
        },
    )
