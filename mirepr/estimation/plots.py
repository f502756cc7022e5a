"""A picture of a ranking of columns."""

import os

import pandas as pd
from matplotlib.figure import Figure

from mirepr.evaluation.plots import save_figure
from mirepr.files import printable

_MOST_ROWS, _LONGEST_NAME, _LEVEL = 30, 40, 0.05


def plot_ranking(ranking: pd.DataFrame, path: str | os.PathLike[str] | None = None) -> Figure:
    """Draw the first 30 estimates of `rank_columns`, each with its interval.

    Args:
        ranking: What `rank_columns` returned.
        path: Where to save the picture, in the format of its suffix, if anywhere.
    """
    shown = ranking.dropna(subset="mi").head(_MOST_ROWS).reset_index(names="name")
    figure = Figure(figsize=(7, 1.7 + 0.28 * len(shown)), layout="constrained")
    axes = figure.subplots()
    right = 1.05 * max(0.01, shown["high"].where(shown["high"] < float("inf"), 1.2 * shown["mi"]).max())
    for is_found, rows in reversed(list(shown.groupby(shown["corrected_p"] < _LEVEL))):
        colour, label = ("C0", f"corrected p < {_LEVEL}") if is_found else ("0.6", "may be chance")
        axes.hlines(rows.index, rows["low"], rows["high"].clip(upper=right), colour)
        axes.plot(rows["mi"], rows.index, "o", color=colour, label=label, clip_on=False)
    axes.set_yticks(shown.index, [_short(name) for name in shown["name"]], parse_math=False)
    units = ranking.attrs.get("units", "nats")
    axes.set(
        xlim=(0, right), ylim=(len(shown) - 0.4, -0.6), xlabel=f"mutual information in {units}, with 95% intervals"
    )
    axes.grid(axis="x", alpha=0.3)
    part = f": the first {len(shown)} of {len(ranking):,}" if len(shown) < len(ranking) else ""
    axes.set_title(
        f"What each column tells of {_short(ranking.attrs.get('target', 'the target'))}{part}", parse_math=False
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return save_figure(figure, path)


def _short(name: object) -> str:
    text = printable(str(name))
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
