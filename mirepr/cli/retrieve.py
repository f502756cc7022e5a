"""mirepr retrieve and mirepr compare-retrieval"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from mirepr.cli import retrieval_options as shared
from mirepr.cli import table_options as tables
from mirepr.cli.console import Json, Overwrite, Seed, reporting_errors, show
from mirepr.cli.reports import show_differences, show_matches, show_retrieval
from mirepr.files import check_output


def retrieve(
    queries: Annotated[Path, typer.Argument(help=f"A file of embeddings: {tables.FORMATS}.")],
    gallery: Annotated[
        Path | None,
        typer.Argument(help="The embeddings to search, or a saved .index. With none, the queries search each other."),
    ] = None,
    k: shared.Cutoffs = "1,5,10",
    matching: Annotated[str, typer.Option(help="The values of N for 1:N matching, with commas between them.")] = "5",
    metric: Annotated[
        str | None, typer.Option(help="How rows are compared: cosine or dot.", show_default="cosine")
    ] = None,
    qrels: shared.Qrels = None,
    ties: shared.Ties = "average",
    hubness: Annotated[
        str | None,
        typer.Option(
            help="A file of typical queries, with which to correct for hubs. 'queries' uses those being scored."
        ),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="A run of `align`, which embeds both files.", metavar="DIR")
    ] = None,
    side: Annotated[
        str | None, typer.Option(help="The model's side that the queries are: a or b.", show_default="by their columns")
    ] = None,
    index: shared.IndexKind = "flat",
    top: Annotated[int | None, typer.Option(help="List this many matches for each query, in place of scores.")] = None,
    out: Annotated[Path | None, typer.Option(help="A .csv file for the matches that --top lists.")] = None,
    run: shared.Run = None,
    save: shared.Save = None,
    save_index: shared.SaveIndex = None,
    features: tables.Features = None,
    id: tables.Id = None,
    label: tables.Label = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    device: Annotated[str, typer.Option(help="Where to rank: cpu, cuda or cuda:1. auto takes any GPU.")] = "cpu",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Score retrieval among embeddings by judgements, labels, ids or rows. Or list each query's matches."""
    with reporting_errors():
        options: dict[str, Any] = {"ks": shared.numbers(k, "--k"), "matching": shared.numbers(matching, "--matching")}
        options |= {"metric": metric, "qrels": qrels, "ties": ties, "model": model, "side": side, "index": index}
        outputs: dict[str, Any] = {"out": out, "run": run, "save": save, "save_index": save_index}
        for path in filter(None, outputs.values()):  # files of ids and labels are inputs that a table does not name
            check_output(path, overwrite=overwrite, inputs=[queries, gallery, *(id or ()), *(label or ())])
        is_saved = gallery is not None and gallery.suffix.lower() == ".index"
        paths = [queries] if gallery is None or is_saved else [queries, gallery]
        first, *second = tables.read_tables(paths, features, id, label, header, decimal, encoding=encoding, sheet=sheet)
        import mirepr

        options |= {"hubness": hubness, "top": top, "device": device, "overwrite": overwrite}
        results = mirepr.retrieve(first, second[0] if second else gallery, **options, **outputs).as_dict()

    if top is None and not json:
        show_retrieval(results, "queries", "gallery as queries")
        return
    if out:
        results = {name: value for name, value in results.items() if name != "matches"} | {"file": str(out)}
    elif top is not None and not json:
        show_matches(results.pop("matches"))
    show(results, json)


def compare_retrieval(
    first: Annotated[Path, typer.Argument(help="A .json file of scores from --save, or a run in TREC's format.")],
    second: Annotated[Path, typer.Argument(help="The same kind of file for another system, on the same queries.")],
    qrels: shared.Qrels = None,
    reverse: Annotated[
        bool, typer.Option("--reverse", help="Compare the other direction, as captions to images.")
    ] = False,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Test whether one system retrieves better than another, with an interval for each metric's difference."""
    with reporting_errors():
        from mirepr import evaluation

        found = evaluation.compare_retrieval(first, second, qrels=qrels, reverse=reverse, seed=seed)
    differences = {name: asdict(each) for name, each in found.items()}
    if json:
        show(differences, as_json=True)
    else:
        show_differences(differences, str(first), str(second))
