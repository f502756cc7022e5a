"""What the commands share: options, errors and printing."""

import ast
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the results alone, as JSON.")]
Seed = Annotated[int, typer.Option(help="Of everything random.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Workers = Annotated[
    int | None, typer.Option(min=0, help="Processes that read images from disk.", show_default="one per core")
]
Data = Annotated[
    str | None,
    typer.Option(
        help="A folder or zip of images, an .npz file, or cifar10, cifar100 or mnist.",
        metavar="PATH",
        show_default="built-in shapes",
    ),
]


@contextmanager
def working() -> Iterator[None]:
    """Keeps standard output for results, and turns a user's mistake into one line."""
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            yield
    except (ValueError, TypeError, OSError, FloatingPointError) as error:
        if os.environ.get("MIREPR_TRACEBACK"):
            raise
        _tell(f"error: {error}")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        _tell("interrupted")
        raise typer.Exit(130) from None


def _tell(message: str) -> None:
    print(_printable(message), file=sys.stderr)


def _printable(text: str) -> str:
    """A file's name must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def parse_options(pairs: list[str] | None) -> dict[str, Any]:
    """NAME=VALUE strings, each value as a Python literal if it is one, and as text if not."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise ValueError(f"an option must look like NAME=VALUE, got {pair!r}")
        try:
            value = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            value = text
        options[name.replace("-", "_")] = value
    return options


def show(results: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results))
        return
    from rich.console import Console
    from rich.table import Table

    def cell(name: str, value: Any) -> str:
        if name.endswith(("_top1", "_top5")):
            return f"{value:.1%}"
        return f"{value:.4g}" if isinstance(value, float) else _printable(str(value))

    before = {name.removeprefix("untrained_"): x for name, x in results.items() if name.startswith("untrained_")}
    table = Table("", "trained", *(["untrained"] if before else []), box=None, show_header=bool(before))
    table.columns[1].overflow = "fold"
    for name, value in results.items():
        if not name.startswith("untrained_"):
            table.add_row(name, cell(name, value), *([cell(name, before[name])] if name in before else []))
    Console(markup=False, emoji=False, highlight=False).print(table)
