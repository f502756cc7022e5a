"""Plots, drawn without pyplot so that they need no display and leave the caller's figures alone."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mirepr.files import atomic_write


def plot_curves(history: list[dict[str, float]], labels: dict[str, str], title: str, path: Path) -> None:
    """One panel for each of `labels`' keys, against the epoch."""
    figure = Figure(figsize=(3.6 * len(labels), 3.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    epochs = [row["epoch"] for row in history]
    for axes, (key, label) in zip(figure.subplots(1, len(labels), squeeze=False)[0], labels.items(), strict=True):
        axes.plot(epochs, [row[key] for row in history], marker="." if len(history) <= 30 else None)
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)
