"""`audit`: finding the pairs that do not belong together."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from mirepr.data.tables.paired import PairedData, read_pairs
from mirepr.files import write_json
from mirepr.models.aligner import Aligner
from mirepr.training.loop.fitting import create_trainer, fit, note
from mirepr.training.loop.processes import Ranks, joined_ranks
from mirepr.training.loop.run_folder import Run
from mirepr.training.settings import AlignSettings, Runtime, split_options
from mirepr.training.tasks.align.module import TowerModule

_SCREENING_EPOCHS = 2


@dataclass(frozen=True)
class AuditResult:
    """For each pair: its pointwise mutual information in nats, and the fold that it was held out in."""

    pmi: np.ndarray
    fold: np.ndarray

    @property
    def suspects(self) -> np.ndarray:
        """All the rows, starting with the pair least likely to belong together."""
        return np.argsort(self.pmi, kind="stable")

    def summary(self) -> dict[str, float]:
        """A PMI below zero says that a pair looks more like two unrelated rows than like a match."""
        return {"pairs": len(self.pmi), "mean_pmi": float(self.pmi.mean()), "below_zero": int((self.pmi < 0).sum())}


def audit(
    a: Any,
    b: Any,
    *,
    ids: Any = None,
    folds: int = 5,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> AuditResult:
    """Score each pair by towers that never saw it, nor any row with its id.

    `a`, `b`, `ids` and `options` are as for `align`. With `out`, the scores are also written there.
    """
    settings, runtime = split_options(AlignSettings, {"precision": "32", **options})
    if folds < 2:
        raise ValueError(f"folds must be at least 2, got {folds}")
    data, run = read_pairs(a, b, ids), None if out is None else Run(out)
    rows = np.arange(len(data))
    stored = {**settings.as_json(), "folds": folds, "data_fingerprint": data.fingerprint()}
    result = AuditResult(np.empty(len(data)), np.empty(len(data), dtype=int))

    with (
        joined_ranks(runtime.device, alone=True) as ranks,
        run.claimed(stored, {}, overwrite=overwrite) if run else nullcontext(),
    ):
        if run and run.is_finished:
            saved = run.read_pairs()
            return AuditResult(saved["pmi"].astype(float), saved["fold"].astype(int))
        for fold, held in enumerate(data.divide(rows, [1 / folds] * (folds - 1), settings.seed)):
            if not len(held):
                continue
            note(f"fold {fold + 1} of {folds}", runtime, ranks)
            model = _fit_on_likely_pairs(data, np.setdiff1d(rows, held), settings, runtime, ranks)
            result.pmi[held], result.fold[held] = model.pmi(data.a[held], data.b[held]), fold
        if run:
            run.write_pairs(data, result.pmi, fold=result.fold)
            write_json(run.metrics_file, result.summary())
    return result


def _fit_on_likely_pairs(
    data: PairedData, rows: np.ndarray, settings: AlignSettings, runtime: Runtime, ranks: Ranks
) -> Aligner:
    """Towers would learn wrong pairs by heart, so a model too young to have done so screens them out first."""
    validation, train = data.divide(rows, [settings.validation], settings.seed)

    def fitted(rows: np.ndarray, epochs: int) -> Aligner:
        module = TowerModule(data, rows, validation, settings)
        fit(create_trainer(None, epochs, runtime, ranks), module, None)
        return module.calibrated()

    likely = train[fitted(train, _SCREENING_EPOCHS).pmi(data.a[train], data.b[train]) > 0]
    # A screen that fails most pairs has learned too little to trust.
    is_trusted = 2 * len(likely) > len(train) and len(np.unique(data.groups[likely])) > 1
    return fitted(likely if is_trusted else train, settings.epochs)
