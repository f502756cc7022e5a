"""mirepr estimate"""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from mirepr.cli import table_options as tables
from mirepr.cli.console import Json, Overwrite, Seed, more_settings, parse_options, print_table, reporting_errors, show
from mirepr.files import check_output, json_text, write_csv
from mirepr.messages import tell

_RANKING = "Ranking the columns of one table"


def estimate(
    x: Annotated[Path, typer.Argument(help=f"A file of samples, one to a row: {tables.FORMATS}.")],
    y: Annotated[
        Path | None, typer.Argument(help="A second file, or the same one, whose rows pair with the first's.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="Rank the other columns by what they tell of this one.", rich_help_panel=_RANKING),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the ranking in this .png, .svg or .pdf file.", rich_help_panel=_RANKING)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Save the ranking in this .csv file.", rich_help_panel=_RANKING)
    ] = None,
    given: Annotated[
        str | None, typer.Option(help="Columns of the first file to hold fixed, for conditional mutual information.")
    ] = None,
    method: Annotated[str, typer.Option(help="The estimator: auto, or one such as ksg, gaussian or infonce.")] = "auto",
    bits: Annotated[bool, typer.Option("--bits", help="Report bits, not nats.")] = False,
    options: Annotated[list[str] | None, more_settings("serial=False, copies=False, steps=3000 or k=10")] = None,
    features: tables.Features = None,
    id: tables.Id = None,
    header: tables.Header = None,
    decimal: tables.Decimal = None,
    encoding: tables.Encoding = None,
    sheet: tables.Sheet = None,
    device: Annotated[str, typer.Option(help="Where networks train: cpu, cuda, cuda:1, mps, or auto.")] = "cpu",
    seed: Seed = 0,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Estimate the mutual information between two files' rows, or rank one table's columns against a target."""
    with reporting_errors():
        if (y is None) == (target is None):
            raise ValueError("give either two files, or one table and --target with the column to explain")
        settings: dict[str, Any] = {
            "method": method,
            "units": "bits" if bits else "nats",
            "seed": seed,
            "device": device,
        }
        settings |= parse_options(options)
        dialect: dict[str, Any] = {"header": header, "decimal": decimal, "encoding": encoding, "sheet": sheet}
        if y is None:
            _check_outputs(x, plot, out, overwrite)
            if len(id or ()) > 1:
                raise ValueError("with one table, give --id once")
            columns = {"features": features and ",".join(features), "id": id[0] if id else None, "given": given}
            rows = _rank(x, target, plot, out, **columns, **dialect, **settings)
        elif plot or out:
            raise ValueError("--plot and --out are for a ranking: give one table and --target")
        else:
            from mirepr import estimate_mi

            sides = tables.read_tables([x, y], features, id, None, **dialect, categories=True)
            known = given and tables.read_tables([x], [given], id and id[:1], None, **dialect, categories=True)[0]
            result = estimate_mi(*sides, given=known, **settings)
            values = result.as_dict()
            if result.at_ceiling:
                tell("this is about the most that these rows can show, so the truth may be far higher")
    if y is None and json:
        print(json_text({"target": target, "units": settings["units"], "columns": rows}))
    elif y is None:
        _print_ranking(rows, settings["units"])
    else:
        readable = {"interval": "{:.4g} to {:.4g}".format(*result.interval)}
        show(values if json else {name: x for name, x in (values | readable).items() if x is not None}, json)


def _check_outputs(table: Path, plot: Path | None, out: Path | None, overwrite: bool) -> None:
    if plot is not None:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"{plot} must end in .png, .svg or .pdf")
        check_output(plot, overwrite=overwrite, inputs=[table])
    if out is not None:
        check_output(out, overwrite=overwrite, inputs=[table], suffix=".csv")


def _rank(table: Path, target: Any, plot: Path | None, out: Path | None, **settings: Any) -> list[dict[str, Any]]:
    from mirepr.estimation.screening import rank_columns

    ranking = rank_columns(table, target, **settings)
    rows = ranking.reset_index().to_dict("records")
    if out is not None:
        write_csv(out, rows)
        tell(f"wrote {out}")
    if plot is not None:
        from mirepr.estimation.plots import plot_ranking

        plot_ranking(ranking, plot)
        tell(f"wrote {plot}")
    return rows


def _print_ranking(rows: list[dict[str, Any]], units: str) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        if math.isnan(row["mi"]):
            return [""] * 3
        return [f"{row['mi']:.3f}", f"{row['low']:.3f} to {row['high']:.3f}", f"{row['corrected_p']:.2g}"]

    header = ["column", units, "95% interval", "corrected p", "rows", "missing"]
    print_table(header, [[row["column"], *cells(row), f"{row['rows']:,}", f"{row['missing']:,}"] for row in rows])
