"""The headline metrics side by side, with their intervals."""

import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.report.drawing import rows_figure
from calib_lightning.report.labels import TITLES
from calib_lightning.report.style import Styles

_SHOWN = {"accuracy": "higher", "nll": "lower", "ece": "lower", "brier": "lower"}


def interval_figure(rows: pd.DataFrame, styles: Styles) -> Figure:
    """`rows` has one row of results for each predictor, which is its index."""
    shown = {metric: better for metric, better in _SHOWN.items() if rows[metric].notna().any()}
    figure, grid = rows_figure(rows.index, len(shown))
    for axes, (metric, better) in zip(grid, shown.items(), strict=True):
        for place, (name, row) in enumerate(rows.iterrows()):
            if f"{metric}_low" in row:
                axes.hlines(place, row[f"{metric}_low"], row[f"{metric}_high"], styles.colour(name), linewidth=1.2)
            axes.plot(row[metric], place, **styles.look(name))
        axes.set_title(f"{TITLES[metric]}\n({better} is better)")
    return figure
