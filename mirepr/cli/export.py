"""mirepr export"""

from pathlib import Path
from typing import Annotated, Any

import typer

from mirepr.cli.console import Json, Overwrite, reporting_errors, show


def export(
    run: Annotated[Path, typer.Argument(help="A run's folder, or an encoder's .safetensors file.")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="The folder to write in, or for ONNX a file that ends in .onnx.",
            metavar="PATH",
            show_default="in the run's folder",
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            help="timm writes a folder that timm.create_model loads. onnx writes one file from pixels to features.",
            metavar="timm|onnx",
            show_default="timm, or onnx for an .onnx file",
        ),
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Write a trained encoder for timm or ONNX Runtime, so that it runs without mirepr."""
    options: dict[str, Any] = {"format": format, "overwrite": overwrite}
    with reporting_errors():
        import mirepr

        path = mirepr.export(run, out, **options)
    show({"format": "timm" if path.is_dir() else "onnx", "path": str(path)}, json)
