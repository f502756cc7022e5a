"""mirepr compare"""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from mirepr.cli.console import in_panel, parse_options, print_table, show, working
from mirepr.cli.summaries import comparison_rows
from mirepr.cli.train import read_settings, train
from mirepr.training.settings import COMPARED_LOSSES


def compare(
    *,
    out: Annotated[Path, typer.Option(help="The folder for the runs, table and plot.", metavar="DIR")] = Path(
        "runs/compare"
    ),
    losses: Annotated[str, in_panel("Loss", "Names, each with any options, as in pcc,rje:form=b.")] = ",".join(
        COMPARED_LOSSES
    ),
    temperature: Annotated[float | None, in_panel("Loss", "T in cos / T, for every loss.", "0.2")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each loss.")] = 3,
    json: bool = False,
    **options: Any,
) -> None:
    """Train with each loss under the same budget, and compare the scores. The same command resumes."""
    with working():
        entries = [(name.strip(), parse_options(own)) for name, *own in (x.split(":") for x in losses.split(","))]
        import mirepr

        summary = mirepr.compare(
            out=out, losses=entries, temperature=temperature, seeds=seeds, **read_settings(options)
        )
    if json:
        show(summary, as_json=True)
        return

    header = [f"mean ± SD of {seeds}" if seeds > 1 else "", "kNN (%)", "linear (%)", "training seconds"]
    print_table(header, comparison_rows(summary))
    show({"plot": out / "comparison.png"}, as_json=False)


def _with_the_options_of_train() -> inspect.Signature:
    own = {name: x for name, x in inspect.signature(compare).parameters.items() if name not in ("json", "options")}
    shared = inspect.signature(train).parameters.items()
    more = [x.replace(kind=x.KEYWORD_ONLY) for name, x in shared if name not in (*own, "context", "loss")]
    return inspect.Signature([*own.values(), *more])


compare.__signature__ = signature = _with_the_options_of_train()  # type: ignore[attr-defined]
compare.__annotations__ = {name: x.annotation for name, x in signature.parameters.items()}
