"""The options that say how to read a file of features."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mirepr.cli.console import tell

if TYPE_CHECKING:
    from mirepr.data.tables.reading import Table

FORMATS = ".csv, .tsv, .npy, .npz, .safetensors or .pt"
_PANEL = "Columns (give an option once for both files, or twice for one each)"


def _option(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=_PANEL, **more)


Features = Annotated[
    list[str] | None,
    _option("Names (px_*,width), positions from 0 (2:10,-1), or an array.", show_default="all the numbers"),
]
Id = Annotated[list[str] | None, _option("A column, an array, or a file with a line per row.", show_default="id")]
Label = Annotated[list[str] | None, _option("The same for classes, which are never features.")]
Header = Annotated[bool | None, _option("Whether text files have one.", show_default="worked out")]
Decimal = Annotated[str | None, _option("The decimal mark of text files.", show_default="worked out")]


def read_tables(
    paths: list[Path],
    features: list[str] | None,
    id: list[str] | None,
    label: list[str] | None,
    header: bool | None,
    decimal: str | None,
    **options: Any,
) -> list["Table"]:
    """Reads each file, and says which columns it used."""
    from mirepr.data.tables.reading import read_table

    given = {"features": features, "id": id, "label": label}
    for name, values in given.items():
        if values and len(values) > len(paths):
            raise ValueError(f"--{name} goes once, or once per file; put commas between the columns of one file")
    tables = []
    for index, path in enumerate(paths):
        choices: dict[str, Any] = {name: values[index % len(values)] for name, values in given.items() if values}
        table = read_table(path, header=header, decimal=decimal, **choices, **options)
        tell(f"{path}: {len(table.features):,} rows; {table.used}")
        tables.append(table)
    return tables
