"""mirepr score, mirepr zero-shot and mirepr benchmark"""

from pathlib import Path
from typing import Annotated, Any

import typer

from mirepr.cli import retrieval_options as shared
from mirepr.cli.console import Device, Json, Overwrite, print_table, reporting_errors, show
from mirepr.cli.reports import show_retrieval

_MOST_CLASSES_SHOWN = 20

ForBoth = Annotated[str, typer.Argument(help=f"A model of images and text: {shared.MODELS}.")]


def score(
    model: ForBoth,
    images: Annotated[Path, typer.Argument(help="A folder or a zip of images.")],
    captions: Annotated[
        Path | None,
        typer.Option(
            help="COCO's JSON, a Karpathy split, or a table of file and caption.",
            show_default="the one among the images",
        ),
    ] = None,
    split: Annotated[
        str, typer.Option(help="The split to score, or all. auto takes the test split if there is one.")
    ] = "auto",
    column: Annotated[
        str | None, typer.Option(help="The table's column of captions.", show_default="by its name")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The encoding of the captions, if it is not UTF-8.")] = None,
    k: shared.Cutoffs = "1,5,10",
    hubness: Annotated[
        str | None,
        typer.Option(help="Correct for hubs with another split, by its name, or with the 'queries' being scored."),
    ] = None,
    save: shared.Save = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Score a model on images with captions: R@1, R@5 and R@10, from images to text and back."""
    with reporting_errors():
        options: dict[str, Any] = {"split": split, "column": column, "encoding": encoding, "hubness": hubness}
        options |= {"ks": shared.numbers(k, "--k"), "save": save, "overwrite": overwrite, "device": device}
        from mirepr import evaluation

        results = evaluation.score_captions(model, images, captions, **options).as_dict()
    if json:
        show(results, as_json=True)
    else:
        show_retrieval(results, "image → text", "text → image", as_papers=True)


def zero_shot(
    model: ForBoth,
    data: Annotated[
        str, typer.Argument(help="Labelled images: a folder or zip of classes, a table of paths, or cifar10.")
    ],
    template: Annotated[
        list[str] | None,
        typer.Option(
            help="A sentence with {} for the class, or a file of them. May be repeated.",
            show_default="a photo of a {}.",
        ),
    ] = None,
    names: Annotated[
        Path | None, typer.Option(help="A table of two columns: each class, and the words for it.")
    ] = None,
    label: Annotated[str | None, typer.Option(help="The column that holds the classes, in a table of paths.")] = None,
    save: shared.Save = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Classify labelled images by the nearest class name, with no training, and score that."""
    with reporting_errors():
        options: dict[str, Any] = {"names": names, "label": label, "save": save, "overwrite": overwrite}
        from mirepr import evaluation

        result = evaluation.zero_shot(model, data, *([template] if template else []), device=device, **options)
    if json:
        show(result.as_dict(), as_json=True)
        return
    low, high = result.interval
    scores = {"top-5": result.top5, "top-1, balanced": result.balanced_top1}
    rows = [["top-1", f"{result.top1:.1%} ({low:.1%} to {high:.1%})"], *([x, f"{y:.1%}"] for x, y in scores.items())]
    print_table(["", "accuracy (95% interval)"], rows)
    worst_first = sorted(result.per_class.items(), key=lambda each: each[1])[:_MOST_CLASSES_SHOWN]
    print_table(["class, worst first", "top-1"], [[name, f"{value:.1%}"] for name, value in worst_first])


def benchmark(
    model: Annotated[str, typer.Argument(help=f"A model of text: {shared.MODELS}.")],
    folder: Annotated[
        Path | None, typer.Argument(help="A folder with corpus.jsonl, queries.jsonl and qrels, as in BEIR.")
    ] = None,
    corpus: Annotated[
        Path | None, typer.Option(help="A table of ids and texts to search, or a folder of images.")
    ] = None,
    queries: Annotated[Path | None, typer.Option(help="A table of the queries' ids and texts.")] = None,
    qrels: shared.Qrels = None,
    split: Annotated[str, typer.Option(help="Which of the folder's judgements to use, if it has several.")] = "test",
    k: shared.Cutoffs = "1,5,10,100",
    metric: Annotated[
        str | None, typer.Option(help="How rows are compared: cosine or dot.", show_default="the model's")
    ] = None,
    ties: shared.Ties = "average",
    query_prompt: Annotated[
        str | None, typer.Option(help="Text to put before each query.", show_default="the model's")
    ] = None,
    document_prompt: Annotated[
        str | None, typer.Option(help="Text to put before each document.", show_default="the model's")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="The length that texts are cut to.", show_default="the model's")
    ] = None,
    run: shared.Run = None,
    save: shared.Save = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Score a model on a search benchmark: a corpus, queries and graded judgements."""
    with reporting_errors():
        options: dict[str, Any] = {"corpus": corpus, "queries": queries, "qrels": qrels, "split": split}
        options |= {"ks": shared.numbers(k, "--k"), "metric": metric, "ties": ties, "max_tokens": max_tokens}
        options |= {"query_prompt": query_prompt, "document_prompt": document_prompt, "run": run, "save": save}
        from mirepr import evaluation

        results = evaluation.score_benchmark(model, folder, device=device, overwrite=overwrite, **options).as_dict()
    if json:
        show(results, as_json=True)
    else:
        show_retrieval(results, "queries")
