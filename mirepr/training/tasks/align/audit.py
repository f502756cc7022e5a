"""`audit`: finding the pairs that do not belong together."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mirepr.data.tables.paired import PairedData
from mirepr.files import write_json
from mirepr.messages import tell
from mirepr.models.aligner import Aligner
from mirepr.training.loop.fitting import fit_unsaved
from mirepr.training.loop.processes import Processes, joined_processes
from mirepr.training.loop.resuming import Claim, resumed_settings, with_stored_values
from mirepr.training.loop.run_folder import Run
from mirepr.training.schema import takes
from mirepr.training.tasks.align.blending import finish_aligner, sample_of
from mirepr.training.tasks.align.inputs import Features, read_inputs
from mirepr.training.tasks.align.module import TowerModule
from mirepr.training.tasks.align.pairs_file import PAIRS_FILE, as_rows, read_columns, write_columns
from mirepr.training.tasks.align.results import pmi_of
from mirepr.training.tasks.align.settings import AuditSettings
from mirepr.training.tasks.align.splits import Splits, match_keys

# Towers learn wrong pairs by heart. These are too young to have done so, and screen them out first.
_SCREENING = {"epochs": 2, "blend": False, "hubness": 0}


@dataclass(frozen=True)
class AuditResult:
    """What `audit` returns. Each array has a value for each pair.

    Attributes:
        pmi: Pointwise mutual information in nats. Below zero, a pair looks more like two unrelated rows than a match.
        fold: The fold that the pair was held out in.
        pairs: Columns that say which pair each is: its id and its rows in the inputs, or its file and caption.
    """

    pmi: np.ndarray
    fold: np.ndarray
    pairs: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def suspects(self) -> np.ndarray:
        """All the rows, starting with the pair least likely to belong together."""
        return np.argsort(self.pmi, kind="stable")

    def worst(self, count: int = 20) -> list[dict[str, Any]]:
        """The first suspects, each with its columns of `pairs` and its PMI."""
        return as_rows({name: x[self.suspects[:count]] for name, x in (self.pairs | {"pmi": self.pmi}).items()})

    def summary(self) -> dict[str, float]:
        return {"pairs": len(self.pmi), "mean_pmi": float(self.pmi.mean()), "below_zero": int((self.pmi < 0).sum())}


@takes(AuditSettings)
def audit(settings: AuditSettings) -> AuditResult:
    """Rank pairs by how likely they are to be wrong. Each is scored by a model that saw neither it nor its id.

    The models are those of `align`. With `out`, the scores are saved after each fold, and the same call resumes.

    >>> a = np.random.default_rng(0).normal(size=(90, 3))
    >>> b = np.where(np.arange(90)[:, None] == 7, -a, a)
    >>> int(audit(a, b, folds=2, epochs=1, hidden=8, progress=False).suspects[0])
    7
    """
    run, earlier = None if settings.out is None else Run(settings.out), None
    if run:
        settings, earlier = resumed_settings(run, "audit", settings)
    with joined_processes(settings.device, alone=True) as processes:
        inputs, settings = read_inputs(settings, earlier, processes.device)
        if run and not settings.overwrite:
            inputs, settings = _as_first_released(inputs, settings, run)
        pairs, claim = inputs.pairs, None
        folds = _folds(pairs, settings)
        result = AuditResult(np.full(len(pairs), np.nan), np.full(len(pairs), -1), inputs.describe())
        if run:
            fingerprint = inputs.fingerprint()
            claim = Claim(run, "audit", settings, data_fingerprint=fingerprint, files=[PAIRS_FILE], inputs=inputs.paths)

        with claim.held() if claim else nullcontext():
            if claim and claim.is_resuming and (claim.run.folder / PAIRS_FILE).exists():
                _read_scores(claim.run, result)
            waiting = {fold: splits for fold, splits in folds.items() if (result.fold[splits.test] < 0).any()}
            data = inputs.embedded() if waiting else pairs
            for fold, splits in waiting.items():
                tell(f"fold {fold + 1} of {settings.folds}")
                model = _fit_on_likely_pairs(data, splits, settings, processes)
                result.pmi[splits.test], result.fold[splits.test] = pmi_of(model, data, splits.test), fold
                if claim:
                    claim.take_over()
                    _write_scores(claim.run, result)
            if claim and not claim.is_finished:
                write_json(claim.run.metrics_file, result.summary())
    return result


def _as_first_released(inputs: Features, settings: AuditSettings, run: Run) -> tuple[Features, AuditSettings]:
    """An audit of format version 1 that was stopped left nothing but its settings. It goes on with those."""
    record, released = run.find_record(), Features(inputs.pairs.as_released(), inputs.paths)
    if record and record.task == "audit" and not record.settings.get("blend"):
        with suppress(FileExistsError):  # other settings start anew, since there is nothing to lose
            if record.data_fingerprint == released.fingerprint():
                return released, with_stored_values(settings, record.settings, run)
    return inputs, settings


def _folds(pairs: PairedData, settings: AuditSettings) -> dict[int, Splits]:
    """The splits of each fold that has any pairs. It refuses data that some fold could not train on."""
    match_keys(pairs, settings)
    rows, folds = np.arange(len(pairs)), {}
    for fold, held in enumerate(pairs.divide(rows, [1 / settings.folds] * (settings.folds - 1), settings.seed)):
        if len(held):
            validation, train = pairs.divide(np.setdiff1d(rows, held), [settings.validation], settings.seed)
            pairs.require_pairs(training=train, validation=validation)
            folds[fold] = Splits(train, validation, held)
    return folds


def _fit_on_likely_pairs(data: PairedData, splits: Splits, settings: AuditSettings, processes: Processes) -> Aligner:
    def fitted(splits: Splits, settings: AuditSettings) -> Aligner:
        module = TowerModule(data, splits, settings)
        fit_unsaved(module, settings, processes)
        finish_aligner(module.best.cpu(), data, sample_of(data, splits, settings), settings)
        return module.best.to(processes.device)

    screen = fitted(splits, settings.with_values(_SCREENING))
    likely = splits.train[pmi_of(screen, data, splits.train) > 0]
    # A screen that fails most pairs has learned too little to trust.
    is_trusted = 2 * len(likely) > len(splits.train) and len(np.unique(data.groups[likely])) > 1
    return fitted(splits._replace(train=likely) if is_trusted else splits, settings)


def _write_scores(run: Run, result: AuditResult) -> None:
    """Those of the folds that are done."""
    columns = {**result.pairs, "fold": result.fold, "pmi": result.pmi}
    write_columns(run, PAIRS_FILE, {name: values[result.fold >= 0] for name, values in columns.items()})


def _read_scores(run: Run, result: AuditResult) -> None:
    saved = read_columns(run)
    try:
        rows = saved["row"].astype(int)
        result.pmi[rows], result.fold[rows] = saved["pmi"].astype(float), saved["fold"].astype(int)
    except (KeyError, ValueError, IndexError) as error:
        raise ValueError(f"{run.folder / PAIRS_FILE} is damaged: delete it, and the audit starts again") from error
