"""`compare`: the same training run with each loss, over several seeds."""

import itertools
import json
import os
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mirepr.data import Source
from mirepr.data.images.sources import describe_source
from mirepr.evaluation.plots import plot_comparison
from mirepr.files import write_json
from mirepr.losses import PairLoss, create_loss
from mirepr.training.loop.fitting import note
from mirepr.training.loop.processes import joined_ranks
from mirepr.training.loop.run_folder import FORMAT_VERSION, Run
from mirepr.training.settings import COMPARED_LOSSES, Settings, split_options
from mirepr.training.tasks.train.task import read_images, train_on

_MEASURES = {"knn_top1": "kNN accuracy", "linear_top1": "linear accuracy", "train_seconds": "training seconds"}


def compare(
    data: Source = None,
    *,
    out: str | os.PathLike[str],
    losses: Sequence[str | tuple[str, Mapping[str, Any]]] = COMPARED_LOSSES,
    seeds: int = 3,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Run `train` with each loss and seed, each in a folder under `out`. Called again, it resumes.

    Args:
        losses: Names, or pairs of a name and its options, such as ("rje", {"form": "b"}).
        seeds: How many. They count up from the `seed` option.
        options: As for `train`. Every loss has one `temperature`, by default 0.2, unless its own options set it.

    Returns:
        What `out`/metrics.json holds: for each loss, the mean, SD and values of each measure.
    """
    if "loss" in options or isinstance(losses, str):
        raise TypeError('compare takes a list of losses, as in losses=["infonce", "pcc"]')
    if seeds < 1 or not losses:
        raise ValueError(f"a comparison needs a loss and a seed, got {len(losses)} and {seeds}")
    shared, runtime = split_options(Settings, options)
    entries, folder = _entries(losses, shared), Path(out).expanduser()
    summary_file, plot_file = Run(folder).metrics_file, folder / "comparison.png"
    _check_folder(folder, plot_file, overwrite)

    found: dict[str, list[dict[str, Any]]] = {label: [] for label in entries}
    with joined_ranks(runtime.device, alone=True) as ranks:
        images = read_images(data, shared)
        if not images.can_be_probed:
            raise ValueError("a comparison needs labelled images of two or more classes, to score the encoders by")
        plan = list(itertools.product(range(shared.seed, shared.seed + seeds), entries))
        runs = [Run(folder / f"{label}-{seed}") for seed, label in plan]
        for number, ((seed, label), run) in enumerate(zip(plan, runs, strict=True), 1):
            note(f"run {number} of {len(plan)}: {label}, seed {seed}", runtime, ranks)
            settings = replace(entries[label], seed=seed)
            train_on(images, describe_source(data), run, settings, runtime, ranks, overwrite=overwrite)
            found[label].append(run.metrics)

    results = {
        label: {name: _spread([run[name] for run in each]) for name in _MEASURES} for label, each in found.items()
    }
    summary = {"format_version": FORMAT_VERSION, "seeds": sorted({seed for seed, _ in plan}), "losses": results}
    write_json(summary_file, summary)
    plot_comparison(results, _MEASURES, plot_file)
    return summary


def _entries(losses: Sequence[str | tuple[str, Mapping[str, Any]]], shared: Settings) -> dict[str, Settings]:
    """Each loss's settings, under a label that is safe as a folder's name."""
    # InfoNCELoss keeps lightly's T = 0.5, which would decide the comparison by itself.
    temperature = PairLoss.default_temperature if shared.temperature is None else shared.temperature
    entries = {}
    for name, own in ((each, {}) if isinstance(each, str) else each for each in losses):
        options = {**shared.loss_options, **own}
        create_loss(name, **{"temperature": temperature, **options})  # a mistake should show before the first run
        label = re.sub(r"[^\w.=+-]+", "_", " ".join([name, *(f"{key}={x}" for key, x in own.items())]).lower())
        if label in entries:
            raise ValueError(f"{label} is in the comparison twice")
        entries[label] = replace(shared, loss=name.lower(), temperature=temperature, loss_options=options)
    return entries


def _check_folder(folder: Path, plot_file: Path, overwrite: bool) -> None:
    run = Run(folder)
    if folder.is_file() or run.settings_file.exists():
        raise FileExistsError(f"{folder} is a file or a single run, and a comparison needs a folder of its own")
    try:
        is_ours = {"format_version", "losses"} <= set(run.metrics)
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, TypeError):
        is_ours = False
    if not (is_ours or overwrite) and (run.is_finished or plot_file.exists()):
        raise FileExistsError(f"{folder} has results that are not a comparison's: choose another, or use overwrite")


def _spread(values: list[float]) -> dict[str, Any]:
    return {"mean": statistics.mean(values), "sd": statistics.stdev(values) if values[1:] else None, "values": values}
