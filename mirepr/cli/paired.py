"""mirepr align and mirepr audit"""

from pathlib import Path
from typing import Annotated, Any

import typer

import mirepr
from mirepr.cli import table_options as tables
from mirepr.cli.console import Json, reporting_errors, show
from mirepr.cli.flags import with_flags_of
from mirepr.cli.reports import show_matches, show_retrieval, show_rows
from mirepr.messages import is_first_process
from mirepr.training.tasks.align.settings import AlignSettings, AuditSettings, holds_images

A = Annotated[Path, typer.Argument(help=f"A file of features ({tables.FORMATS}), or a folder or zip of images.")]
B = Annotated[
    Path | None,
    typer.Argument(
        help="A file of features, whose rows pair with A's by a key that both have, or else in order. "
        "For images, their captions: COCO's JSON, a Karpathy split, or a table of file and caption.",
        show_default="the captions that lie with the images",
    ),
]


@with_flags_of(AlignSettings)
def align(
    settings: dict[str, Any],
    a: A,
    b: B = None,
    examples: Annotated[int, typer.Option(min=0, help="How many test queries to show with their best matches.")] = 3,
    features: tables.Features = None,
    id: tables.Id = None,
    label: tables.Label = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    json: Json = False,
) -> None:
    """Learn one space for paired features, or images and captions, in which a row of A finds its row of B."""
    with reporting_errors():
        inputs = _inputs(a, b, features, id, label, header, decimal, encoding, sheet)
        run = mirepr.align(**inputs, **settings)
        if not is_first_process():
            return
        from mirepr.training.tasks.align.pairs_file import example_matches

        metrics, matches = run.metrics, example_matches(run, examples)
    if json:
        show(metrics, as_json=True)
        return
    is_raw = holds_images(a)
    first, second = ("image", "text") if is_raw else ("A", "B")
    for scores, remark in ((metrics, ""), (metrics.get("by_label", {}), " by label")):
        if "intervals" in scores:
            titles = f"{first} → {second}{remark}", f"{second} → {first}{remark}"
            show_retrieval(scores, *titles, as_papers=is_raw and not remark)
    if matches:
        show_matches(matches)
    summary = {name: x for name, x in metrics.items() if name.endswith(("_share", "_pmi", "_epoch", "_seconds"))}
    if "frozen" in metrics:
        summary |= {f"{name} before fine-tuning": metrics["frozen"][name] for name in ("hit_rate@1", "hit_rate@10")}
    show({**summary, "folder": run.folder}, as_json=False)


@with_flags_of(AuditSettings)
def audit(
    settings: dict[str, Any],
    a: A,
    b: B = None,
    top: Annotated[int, typer.Option(min=0, help="How many pairs to list.")] = 20,
    features: tables.Features = None,
    id: tables.Id = None,
    label: tables.Label = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    json: Json = False,
) -> None:
    """List the pairs least likely to belong together, each scored by a model that did not train on it."""
    with reporting_errors():
        result = mirepr.audit(**_inputs(a, b, features, id, label, header, decimal, encoding, sheet), **settings)
    suspects = result.worst(top)
    if not json and suspects:
        show_rows(suspects, {"row": "pair (from 0)", "row_a": "row of A", "row_b": "row of B", "pmi": "PMI"})
    show({**result.summary(), **({"suspects": suspects} if json else {})}, json)


def _inputs(
    a: Path,
    b: Path | None,
    features: list[str] | None,
    id: list[str] | None,
    label: list[str] | None,
    header: bool | None,
    decimal: str | None,
    encoding: str | None,
    sheet: str | None,
) -> dict[str, Any]:
    """The arguments of the Python call that say what to read."""
    if b is not None and not holds_images(a):
        sides = tables.read_tables([a, b], features, id, label, header, decimal, encoding=encoding, sheet=sheet)
        return dict(zip("ab", sides, strict=True))
    if holds_images(a) and (features or decimal or sheet or header is not None):
        raise ValueError("--features, --header, --decimal and --sheet go with files of features, and not with images")
    return {"a": a, "b": b, "ids": id and id[-1], "labels": label and label[-1], "encoding": encoding}
