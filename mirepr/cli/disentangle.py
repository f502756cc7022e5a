"""mirepr disentangle"""

from typing import Any

import mirepr
from mirepr.cli.console import Json, print_table, reporting_errors, show
from mirepr.cli.flags import with_flags_of
from mirepr.training.tasks.disentangle.settings import DisentangleSettings


@with_flags_of(DisentangleSettings)
def disentangle(settings: dict[str, Any], json: Json = False) -> None:
    """Learn a few independent latents of images or rows, with no decoder. The same command resumes a run."""
    with reporting_errors():
        run = mirepr.disentangle(**settings)
        metrics = run.metrics
    if not json and "best_latents" in metrics:
        best = metrics.pop("best_latents")
        rows = [[name, x["latent"], f"{x['share']:.2f}", x.get("change") or ""] for name, x in best.items()]
        last_title = "the made change that moves it" if any(row[3] for row in rows) else ""
        print_table(["factor", "best latent", "MI over its entropy", last_title], rows)
    show(metrics if json else {**metrics, "folder": run.folder}, json)
