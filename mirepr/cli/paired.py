"""mirepr align and mirepr audit"""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from mirepr.cli import table_options as tables
from mirepr.cli.console import (
    LOSS_NAMES,
    Device,
    Json,
    Out,
    Overwrite,
    Progress,
    Seed,
    in_panel,
    more_settings,
    parse_options,
    show,
    working,
)
from mirepr.cli.reports import match_rows, show_matches, show_retrieval, show_rows
from mirepr.training.tasks.align.settings import AlignSettings as Defaults

A = Annotated[Path, typer.Argument(help=f"Features: {tables.FORMATS}.")]
B = Annotated[Path, typer.Argument(help="Features whose rows pair with A's, in order.")]
Loss = Annotated[str, in_panel("Model", LOSS_NAMES)]
Epochs = Annotated[int, in_panel("Model", "The most to train for. Validation usually stops it sooner.")]
Options = Annotated[list[str] | None, more_settings("hidden=1024, lr=0.001 or temperature=0.1")]


def align(
    a: A,
    b: B,
    out: Out,
    test: Annotated[str, typer.Option(help="A share of the rows, or a slice of them such as ::4.")] = "0.2",
    examples: Annotated[int, typer.Option(min=0, help="Test queries to show with their best matches.")] = 3,
    features: tables.Features = None,
    id: tables.Id = None,
    label: tables.Label = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    loss: Loss = Defaults.loss,
    epochs: Epochs = Defaults.epochs,
    options: Options = None,
    seed: Seed = Defaults.seed,
    device: Device = "auto",
    progress: Progress = True,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train two towers on paired features, so that a row of A finds its row of B."""
    with working():
        settings = {"loss": loss, "epochs": epochs, "seed": seed, "device": device, **parse_options(options)}
        first, second = tables.read_tables([a, b], features, id, label, header, decimal)
        import mirepr
        from mirepr.evaluation import Index
        from mirepr.training.tasks.align.pairs_file import read_scored_pairs

        run = mirepr.align(
            first, second, out=out, test=_parse_test(test), overwrite=overwrite, progress=progress, **settings
        )
        metrics, pairs, aligner = run.metrics, read_scored_pairs(run), mirepr.load_aligner(out)
    if json:
        show(metrics, as_json=True)
        return
    rows = (pairs["split"] == "test").nonzero()[0]
    if len(rows):
        show_retrieval(metrics, "A → B", "B → A")
        if "by_label" in metrics:
            show_retrieval(metrics["by_label"], "A → B by label", "B → A by label")
    if len(rows) and examples:
        names, shown = pairs.get("id", pairs["row"]), rows[:: max(1, len(rows) // examples)][:examples]
        found = Index(aligner.embed_b(second.features[rows]), names[rows]).search(
            aligner.embed_a(first.features[shown]), 5
        )
        show_matches(match_rows(names[shown].tolist(), found, aligner))
    show(
        {name: metrics[name] for name in ("mean_pmi", "best_epoch", "train_seconds") if name in metrics}
        | {"folder": out},
        False,
    )


def _parse_test(text: str) -> Any:
    if re.fullmatch(r"(-?\d+)?(:(-?\d+)?){1,2}", text):
        return slice(*(int(part) if part else None for part in text.split(":")))
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--test takes a share such as 0.2, or a slice such as ::4, got {text!r}") from None


def audit(
    a: A,
    b: B,
    out: Annotated[Path | None, typer.Option(help="A folder for every pair's score.", metavar="DIR")] = None,
    top: Annotated[int, typer.Option(min=0, help="Pairs to list.")] = 20,
    folds: Annotated[int, typer.Option(help="Models to train, each with a part of the pairs held out.")] = 5,
    features: tables.Features = None,
    id: tables.Id = None,
    label: tables.Label = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    loss: Loss = Defaults.loss,
    epochs: Epochs = Defaults.epochs,
    options: Options = None,
    seed: Seed = Defaults.seed,
    device: Device = "auto",
    progress: Progress = True,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """List the pairs least likely to belong together, each scored by a model that did not train on it."""
    with working():
        settings = {"loss": loss, "epochs": epochs, "seed": seed, "device": device, **parse_options(options)}
        sides = tables.read_tables([a, b], features, id, label, header, decimal)
        import mirepr

        result = mirepr.audit(*sides, folds=folds, out=out, overwrite=overwrite, progress=progress, **settings)
    ids = next((side.ids for side in sides if side.ids is not None), None)
    suspects = [
        {"row": int(row), **({} if ids is None else {"id": str(ids[row])}), "pmi": float(result.pmi[row])}
        for row in result.suspects[:top]
    ]
    if not json and suspects:
        show_rows(suspects, {"row": "row (from 0)", "pmi": "PMI"})
    show({**result.summary(), **({"suspects": suspects} if json else {})}, json)
