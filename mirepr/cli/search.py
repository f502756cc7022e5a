"""mirepr search"""

from pathlib import Path
from typing import Annotated, Any

import typer

from mirepr.cli import retrieval_options as shared
from mirepr.cli.console import Device, Json, Overwrite, print_table, reporting_errors, show
from mirepr.cli.reports import show_rows


def search(
    gallery: Annotated[
        Path, typer.Argument(help="A folder or a zip of images, a saved .index, or a file from `embed`.")
    ],
    queries: Annotated[list[str] | None, typer.Argument(help="Sentences, each in quotes, or image files.")] = None,
    model: Annotated[
        str | None, typer.Option(help=f"The model: {shared.MODELS}.", show_default="a saved gallery's own, or SigLIP")
    ] = None,
    top: Annotated[int, typer.Option(help="How many matches to list for each query.")] = 10,
    threshold: Annotated[
        float | None, typer.Option(help="The lowest cosine to list. With no query, it lists groups of near-duplicates.")
    ] = None,
    sheet: Annotated[Path | None, typer.Option(help="A .png file for a contact sheet of the results.")] = None,
    out: Annotated[Path | None, typer.Option(help="A .csv file for the results.")] = None,
    save_index: shared.SaveIndex = None,
    index: shared.IndexKind = "flat",
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Find the images that match a sentence or a photo, or the near-duplicates among them."""
    with reporting_errors():
        files = {"sheet": sheet, "out": out, "save_index": save_index}
        options: dict[str, Any] = {"model": model, "top": top, "threshold": threshold, "index": index, **files}
        import mirepr

        results = mirepr.search(gallery, queries, device=device, overwrite=overwrite, **options).as_dict()
    if json:
        show(results, as_json=True)
        return
    if matches := results.pop("matches", None):
        show_rows([row if row["rank"] == 1 else row | {"query": ""} for row in matches], {}, digits=3)
    elif groups := results.pop("groups", None):
        print_table(
            ["group", "files"],
            [
                [number if place == 0 else "", name]
                for number, names in enumerate(groups, 1)
                for place, name in enumerate(names)
            ],
        )
    elif threshold is not None:
        print("Nothing reaches the threshold.")
    show(results, as_json=False)
