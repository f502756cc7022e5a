"""mirepr embed and mirepr probe"""

from pathlib import Path
from typing import Annotated, Any

import typer

import mirepr
from mirepr.cli.console import Json, in_panel, print_table, reporting_errors, show
from mirepr.cli.flags import with_flags_of
from mirepr.training.tasks.embed.settings import MODELS, EmbedSettings, ProbeSettings

_CLASSES_SHOWN = 20

Weights = Annotated[Path | None, in_panel("Model", "For a timm model: a file of weights to use, in place of its own.")]


@with_flags_of(EmbedSettings)
def embed(
    settings: dict[str, Any],
    encoder: Annotated[str, typer.Argument(help=MODELS, metavar="MODEL")],
    out: Annotated[Path, typer.Option(help="The .npz file to write.", metavar="FILE")],
    weights: Weights = None,
    json: Json = False,
) -> None:
    """Save the features of each image or text, with its label, its name and the model that made them."""
    with reporting_errors():
        from mirepr.arrays import array_shapes, open_arrays

        mirepr.embed(encoder, out=out, **_with_weights(settings, weights))
        with open_arrays(out.expanduser()) as arrays:
            shapes = {name[2:]: shape for name, (shape, _) in array_shapes(arrays).items() if name.startswith("x_")}
    sizes = {f"{split}_images": rows for split, (rows, _) in shapes.items()}
    show({**sizes, "features": shapes["train"][1], "file": str(out)}, json)


@with_flags_of(ProbeSettings)
def probe(
    settings: dict[str, Any],
    encoder: Annotated[str, typer.Argument(help=f"{MODELS} It may also be an .npz file of features.", metavar="MODEL")],
    weights: Weights = None,
    json: Json = False,
) -> None:
    """Score a model's features by how well the kNN and linear probes predict labels from them."""
    with reporting_errors():
        scores = mirepr.probe(encoder, **_with_weights(settings, weights))
    if not json:
        _show_classes(scores.pop("knn_per_class"), scores.pop("linear_per_class"))
    show(scores, json)


def _with_weights(settings: dict[str, Any], weights: Path | None) -> dict[str, Any]:
    return settings if weights is None else {**settings, "pretrained": weights}


def _show_classes(knn: dict[Any, float], linear: dict[Any, float]) -> None:
    if len(knn) > 1:
        names = list(knn) if len(knn) <= _CLASSES_SHOWN else sorted(knn, key=linear.__getitem__)[:_CLASSES_SHOWN]
        title = "class" if len(names) == len(knn) else f"the {len(names)} hardest of {len(knn):,} classes"
        print_table([title, "kNN", "linear"], [[name, f"{knn[name]:.1%}", f"{linear[name]:.1%}"] for name in names])
