"""mirepr disentangle"""

from pathlib import Path
from typing import Annotated

import typer

from mirepr.cli.console import (
    Device,
    Json,
    Out,
    Overwrite,
    Progress,
    Seed,
    in_panel,
    more_settings,
    parse_options,
    print_table,
    show,
    working,
)
from mirepr.training.settings import DisentangleSettings as Defaults


def disentangle(
    out: Out,
    data: Annotated[
        str | None,
        typer.Option(
            help="dsprites, a file in its format, or any images that train reads.",
            metavar="PATH",
            show_default="sprites that mirepr draws",
        ),
    ] = None,
    factors: Annotated[
        Path | None, typer.Option(help="Each image's true factors, to score the latents by.", metavar="FILE")
    ] = None,
    latents: Annotated[int, in_panel("Model", "The most that the encoder may use.")] = Defaults.latents,
    epochs: Annotated[int, in_panel("Model", f"Of {Defaults.steps_per_epoch} steps each.")] = Defaults.epochs,
    tc_weight: Annotated[float, in_panel("Model", "Of the latents' total correlation.")] = Defaults.tc_weight,
    options: Annotated[list[str] | None, more_settings("rotation=0, image_size=64 or tc_budget=0.5")] = None,
    seed: Seed = Defaults.seed,
    device: Device = "auto",
    progress: Progress = True,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Learn a few independent latents of images, with no decoder. The same command resumes a run."""
    with working():
        settings = {"latents": latents, "epochs": epochs, "tc_weight": tc_weight, "seed": seed, "device": device}
        settings |= parse_options(options)
        import mirepr

        run = mirepr.disentangle(data, out=out, factors=factors, overwrite=overwrite, progress=progress, **settings)
    metrics = run.metrics
    if not json and "best_latents" in metrics:
        rows = [[name, best["latent"], f"{best['share']:.2f}"] for name, best in metrics.pop("best_latents").items()]
        print_table(["factor", "best latent", "MI over the factor's entropy"], rows)
    show(metrics if json else {**metrics, "folder": run.folder}, json)
