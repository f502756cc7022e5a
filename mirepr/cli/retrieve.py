"""mirepr retrieve"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mirepr.cli import table_options as tables
from mirepr.cli.console import Json, Overwrite, in_panel, refuse_to_replace, show, tell, working
from mirepr.cli.reports import show_matches, show_retrieval

if TYPE_CHECKING:
    from mirepr.data.tables import Table

_SHOWN_QUERIES = 10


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
        from mirepr.data.tables import Table
        from mirepr.evaluation import Index, retrieval
        from mirepr.models.aligner import load_aligner

        saved = Index.load(gallery) if gallery and gallery.suffix == ".index" else None
        paths = [queries, *([gallery] if gallery and not saved else [])]
        sides = tables.read_tables(paths, features, id, label, header, decimal)
        aligner = load_aligner(model) if model else None
        if aligner:
            sides = [replace(table, features=aligner.embed_table(table, side)) for side, table in enumerate(sides)]
        elif len(sides) == 2 and set(sides[0].names or ()) == set(sides[1].names or ()):
            sides[1] = replace(sides[1], features=sides[1].features_named(sides[0].names))
        if saved:
            if metric not in (None, saved.metric):
                raise ValueError(f"{gallery} was built for the {saved.metric} metric")
            has_ids = saved.ids.dtype.kind == "U" or sides[0].ids is not None
            sides.append(Table(saved.vectors, saved.ids.astype(str) if has_ids else None, source=str(gallery)))
        options: dict[str, Any] = {"metric": saved.metric if saved else metric or "cosine"}

        if save_index or top is not None:
            saved = saved or Index(sides[-1].features, sides[-1].ids, kind=index, **options)  # type: ignore[arg-type]
        if top is None:
            options |= {"ks": _numbers(k, "--k"), "matching": _numbers(matching, "--matching"), "index": index}
            results = retrieval(**_by_relevance(sides), **options).as_dict()
        else:
            assert saved is not None
            found = saved.search(sides[0].features, top)
            scores = aligner.pmi_of_cosine(found.scores) if aligner else found.scores
            names = list(range(len(scores))) if sides[0].ids is None else sides[0].ids.tolist()
            results = _listed(names, found.ids.tolist(), scores.tolist(), "pmi" if aligner else "score", out)
            if saved.kind != "flat":
                results["index_recall"] = saved.measure_recall(sides[0].features, top)
        if saved and save_index:
            saved.save(save_index)

    if json:
        show(results, as_json=True)
    elif top is None:
        show_retrieval(results, "queries", "gallery as queries")
    else:
        shown = slice(_SHOWN_QUERIES if out else None)
        show_matches(names[shown], found.ids[shown], scores[shown], "PMI" if aligner else "score")
        show({name: value for name, value in results.items() if name != "matches"}, as_json=False)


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


def _listed(
    queries: list[Any], ids: list[list[Any]], scores: list[list[float]], unit: str, out: Path | None
) -> dict[str, Any]:
    from mirepr.files import write_csv

    rows = [
        {"query": query, "rank": rank, "match": match, unit: score}
        for query, *lists in zip(queries, ids, scores, strict=True)
        for rank, (match, score) in enumerate(zip(*lists, strict=True), 1)
        if match is not None
    ]
    if out is None:
        return {"matches": rows}
    write_csv(out, rows)
    return {"file": str(out)}
