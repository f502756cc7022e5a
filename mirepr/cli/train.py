"""mirepr train and mirepr compare"""

from pathlib import Path
from typing import Annotated, Any

import typer

import mirepr
from mirepr.cli.console import Json, in_panel, parse_options, print_table, reporting_errors, show
from mirepr.cli.flags import with_flags_of
from mirepr.cli.summaries import COMPARISON_TITLES, comparison_rows
from mirepr.messages import is_first_process
from mirepr.training.config import read_config
from mirepr.training.tasks.train.settings import COMPARED_LOSSES, CompareSettings, TrainSettings

_COMPARISON_FOLDER = "runs/compare"


@with_flags_of(TrainSettings)
def train(
    settings: dict[str, Any],
    weights: Annotated[
        Path | None, in_panel("Encoder", "A file of weights for the named model, in place of its published ones.")
    ] = None,
    json: Json = False,
) -> None:
    """Train an encoder on images, and score it. The same command resumes a run that was stopped."""
    with reporting_errors():
        if weights is not None:
            settings["pretrained"] = weights
        run = mirepr.train(**settings)
        if not is_first_process():
            return
        metrics = run.metrics
    show(metrics if json else {**metrics, "folder": run.folder}, json)


@with_flags_of(CompareSettings)
def compare(
    settings: dict[str, Any],
    out: Annotated[
        str | None,
        typer.Option(help="The folder for the runs, table and plot.", metavar="PATH", show_default=_COMPARISON_FOLDER),
    ] = None,
    losses: Annotated[
        str | None,
        in_panel(
            "Loss", "The losses to compare, each with any options, as in pcc,rje:form=b.", ",".join(COMPARED_LOSSES)
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Train with each loss under the same budget, and compare the scores. The same command resumes."""
    with reporting_errors():
        if losses is not None:
            entries = (entry.split(":") for entry in losses.split(","))
            settings["losses"] = [(name.strip(), parse_options(own)) for name, *own in entries]
        in_config = read_config(settings["config"]) if "config" in settings else {}
        folder = out or in_config.get("out", _COMPARISON_FOLDER)
        summary = mirepr.compare(**settings, out=folder)
    if json:
        show(summary, as_json=True)
        return
    seeds = len(summary["seeds"])
    print_table([f"mean ± SD of {seeds}" if seeds > 1 else "", *COMPARISON_TITLES], comparison_rows(summary))
    show({"plot": Path(folder) / "comparison.png"}, as_json=False)
