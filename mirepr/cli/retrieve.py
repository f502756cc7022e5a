"""mirepr retrieve"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mirepr.cli import table_options as tables
from mirepr.cli.console import Json, Overwrite, in_panel, refuse_to_replace, show, tell, working
from mirepr.cli.reports import match_rows, show_matches, show_retrieval
from mirepr.files import write_csv

if TYPE_CHECKING:
    from mirepr.data.tables.reading import Table
    from mirepr.evaluation import Index
    from mirepr.models.aligner import Aligner


def retrieve(
    queries: Annotated[Path, typer.Argument(help=f"Embeddings: {tables.FORMATS}.")],
    gallery: Annotated[
        Path | None, typer.Argument(help="The same, or a saved .index. With none, the queries search each other.")
    ] = None,
    k: Annotated[str, typer.Option(help="The cut-offs for hit rate, recall and nDCG.")] = "1,5,10",
    matching: Annotated[str, typer.Option(help="The values of N for 1:N matching.")] = "5",
    metric: Annotated[str | None, typer.Option(help="cosine or dot.", show_default="cosine")] = None,
    model: Annotated[
        Path | None, typer.Option(help="A run of `align`, to embed the files with.", metavar="DIR")
    ] = None,
    index: Annotated[str, in_panel("Search", "flat is exact. ivf and hnsw report their recall.")] = "flat",
    top: Annotated[int | None, in_panel("Search", "List this many matches per query, in place of metrics.")] = None,
    out: Annotated[Path | None, in_panel("Search", "A .csv file for those matches.")] = None,
    save_index: Annotated[Path | None, in_panel("Search", "An .index file for the gallery and its ids.")] = None,
    features: tables.Features = None,
    id: tables.Id = None,
    label: tables.Label = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Score retrieval by label, by id or by row, whichever the files have. Or list each query's matches."""
    with working():
        refuse_to_replace(out, ".csv", overwrite)
        refuse_to_replace(save_index, ".index", overwrite)
        if (out and top is None) or (gallery is None and (model or top is not None)):
            raise ValueError("--out needs --top, and --top and --model need a gallery")
        from mirepr.evaluation import Index, retrieval
        from mirepr.models.aligner import load_aligner

        searcher = Index.load(gallery) if gallery and gallery.suffix == ".index" else None
        aligner = load_aligner(model) if model else None
        paths = [queries] if gallery is None or searcher else [queries, gallery]
        sides = _in_one_space(tables.read_tables(paths, features, id, label, header, decimal), aligner)
        if searcher and metric not in (None, searcher.metric):
            raise ValueError(f"{gallery} was built for the {searcher.metric} metric")
        if aligner and metric not in (None, "cosine"):
            raise ValueError("a model's embeddings are compared by cosine")
        options: dict[str, Any] = {"metric": searcher.metric if searcher else metric or "cosine"}
        if searcher:
            sides.append(_as_gallery(searcher, sides[0], str(gallery)))
        elif save_index or top is not None:
            searcher = Index(sides[-1].features, sides[-1].ids, kind=index, **options)  # type: ignore[arg-type]

        if searcher and top is not None:
            results = _best_matches(searcher, sides[0], top, aligner)
        else:
            options |= {"ks": _numbers(k, "--k"), "matching": _numbers(matching, "--matching"), "index": index}
            results = retrieval(**_by_relevance(sides), **options).as_dict()
        if searcher and save_index:
            searcher.save(save_index)
        if out:
            write_csv(out, results.pop("matches"))
            results["file"] = str(out)

    if top is None and not json:
        show_retrieval(results, "queries", "gallery as queries")
        return
    if "matches" in results and not json:
        show_matches(results.pop("matches"))
    show(results, json)


def _in_one_space(sides: list["Table"], aligner: "Aligner | None") -> list["Table"]:
    if aligner:
        return [replace(table, features=aligner.embed_table(table, side)) for side, table in enumerate(sides)]
    names = sides[0].names
    is_same = set(names or ()) == set(sides[-1].names or ())
    return [replace(table, features=table.features_named(names)) for table in sides] if is_same else sides


def _as_gallery(index: "Index", queries: "Table", source: str) -> "Table":
    from mirepr.data.tables.reading import Table

    # An index that was given no ids has row numbers for them.
    has_ids = index.ids.dtype.kind == "U" or queries.ids is not None
    return Table(index.vectors, index.ids.astype(str) if has_ids else None, source=source)


def _best_matches(index: "Index", queries: "Table", k: int, aligner: "Aligner | None") -> dict[str, Any]:
    names = range(len(queries.features)) if queries.ids is None else queries.ids.tolist()
    recall = {} if index.kind == "flat" else {"index_recall": index.measure_recall(queries.features, k)}
    return {"matches": match_rows(names, index.search(queries.features, k), aligner), **recall}


def _numbers(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes whole numbers with commas between them, got {text!r}") from None


def _by_relevance(sides: list["Table"]) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(zip(("queries", "gallery"), (side.features for side in sides), strict=False))
    for role in ("labels", "ids"):
        keys = [getattr(side, role) for side in sides]
        if all(each is not None for each in keys):
            tell(f"an item is relevant where the {role} are equal")
            return arguments | dict(zip(("query_ids", "gallery_ids"), keys, strict=False))
        if any(each is not None for each in keys):
            lacking = sides[keys[0] is not None].source
            raise ValueError(f"{lacking} has no {role}, and the other file has: give both, or use --{role[:-1]}=''")
    if len(sides) == 1:
        raise ValueError("to search one file against itself, say what is relevant with --label or --id")
    tell("row i of the gallery is relevant to query i")
    return arguments
