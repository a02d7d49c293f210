"""The headline metrics side by side, with their intervals."""

import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.report.style import TITLES, colour, look

_SHOWN = {"accuracy": "higher", "nll": "lower", "ece": "lower", "brier": "lower"}


def interval_figure(rows: pd.DataFrame) -> Figure:
    """`rows` has one row of results for each predictor, which is its index."""
    figure = Figure(figsize=(11, 0.9 + 0.26 * len(rows)))
    shown = {metric: better for metric, better in _SHOWN.items() if rows[metric].notna().any()}
    grid = figure.subplots(1, len(shown), sharey=True)
    for axes, (metric, better) in zip(grid, shown.items(), strict=True):
        for place, (name, row) in enumerate(rows.iterrows()):
            if f"{metric}_low" in row:
                axes.hlines(place, row[f"{metric}_low"], row[f"{metric}_high"], colour(name), linewidth=1.2)
            axes.plot(row[metric], place, **look(name))
        axes.set_title(f"{TITLES[metric]} ({better} is better)")
        axes.locator_params(axis="x", nbins=4)
        axes.grid(True)
    grid[0].set_yticks(range(len(rows)), rows.index)
    grid[0].set_ylim(len(rows) - 0.4, -0.6)
    return figure
