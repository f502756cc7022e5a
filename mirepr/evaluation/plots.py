"""Plots, drawn without pyplot so that they need no display and leave the caller's figures alone."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from mirepr.files import atomic_write


def plot_curves(history: list[dict[str, float]], labels: dict[str, str], title: str, path: Path) -> None:
    """One panel for each of `labels`' keys that the history has, against the epoch."""
    labels = {key: label for key, label in labels.items() if key in history[-1]}
    figure = Figure(figsize=(3.6 * len(labels), 3.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    epochs = [row["epoch"] for row in history]
    for axes, (key, label) in zip(figure.subplots(1, len(labels), squeeze=False)[0], labels.items(), strict=True):
        axes.plot(epochs, [row.get(key, math.nan) for row in history], marker="." if len(history) <= 30 else None)
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    save_figure(figure, path)


def plot_comparison(results: dict[str, dict[str, Any]], labels: dict[str, str], path: Path) -> None:
    """One panel for each of `labels`' keys, with each loss's seeds, mean and SD."""
    figure = Figure(figsize=(1 + 3.2 * len(labels), 1.2 + 0.4 * len(results)), layout="constrained")
    figure.suptitle("Mean ± SD, and each seed")
    for axes, (key, label) in zip(figure.subplots(1, len(labels), sharey=True), labels.items(), strict=True):
        for row, measure in enumerate(each[key] for each in results.values()):
            axes.errorbar(measure["mean"], row, xerr=measure["sd"], fmt="o", color="C0", capsize=3)
            axes.plot(measure["values"], [row + 0.25] * len(measure["values"]), "|", color="gray")
        axes.set_yticks(range(len(results)), list(results), parse_math=False)
        axes.set(xlabel=label, ylim=(len(results) - 0.4, -0.5))
        axes.grid(alpha=0.3)
        axes.locator_params("x", nbins=5)
        if key.endswith("_top1"):
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=1))
        else:
            axes.set_xlim(0, 1.1 * axes.get_xlim()[1])
    save_figure(figure, path)


def plot_image_grid(cells: Tensor, title: str, path: Path, row_labels: Sequence[str] = ()) -> None:
    """From pixels of shape (rows, columns, bands, side, side). Any number of bands but three is shown by its mean."""
    rows, columns = cells.shape[:2]
    colours = cells if cells.shape[2] == 3 else cells.mean(2, keepdim=True).expand(-1, -1, 3, -1, -1)
    framed = F.pad(colours.clamp(0, 1), [max(1, cells.shape[-1] // 48)] * 4, value=1)
    sheet = framed.permute(0, 3, 1, 4, 2).flatten(0, 1).flatten(1, 2)
    figure = Figure(figsize=(max(4.6, 0.85 * columns + bool(row_labels)), 0.85 * rows + 0.4), layout="constrained")
    figure.suptitle(title, fontsize=10)
    axes = figure.subplots()
    axes.imshow(sheet.mul(255).byte().numpy(), interpolation="nearest", extent=(0, columns, rows - 0.5, -0.5))
    axes.set(xticks=[], frame_on=False)
    axes.set_yticks(range(len(row_labels)), row_labels, parse_math=False)
    save_figure(figure, path)


def save_figure(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    """In the format of the path's suffix, if there is a path."""
    if path is not None:
        with atomic_write(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=120)
    return figure
