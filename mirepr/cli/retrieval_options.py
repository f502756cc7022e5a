"""The options that the commands for retrieval share."""

from pathlib import Path
from typing import Annotated

import typer

MODELS = "a name on the Hugging Face hub, open_clip's ARCHITECTURE/WEIGHTS, a model's folder, or a run's"

Cutoffs = Annotated[str, typer.Option("--k", help="The cut-offs k at which to score, with commas between them.")]
Qrels = Annotated[Path | None, typer.Option(help="A file of graded judgements, in TREC's or BEIR's format.")]
Ties = Annotated[
    str, typer.Option(help="average scores the mean over the orders of tied items. trec orders them by id.")
]
IndexKind = Annotated[str, typer.Option(help="flat is exact. ivf and hnsw are approximate, and report their recall.")]
Save = Annotated[Path | None, typer.Option(help="A .json file for each query's scores, for compare-retrieval.")]
Run = Annotated[Path | None, typer.Option(help="A file for each query's best 1,000 items, in TREC's format.")]
SaveIndex = Annotated[Path | None, typer.Option(help="An .index file that later searches take as their gallery.")]


def numbers(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes whole numbers with commas between them, got {text!r}") from None
