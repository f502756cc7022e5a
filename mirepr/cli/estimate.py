"""mirepr estimate"""

from pathlib import Path
from typing import Annotated

import typer

from mirepr.cli import table_options as tables
from mirepr.cli.console import Json, Seed, more_settings, parse_options, show, tell, working


def estimate(
    x: Annotated[Path, typer.Argument(help=f"Samples: {tables.FORMATS}.")],
    y: Annotated[Path, typer.Argument(help="Samples whose rows pair with X's. It may be the same file.")],
    method: Annotated[str, typer.Option(help="auto, or one such as ksg, gaussian, infonce or smile.")] = "auto",
    bits: Annotated[bool, typer.Option("--bits", help="Report bits, not nats.")] = False,
    options: Annotated[list[str] | None, more_settings("steps=3000, k=10 or readout=dv")] = None,
    features: tables.Features = None,
    id: tables.Id = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Estimate the mutual information between two files' rows, continuous or discrete."""
    with working():
        sides = tables.read_tables([x, y], features, id, None, header, decimal, categories=True)
        import mirepr

        units = "bits" if bits else "nats"
        result = mirepr.estimate_mi(*sides, method=method, units=units, seed=seed, **parse_options(options))
    if result.at_ceiling:
        tell("this is about the most that these rows can show, so the truth may be far higher")
    show({name: value for name, value in result.as_dict().items() if json or value is not None}, json)
