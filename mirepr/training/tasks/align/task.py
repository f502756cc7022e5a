"""`align`: from paired features to scored, calibrated towers."""

from typing import Any

import numpy as np

from mirepr.arrays import as_numpy
from mirepr.data.tables.paired import PairedData, read_pairs
from mirepr.evaluation import retrieval
from mirepr.messages import tell
from mirepr.models.aligner import Aligner
from mirepr.training.loop.fitting import run_task
from mirepr.training.loop.processes import joined_processes
from mirepr.training.loop.resuming import Claim, resumed_settings
from mirepr.training.loop.run_folder import LOOP_FILES, Run
from mirepr.training.schema import takes
from mirepr.training.tasks.align.module import TowerModule
from mirepr.training.tasks.align.pairs_file import PAIRS_FILE, write_pairs
from mirepr.training.tasks.align.settings import AlignSettings

_CURVES = {"loss": "loss", "validation_mi": "MI on validation pairs (nats)"}


@takes(AlignSettings)
def align(settings: AlignSettings) -> Run:
    """Train two towers so that row i of `a` finds row i of `b`, and score them on held-out rows.

    It resumes, and guards its folder, as `train` does. `load_aligner(out)` gives the model.
    """
    run = Run(settings.out)
    settings, _ = resumed_settings(run, "align", settings)
    data = read_pairs(settings.a, settings.b, settings.ids, settings.labels)
    test_rows, rest = _test_split(data, settings.test, settings.seed)
    validation, train = data.divide(rest, [settings.validation], settings.seed)
    splits = {"train": train, "validation": validation, "test": test_rows}

    with joined_processes(settings.device, alone=True) as processes:
        module = TowerModule(data, train, validation, settings)

        def finish() -> dict[str, Any]:
            aligner = module.calibrated()
            aligner.save(run.aligner_file)
            write_pairs(run, data, aligner.pmi(data.a, data.b), split=_split_names(splits, len(data)))
            sizes = {f"{name}_rows": len(rows) for name, rows in splits.items()}
            return {**_score(aligner, data, test_rows), **sizes, "best_epoch": module.best_epoch["epoch"]}

        tell(", ".join(f"{len(rows):,} {name}" for name, rows in splits.items()) + " rows")
        files = [*LOOP_FILES, run.aligner_file.name, PAIRS_FILE]
        inputs = [settings.a, settings.b, *(table.source for table in data.tables)]
        claim = Claim(run, "align", settings, data_fingerprint=data.fingerprint(test_rows), files=files, inputs=inputs)
        run_task(claim, module, processes, finish=finish, curves=_CURVES, forecast=False)
    return run


def _test_split(data: PairedData, test: Any, seed: int) -> list[np.ndarray]:
    rows = np.arange(len(data))
    if isinstance(test, int | float):
        if not 0 <= test < 1:
            raise ValueError(f"a test share must be at least 0 and below 1, got {test}")
        parts = data.divide(rows, [test], seed)
    else:
        try:
            chosen = np.unique(rows[test if isinstance(test, slice) else as_numpy(test)])
        except IndexError as error:
            raise ValueError(f"test must be a share, or a mask or indices for {len(data)} rows: {error}") from error
        parts = [chosen, np.setdiff1d(rows, chosen)]
        if data.ids is not None and (both := np.intersect1d(*(data.ids[part] for part in parts))).size:
            raise ValueError(f"id {str(both[0])!r} has rows both in the test split and outside it")
    if not (isinstance(test, int | float) and test == 0):
        data.require_pairs(test=parts[0])
    return parts


def _split_names(splits: dict[str, np.ndarray], count: int) -> np.ndarray:
    names = np.empty(count, dtype=object)
    for name, rows in splits.items():
        names[rows] = name
    return names


def _score(aligner: Aligner, data: PairedData, rows: np.ndarray) -> dict[str, Any]:
    if not len(rows):
        return {}
    x, y = aligner.embed_a(data.a[rows]), aligner.embed_b(data.b[rows])
    scores = retrieval(x, y, data.groups[rows], data.groups[rows]).as_dict()
    if data.labels is not None:
        scores["by_label"] = retrieval(x, y, data.labels[rows], data.labels[rows]).as_dict()
    return {**scores, "mean_pmi": float(aligner.pmi_of_cosine((x * y).sum(1)).mean())}
