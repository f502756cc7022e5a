"""Pictures that show at a glance what an encoder was given, and what it learned."""

from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from mirepr.arrays import unit_rows
from mirepr.data.images.collection import Split
from mirepr.data.images.views import ViewBatches
from mirepr.data.keys import UNLABELLED
from mirepr.evaluation.plots import plot_image_grid, save_figure
from mirepr.files import printable

PICTURE_FILES = ("views.png", "neighbours.png", "map.png")

_EXAMPLES = 8
_NEIGHBOURS = 9
_THUMBNAIL_SIDE = 96
_MOST_MAPPED = 1000
_MOST_COLOURED_CLASSES = 20


def draw_views(images: Split, batches: ViewBatches, path: Path) -> None:
    views, rows = next(iter(batches.epoch(0)))
    originals = _thumbnails(images, rows[:_EXAMPLES])
    shown = views.unflatten(0, (batches.views, -1))[:8, :_EXAMPLES].cpu()
    columns = [originals, *(torch.nn.functional.interpolate(view, _THUMBNAIL_SIDE) for view in shown)]
    plot_image_grid(torch.stack(columns, dim=1), "Each image, then the views of it that the model sees", path)


def draw_neighbours(images: Split, features: np.ndarray, path: Path) -> None:
    directions = unit_rows(features)
    queries = np.random.default_rng(0).permutation(len(images))[:_EXAMPLES]
    cosines = directions[queries] @ directions.T
    cosines[np.arange(len(queries)), queries] = np.inf  # each row starts with its own image
    rows = np.argsort(-cosines, axis=1)[:, : _NEIGHBOURS + 1]
    plot_image_grid(
        _thumbnails(images, rows.ravel()).unflatten(0, rows.shape), "Each image, then its nearest neighbours", path
    )


def draw_map(images: Split, features: np.ndarray, classes: list[str], path: Path) -> None:
    rows = np.random.default_rng(0).permutation(len(images))[:_MOST_MAPPED]
    (x, y), labels = _in_two_dimensions(unit_rows(features[rows])).T, images.labels[rows]
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    axes.set(title=f"The features of {len(rows):,} images, by t-SNE", xticks=[], yticks=[])
    known = np.setdiff1d(labels, [UNLABELLED])
    palette = colormaps["tab10" if len(known) <= 10 else "tab20"]
    axes.scatter(x[labels == UNLABELLED], y[labels == UNLABELLED], s=10, color="gray")
    dots = [
        axes.scatter(x[labels == label], y[labels == label], s=10, color=palette(place % palette.N))
        for place, label in enumerate(known)
    ]
    if 1 < len(known) <= _MOST_COLOURED_CLASSES:
        legend = figure.legend(dots, [printable(classes[label])[:30] for label in known], loc="outside right upper")
        for text in legend.get_texts():
            text.set_parse_math(False)
    save_figure(figure, path)


def _in_two_dimensions(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE

    if len(features) < 4 or features.shape[1] < 2 or not np.ptp(features, axis=0).any():
        return np.pad(features, ((0, 0), (0, 1)))[:, :2]
    method = "exact" if len(features) < 200 else "barnes_hut"
    layout = TSNE(perplexity=min(30, len(features) / 4), max_iter=400, method=method, angle=0.8, random_state=0)
    return layout.fit_transform(features)


def _thumbnails(images: Split, rows: np.ndarray) -> Tensor:
    return torch.cat(list(images.select(rows).batches(_THUMBNAIL_SIDE, len(rows), workers=0)))
