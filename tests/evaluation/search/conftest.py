import pytest

from mirepr.evaluation.search import retrieving
from mirepr.evaluation.search.ranking import counting, methods, sorting


@pytest.fixture(params=["counted", "small tiles", "sorted", "at once", "mixed", "in torch"])
def any_method(request, monkeypatch):
    if request.param == "small tiles":
        monkeypatch.setattr(counting, "TILE_SHAPE", (11, 17))
    if request.param == "sorted":
        monkeypatch.setattr(methods, "MAX_COUNTED", 0)
    if request.param in ("sorted", "mixed", "in torch"):
        monkeypatch.setattr(sorting, "SCORES_AT_ONCE", 500)
    if request.param in ("mixed", "at once"):
        monkeypatch.setattr(methods, "MAX_COUNTED", 2 if request.param == "mixed" else 0)
    if request.param == "in torch":  # what a GPU runs
        on_device = sorting.standings_on_device
        monkeypatch.setattr(
            retrieving,
            "exact_standings",
            lambda both, device, run: [on_device(x, x.relevance.scored, device) for x in both],
        )
