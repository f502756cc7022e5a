"""The command line: parsing and printing only. Commands import torch when they run, so --help is quick."""

import ctypes
import platform

import typer

from mirepr.cli.disentangle import disentangle
from mirepr.cli.estimate import estimate
from mirepr.cli.evaluate import embed, probe
from mirepr.cli.export import export
from mirepr.cli.paired import align, audit
from mirepr.cli.retrieve import compare_retrieval, retrieve
from mirepr.cli.scoring import benchmark, score, zero_shot
from mirepr.cli.search import search
from mirepr.cli.train import compare, train

app = typer.Typer(
    help="Learn representations with mutual information.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS = {
    "Train an encoder, score it and hand it over": (train, compare, embed, probe, export),
    "Search, and score retrieval": (search, retrieve, score, zero_shot, benchmark, compare_retrieval),
    "Paired data, factors and mutual information": (align, audit, disentangle, estimate),
}
for heading, commands in _COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=heading)(command)


def main() -> None:
    _keep_freed_memory()
    app(prog_name="mirepr")


def _keep_freed_memory() -> None:
    """By default glibc returns each freed tensor to the system, and page faults then take up to 30% of a CPU's step.

    This holds for the whole process, so only the command line, which owns its process, does it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
