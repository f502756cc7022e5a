"""What the commands share: options, errors and printing."""

import ast
import dis
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

from mirepr.files import json_text, printable

_BUG_STATUS = 70  # EX_SOFTWARE

Json = Annotated[bool, typer.Option("--json", help="Print the results alone, as JSON.")]
Seed = Annotated[int, typer.Option(help="The seed of every random choice.")]
Device = Annotated[str, typer.Option(help="Where to compute: auto, cpu, cuda, cuda:1 or mps. auto takes any GPU.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Keeps standard output for results, and turns an error into one line that says whose mistake it is."""
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print(f"warning: {message}")
            yield
    except KeyboardInterrupt:
        _print("interrupted")
        raise typer.Exit(130) from None
    except Exception as error:
        if os.environ.get("MIREPR_TRACEBACK"):
            raise
        if _is_lack_of_memory(error) and not _is_raised_on_purpose(error):
            _print("error: there is not enough memory: use less data, or a lower --batch-size, --image-size or --views")
        elif isinstance(error, OSError) or _is_raised_on_purpose(error):
            _print(f"error: {error}")
        else:
            _print(
                f"internal error: {type(error).__name__}: {error}. This is a bug in mirepr, and not your mistake: "
                "please report it with the traceback that MIREPR_TRACEBACK=1 shows"
            )
            raise typer.Exit(_BUG_STATUS) from None
        raise typer.Exit(1) from None


def _is_raised_on_purpose(error: Exception) -> bool:
    """Whether a `raise` of ours made it. Those explain a mistake in the input, and any other is a surprise."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not last.tb_frame.f_globals.get("__name__", "").startswith("mirepr."):
        return False
    is_raise = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raise and not isinstance(error, AssertionError)


def _is_lack_of_memory(error: Exception) -> bool:
    """torch and FAISS report it as a RuntimeError."""
    return isinstance(error, MemoryError) or bool(re.search("allocate memory|out of memory|bad_alloc", str(error)))


def _print(message: str) -> None:
    print(printable(message), file=sys.stderr)


def in_panel(panel: str, text: str, default: str | bool = True) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=default)


def more_settings(examples: str) -> Any:
    text = f"Another setting, such as {examples}. May be repeated."
    return typer.Option("--set", help=text, metavar="NAME=VALUE", rich_help_panel="Model")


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
        print(json_text(results))
        return

    def cell(name: str, value: Any) -> str:
        if name.endswith("_interval") and isinstance(value, list):
            return " to ".join(f"{end:.1%}" for end in value)
        if name.endswith(("_top1", "_top5", "_share")):
            return f"{value:.1%}"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    before = {name.removeprefix("untrained_"): x for name, x in results.items() if name.startswith("untrained_")}
    rows = [
        [name, cell(name, value), *([cell(name, before[name])] if name in before else [])]
        for name, value in results.items()
        if not name.startswith("untrained_")
    ]
    print_table(["", "trained", "at the start"] if before else ["", ""], rows)


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in header), box=None, show_header=any(header))
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    Console(markup=False, emoji=False, highlight=False).print(table, "")
