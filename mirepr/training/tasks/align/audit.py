"""`audit`: finding the pairs that do not belong together."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from mirepr.data.tables.paired import PairedData, read_pairs
from mirepr.files import write_json
from mirepr.messages import tell
from mirepr.models.aligner import Aligner
from mirepr.training.loop.fitting import fit_unsaved
from mirepr.training.loop.processes import Processes, joined_processes
from mirepr.training.loop.resuming import Claim, resumed_settings
from mirepr.training.loop.run_folder import Run
from mirepr.training.schema import takes
from mirepr.training.tasks.align.module import TowerModule
from mirepr.training.tasks.align.pairs_file import PAIRS_FILE, read_scored_pairs, write_pairs
from mirepr.training.tasks.align.settings import AuditSettings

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


@takes(AuditSettings)
def audit(settings: AuditSettings) -> AuditResult:
    """Score each pair by towers that never saw it, nor any row with its id."""
    run, claim = None if settings.out is None else Run(settings.out), None
    data = read_pairs(settings.a, settings.b, settings.ids)
    if run:
        settings, _ = resumed_settings(run, "audit", settings)
        inputs = [settings.a, settings.b, *(table.source for table in data.tables)]
        claim = Claim(run, "audit", settings, data_fingerprint=data.fingerprint(), files=[PAIRS_FILE], inputs=inputs)
    folds = settings.folds
    rows = np.arange(len(data))
    result = AuditResult(np.empty(len(data)), np.empty(len(data), dtype=int))

    with (
        joined_processes(settings.device, alone=True) as processes,
        claim.held() if claim else nullcontext(),
    ):
        if claim and claim.is_finished:
            saved = read_scored_pairs(claim.run)
            return AuditResult(saved["pmi"].astype(float), saved["fold"].astype(int))
        for fold, held in enumerate(data.divide(rows, [1 / folds] * (folds - 1), settings.seed)):
            if not len(held):
                continue
            tell(f"fold {fold + 1} of {folds}")
            model = _fit_on_likely_pairs(data, np.setdiff1d(rows, held), settings, processes)
            result.pmi[held], result.fold[held] = model.pmi(data.a[held], data.b[held]), fold
        if claim:
            claim.take_over()
            write_pairs(claim.run, data, result.pmi, fold=result.fold)
            write_json(claim.run.metrics_file, result.summary())
    return result


def _fit_on_likely_pairs(data: PairedData, rows: np.ndarray, settings: AuditSettings, processes: Processes) -> Aligner:
    """Towers would learn wrong pairs by heart, so a model too young to have done so screens them out first."""
    validation, train = data.divide(rows, [settings.validation], settings.seed)

    def fitted(rows: np.ndarray, epochs: int) -> Aligner:
        module = TowerModule(data, rows, validation, settings.with_values({"epochs": epochs}))
        fit_unsaved(module, settings, processes)
        return module.calibrated()

    likely = train[fitted(train, _SCREENING_EPOCHS).pmi(data.a[train], data.b[train]) > 0]
    # A screen that fails most pairs has learned too little to trust.
    is_trusted = 2 * len(likely) > len(train) and len(np.unique(data.groups[likely])) > 1
    return fitted(likely if is_trusted else train, settings.epochs)
