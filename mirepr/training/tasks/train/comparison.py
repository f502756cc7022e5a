"""`compare`: the same training run with each loss, over several seeds."""

import copy
import json
import re
import statistics
from pathlib import Path
from typing import Any

from mirepr.evaluation.plots import plot_comparison
from mirepr.files import check_format_version, write_json
from mirepr.messages import tell
from mirepr.training.loop.processes import joined_processes
from mirepr.training.loop.resuming import earlier_record
from mirepr.training.loop.run_folder import Run
from mirepr.training.schema import takes
from mirepr.training.tasks.train.choices import plan_run
from mirepr.training.tasks.train.objective import build_loss
from mirepr.training.tasks.train.settings import CompareSettings, TrainSettings
from mirepr.training.tasks.train.task import train_as_planned

FORMAT_VERSION = 1
_MEASURES = {
    "knn_top1": "kNN accuracy",
    "backbone_knn_top1": "kNN accuracy with no whitening",
    "linear_top1": "linear accuracy",
    "train_seconds": "training seconds",
}


@takes(CompareSettings)
def compare(settings: CompareSettings) -> dict[str, Any]:
    """Run `train` with each loss and seed, each in a folder under `out`, and compare their scores.

    Whatever is chosen for the first run, such as its temperature and its number of steps, holds for all of them.
    A loss's own options win over the shared ones. The same call resumes the comparison.

    It returns what `out`/metrics.json holds: for each loss, the mean, SD and values of each measure.

    >>> import tempfile, torch
    >>> data = {"images": torch.rand(40, 3, 16, 16), "labels": [0, 1] * 20}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     list(compare(data, out=folder, losses=["pcc"], seeds=1, steps=1, progress=False)["losses"])
    ['pcc']
    """
    folder = _ComparisonFolder(Path(settings.out).expanduser(), settings.overwrite)
    seeds = list(range(settings.seed, settings.seed + settings.seeds))
    entries = _entries(settings)
    runs = {(label, seed): Run(folder.path / f"{label}-{seed}") for seed in seeds for label in entries}
    is_begun = {key: earlier_record(run, "train", settings) is not None for key, run in runs.items()}

    def clear() -> None:
        if settings.overwrite:
            folder.clear([*runs.values()])

    first: TrainSettings | None = None
    with joined_processes(settings.device, alone=True) as processes:
        # Runs that exist come first, so that new ones take their settings and not today's defaults.
        for number, (label, seed) in enumerate(sorted(runs, key=lambda key: not is_begun[key]), 1):
            tell(f"run {number} of {len(runs)}: {label}, seed {seed}")
            run, own = runs[label, seed], _for_one_run(entries[label], seed)
            if first is not None and not is_begun[label, seed]:
                own = _with_choices_of(first, own)
            plan = plan_run(own, run, processes)
            if not plan.images.can_be_probed:
                raise ValueError("a comparison needs labelled images of two or more classes, to score the encoders by")
            finished = train_as_planned(plan, run, processes, clear if first is None else lambda: None)
            first = first or finished

    results = {label: _spreads([runs[label, seed].metrics for seed in seeds]) for label in entries}
    summary = {"format_version": FORMAT_VERSION, "seeds": seeds, "losses": results}
    shown = {name: text for name, text in _MEASURES.items() if all(name in each for each in results.values())}
    plot_comparison(results, shown, folder.plot_file)
    write_json(folder.summary_file, summary)
    return summary


def _entries(settings: CompareSettings) -> dict[str, TrainSettings]:
    """Each loss's settings, under a label that is safe as a folder's name."""
    if not isinstance(settings.losses, list | tuple) or not settings.losses:
        raise TypeError(f'compare takes a list of losses, as in losses=["infonce", "pcc"], got {settings.losses!r}')
    shared = {name: getattr(settings, name) for name in settings.given - {"losses", "seeds"}}
    entries = {}
    for entry in settings.losses:
        loss, own = entry if isinstance(entry, list | tuple) else (entry, {})
        values = {**shared, "loss": loss.lower() if isinstance(loss, str) else loss}
        if callable(loss):
            values = {name: value for name, value in values.items() if name not in ("temperature", "loss_options")}
        elif own:
            values["loss_options"] = {**settings.loss_options, **own}
        words = [loss if isinstance(loss, str) else type(loss).__name__, *(f"{key}={x}" for key, x in own.items())]
        label = re.sub(r"[^\w.=+-]+", "_", " ".join(words).lower())
        if label in entries:
            raise ValueError(f"{label} is in the comparison twice")
        entries[label] = TrainSettings(**values).with_values(values, as_given=True)
        build_loss(entries[label])  # a mistake should show before the first run
    return entries


def _for_one_run(entry: TrainSettings, seed: int) -> TrainSettings:
    """Modules and callbacks change as they are used, so each run has copies of its own."""
    changing = entry.given & {"encoder", "loss", "loss_options", "callbacks"}
    return entry.with_values(
        {"seed": seed, **{name: copy.deepcopy(getattr(entry, name)) for name in changing}}, as_given=True
    )


def _with_choices_of(first: TrainSettings, own: TrainSettings) -> TrainSettings:
    kept = {"loss_options", *own.given, *(["temperature"] if callable(own.loss) else [])}
    defaults = TrainSettings(out=own.out)
    chosen = {name: getattr(first, name) for name in first.stored() if name not in kept}
    return own.with_values({name: x for name, x in chosen.items() if x != getattr(defaults, name)}, as_given=True)


def _spreads(runs: list[dict[str, Any]]) -> dict[str, Any]:
    found = {name: [run[name] for run in runs] for name in _MEASURES if all(name in run for run in runs)}
    return {
        name: {
            "mean": statistics.mean(values),
            "sd": statistics.stdev(values) if values[1:] else None,
            "values": values,
        }
        for name, values in found.items()
    }


class _ComparisonFolder:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.summary_file, self.plot_file = path, path / "metrics.json", path / "comparison.png"
        if path.is_file() or Run(path).settings_file.exists():
            raise FileExistsError(f"{path} is a file or a single run, and a comparison needs a folder of its own")
        try:
            summary = json.loads(self.summary_file.read_bytes())
            version = summary["format_version"]
            self.listed = [Run(path / Path(f"{x}-{seed}").name) for x in summary["losses"] for seed in summary["seeds"]]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            self.listed = []
            has_runs = any(path.glob("*/settings.json"))
            if not overwrite and (self.summary_file.exists() or (self.plot_file.exists() and not has_runs)):
                raise FileExistsError(
                    f"{path} has results that are not a comparison's: choose another folder, or use overwrite"
                ) from None
        else:
            check_format_version(version, FORMAT_VERSION, self.summary_file)

    def clear(self, planned: list[Run]) -> None:
        """Removes the old comparison as a whole, so that one that is stopped part-way never mixes old and new runs."""
        self.summary_file.unlink(missing_ok=True)
        self.plot_file.unlink(missing_ok=True)
        for run in (*self.listed, *planned):
            if record := run.find_record():
                run.remove(record)
