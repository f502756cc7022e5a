"""The options that say how to read a file of features."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from mirepr.data.tables.table import Table

FORMATS = ".csv, .tsv, .jsonl, .parquet, .xlsx, .npy, .npz, .safetensors, .pt or .mat"
_PANEL = "Reading tables (give --features, --id and --label once for all files, or once for each)"


def _option(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=_PANEL, **more)


Features = Annotated[
    list[str] | None,
    _option(
        "The columns to use as features, by name (px_*,width) or by position from 0 (2:10,-1), or an array's name.",
        show_default="the numbers, but for ids and labels",
    ),
]
Id = Annotated[
    list[str] | None,
    _option(
        "The column, array or file that holds each row's id. An empty value pairs rows by position.",
        show_default="a key that the files share",
    ),
]
Label = Annotated[list[str] | None, _option("The column, array or file that holds each row's class.")]
Header = Annotated[bool | None, _option("Whether a table's first row names its columns.", show_default="worked out")]
Decimal = Annotated[str | None, _option("The decimal mark in text files, . or ,", show_default="worked out")]
Encoding = Annotated[
    str | None, _option("The encoding of text files, such as cp1251.", show_default="UTF-8, UTF-16 or Windows-1252")
]
Sheet = Annotated[str | None, _option("The sheet to read from .xlsx files.", show_default="the first with a table")]


def read_tables(
    paths: list[Path],
    features: list[str] | None,
    id: list[str] | None,
    label: list[str] | None,
    header: bool | None,
    decimal: str | None,
    **options: Any,
) -> list["Table"]:
    """Reads each file with its own share of the options. `options` go to `read_table`."""
    from mirepr.data.tables.reading import read_table

    given = {"features": features, "id": id, "label": label}
    for name, values in given.items():
        if values and len(values) not in (1, len(paths)):
            raise ValueError(f"--{name} goes once, or once per file; put commas between the columns of one file")
    tables = []
    for index, path in enumerate(paths):
        choices: dict[str, Any] = {name: values[index % len(values)] for name, values in given.items() if values}
        tables.append(read_table(path, header=header, decimal=decimal, **choices, **options))
    return tables
