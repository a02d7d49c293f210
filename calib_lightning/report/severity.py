"""Box plots of each metric over the kinds of corruption, at each severity."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.drawing import legend_above
from calib_lightning.report.labels import TITLES
from calib_lightning.report.style import Styles


def severity_boxes(corrupted: pd.DataFrame, clean: pd.DataFrame, styles: Styles) -> Figure:
    """A row for each metric and a column for each calibrator. `clean` is indexed by predictor."""
    groups = styles.by_calibrator(corrupted["predictor"].unique())
    severities = sorted(corrupted["severity"].unique())
    figure = Figure(figsize=(1 + 5.2 * len(groups), 7.8))
    grid = figure.subplots(len(HEADLINE), len(groups), sharex=True, sharey="row", squeeze=False)
    lines: dict[str, Artist] = {}
    for column, (title, names) in zip(grid.T, groups.items(), strict=True):
        column[0].set_title(title)
        column[-1].set_xlabel("Severity")
        width = 0.8 / len(names)
        for axes, metric in zip(column, HEADLINE, strict=True):
            for index, name in enumerate(names):
                rows = corrupted[corrupted["predictor"] == name]
                values = [rows.loc[rows["severity"] == severity, metric].to_numpy() for severity in severities]
                places = np.arange(len(severities) + 1) + (index - (len(names) - 1) / 2) * width
                _draw_boxes(axes, styles.colour(name), values, places[1:], 0.75 * width)
                points = [clean[metric].get(name, np.nan), *(np.mean(each) for each in values)]
                (line,) = axes.plot(places, points, **styles.look(name) | {"linestyle": "none", "markersize": 4})
                lines.setdefault(styles.base_name(name), line)
            axes.set_xticks(range(len(severities) + 1), ["clean", *map(str, severities)])
            axes.set_xlim(-0.6, len(severities) + 0.6)
            axes.grid(True, axis="y")
    for axes, metric in zip(grid[:, 0], HEADLINE, strict=True):
        axes.set_ylabel(TITLES[metric])
    legend_above(figure, lines)
    return figure


def _draw_boxes(axes: Axes, colour: str, values: list[np.ndarray], places: np.ndarray, width: float) -> None:
    line = {"color": colour, "linewidth": 0.9}
    axes.boxplot(
        values,
        positions=places,
        widths=width,
        whis=(0, 100),
        patch_artist=True,
        manage_ticks=False,
        showfliers=False,
        boxprops={"facecolor": to_rgba(colour, 0.2), "edgecolor": colour, "linewidth": 0.9},
        medianprops=line | {"linewidth": 1.5},
        whiskerprops=line,
        capprops=line,
    )
