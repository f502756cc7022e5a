"""Pictures of how latents follow factors."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mirepr.evaluation.disentanglement.factors import read_codes
from mirepr.evaluation.disentanglement.metrics import mig
from mirepr.evaluation.plots import save_figure

_POSITION_NAMES = [("x", "y"), ("posx", "posy"), ("positionx", "positiony"), ("xposition", "yposition")]
_MOST_LATENTS = 16
_Path = str | os.PathLike[str] | None


def plot_selectivity(latents: Any, factors: Any, names: Sequence[str], path: _Path = None) -> Figure:
    """A row for each active latent, with its mean at each value of each factor (Poole et al. 2019, figure 5).

    Factors named x and y share one map. A latent is active if its SD is at least 5% of the largest.
    """
    codes = read_codes(latents, factors)
    names = [names[column] for column in codes.columns]
    plain = [name.lower().replace("_", "").replace(" ", "") for name in names]
    position = next(([plain.index(x), plain.index(y)] for x, y in _POSITION_NAMES if {x, y} <= {*plain}), [])
    others = [factor for factor in range(len(names)) if factor not in position]
    spread = codes.latents.std(0)
    active = sorted(np.argsort(-spread)[: min(_MOST_LATENTS, (spread >= 0.05 * spread.max()).sum())])

    width = bool(position) + len(others)
    figure = Figure(figsize=(2.1 * width + 0.4, 1.7 * len(active) + 0.5), layout="constrained")
    for latent, panels in zip(active, figure.subplots(len(active), width, squeeze=False), strict=True):
        values = codes.latents[:, latent]
        low, high = np.quantile(values, [0.001, 0.999]) + np.array([-1, 1]) * (0.1 * spread[latent] + 1e-9)
        titles = [names[factor] for factor in others]
        if position:
            means = _mean_by_class(values, *codes.factors.T[position[::-1]])
            panels[0].imshow(means, cmap="RdBu_r", vmin=low, vmax=high)
            panels[0].set(xticks=[], yticks=[])
            titles = ["position", *titles]
        for factor, axes in zip(others, panels[bool(position) :], strict=True):
            axes.plot(_mean_by_class(values, codes.factors[:, factor]), marker=".")
            axes.set(ylim=(low, high), xticks=[0, codes.factors[:, factor].max()])
        panels[0].set_ylabel(f"latent {latent}")
        for axes, title in zip(panels, titles if latent == active[0] else (), strict=False):
            axes.set_title(title, parse_math=False)
    return save_figure(figure, path)


def plot_information(latents: Any, factors: Any, names: Sequence[str], path: _Path = None) -> Figure:
    """The latent × factor matrix behind `mig`."""
    result = mig(latents, factors)
    rows, columns = result.matrix.shape
    figure = Figure(figsize=(2 + 0.8 * columns, 1.6 + min(12, 0.4 * rows)), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(result.matrix, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, label="MI over the factor's entropy")
    axes.set(ylabel="latent", title=f"MIG {result.score:.2f}", yticks=range(0, rows, 1 + rows // 32))
    axes.set_xticks(range(columns), [names[c] for c in result.factors], rotation=30, ha="right", parse_math=False)
    for (row, column), value in np.ndenumerate(result.matrix if rows <= 30 else np.empty((0, 0))):
        axes.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if value > 0.55 else "black")
    return save_figure(figure, path)


def _mean_by_class(values: np.ndarray, *classes: np.ndarray) -> np.ndarray:
    """NaN where a subset has no row."""
    shape = [each.max() + 1 for each in classes]
    cells, size = np.ravel_multi_index(classes, shape), int(np.prod(shape))
    counts = np.bincount(cells, minlength=size)
    return (np.bincount(cells, values, size) / np.where(counts, counts, np.nan)).reshape(shape)
