"""`align`: from paired features, or images and captions, to one calibrated space for both."""

from typing import TYPE_CHECKING, Any, cast

from mirepr.messages import tell
from mirepr.models.aligner import TUNED_ENCODERS_FILE
from mirepr.training.loop.fitting import run_task
from mirepr.training.loop.processes import Processes, joined_processes
from mirepr.training.loop.resuming import Claim, earlier_record, with_stored_values
from mirepr.training.loop.run_folder import LOOP_FILES, Record, Run
from mirepr.training.schema import takes
from mirepr.training.tasks.align.blending import describe_shares, finish_aligner, sample_of
from mirepr.training.tasks.align.inputs import Features, read_inputs
from mirepr.training.tasks.align.module import CURVES, TowerModule
from mirepr.training.tasks.align.pairs_file import MATCHES_FILE, PAIRS_FILE
from mirepr.training.tasks.align.results import save_results
from mirepr.training.tasks.align.settings import FINE_TUNING, AlignSettings
from mirepr.training.tasks.align.splits import Splits, match_keys, split_pairs, stored_test

if TYPE_CHECKING:
    from mirepr.training.tasks.align.captioned import Captioned


@takes(AlignSettings)
def align(settings: AlignSettings) -> Run:
    """Learn one space for two kinds of data, in which each row finds its partner, and score it on held-out pairs.

    Two towers are trained by contrast, validation mixes them with linear and kernel CCA (Hardoon et al., 2004),
    and scores are corrected for hubs and calibrated as pointwise mutual information. The same call resumes a run
    that was stopped, and returns one that is finished.

    It returns the run, whose `metrics` are its scores. `load_aligner(run)` gives the model for features, and
    `load_model(run)` the one for images and text.

    >>> import tempfile, numpy as np
    >>> a = np.random.default_rng(0).normal(size=(60, 3))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     align(a, -a, out=folder, epochs=1, hidden=8, progress=False).metrics["hit_rate@1"]
    1.0
    """
    run, test = Run(settings.out), settings.test
    earlier = earlier_record(run, "align", settings)
    settings = _resolved(settings, earlier, run)
    with joined_processes(settings.device, alone=not settings.fine_tune) as processes:
        inputs, settings = read_inputs(settings, earlier, processes.device)
        test = settings.test if test is None else test
        splits = split_pairs(inputs.pairs, test, inputs.own_splits, settings)
        match_keys(inputs.pairs, settings)  # it refuses labels that cannot be trained on
        if earlier is None:
            settings = settings.with_values({"test": stored_test(test, inputs.own_splits)})
        tell(", ".join(f"{len(rows):,} {name}" for name, rows in splits._asdict().items()) + " pairs")

        files = [*LOOP_FILES, run.aligner_file.name, PAIRS_FILE]
        files += [MATCHES_FILE] * bool(len(splits.test)) + [TUNED_ENCODERS_FILE] * settings.fine_tune
        fingerprint = inputs.fingerprint(splits.test)
        claim = Claim(run, "align", settings, data_fingerprint=fingerprint, files=files, inputs=inputs.paths)
        claim.check()  # before anything is embedded
        if processes.from_writer(claim.is_finished):
            tell(f"{run.folder} is already finished")
        elif settings.fine_tune:
            from mirepr.training.tasks.align.fine_tuning import fine_tune  # features need none of its libraries

            fine_tune(cast("Captioned", inputs), splits, settings, claim, processes)
        else:
            _train_towers(inputs, splits, settings, claim, processes)
    return run


def _resolved(settings: AlignSettings, earlier: Record | None, run: Run) -> AlignSettings:
    """With a resumed run's stored values, or a new run's defaults."""
    if settings.test is not None:
        # The first release knew its test rows only by the data's fingerprint.
        is_stored = earlier is None or earlier.format_version > 1
        settings = settings.with_values({"test": stored_test(settings.test, None) if is_stored else None})
    if earlier is not None:
        return with_stored_values(settings, earlier.settings, run)
    defaults = FINE_TUNING if settings.fine_tune else {}
    return settings.with_values({name: value for name, value in defaults.items() if name not in settings.given})


def _train_towers(
    inputs: Features, splits: Splits, settings: AlignSettings, claim: Claim, processes: Processes
) -> None:
    data = inputs.embedded()
    module = TowerModule(data, splits, settings)

    def finish() -> dict[str, Any]:
        if settings.blend:
            tell("blending the towers with linear and kernel CCA")
        aligner = module.best.cpu()
        shares = finish_aligner(aligner, data, sample_of(data, splits, settings), settings)
        scores = save_results(aligner.to(processes.device), data, inputs, splits, claim)
        return {**scores, **describe_shares(shares, settings), "best_epoch": module.best_epoch}

    run_task(claim, module, processes, finish=finish, curves=CURVES, forecast=False)
