"""The command line: parsing and printing only. Commands import torch when they run, so --help is quick."""

import typer

from mirepr.cli.disentangle import disentangle
from mirepr.cli.estimate import estimate
from mirepr.cli.evaluate import embed, probe
from mirepr.cli.paired import align, audit
from mirepr.cli.retrieve import retrieve
from mirepr.cli.train import compare, train

app = typer.Typer(
    help="Learn representations with mutual information.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, compare, embed, probe, disentangle, align, retrieve, audit, estimate):
    app.command()(command)


def main() -> None:
    app(prog_name="mirepr")
