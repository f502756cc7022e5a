"""mirepr disentangle"""

from typing import Any

import mirepr
from mirepr.cli.console import Json, print_table, show, working
from mirepr.cli.flags import with_flags_of
from mirepr.training.tasks.disentangle.settings import DisentangleSettings


@with_flags_of(DisentangleSettings)
def disentangle(settings: dict[str, Any], json: Json = False) -> None:
    """Learn a few independent latents of images, with no decoder. The same command resumes a run."""
    with working():
        run = mirepr.disentangle(**settings)
        metrics = run.metrics
    if not json and "best_latents" in metrics:
        rows = [[name, best["latent"], f"{best['share']:.2f}"] for name, best in metrics.pop("best_latents").items()]
        print_table(["factor", "best latent", "MI over the factor's entropy"], rows)
    show(metrics if json else {**metrics, "folder": run.folder}, json)
