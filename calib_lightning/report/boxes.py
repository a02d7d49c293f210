"""Box plots over corruptions at each severity, of one run's predictors or of many runs'."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from calib_lightning.analysis import METRIC_TITLES
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.report.figures import add_legend_above
from calib_lightning.report.style import Styles

BOXES_CAPTION = (
    "Each box spans the quartiles over the {} corruptions, with the median as a line and the mean as a marker. "
    "Whiskers reach the best and the worst corruption."
)
_INCHES_A_BOX = 0.17


def severity_boxes(
    results: pd.DataFrame, styles: Styles | None = None, metrics: Sequence[str] = tuple(HEADLINE_METRICS)
) -> Figure:
    """Draw box plots over corruptions at each severity, with a row for each metric and a column for each calibrator.

    Args:
        results: Rows with a `predictor`, a `shift`, a `severity` and the `metrics`, as in results.csv but without
            attacks. Severity 0 is the clean images. Rows of several seeds are averaged first.
        styles: Each predictor's look. By default, that which goes with its name.
        metrics: The columns to draw.

    Example:
        ```python
        with figure_style():
            severity_boxes(pd.concat(map(pd.read_csv, paths)), metrics=["nll"]).savefig("boxes.pdf")
        ```
    """
    means = results.groupby(["predictor", "shift", "severity"], sort=False)[list(metrics)].mean().reset_index()
    predictors = means.loc[means["severity"] > 0, "predictor"].unique()
    styles = styles or Styles.by_name(predictors)
    groups = styles.by_calibrator(predictors)
    severities = sorted(means["severity"].unique())
    first_box = 1 if severities[0] == 0 else 0  # The clean images are one value, and get a marker alone.
    panel_inches = max(5.2, _INCHES_A_BOX * len(severities) * max(map(len, groups.values())))
    figure = Figure(figsize=(1 + panel_inches * len(groups), 0.9 + 2.3 * len(metrics)))
    grid = figure.subplots(len(metrics), len(groups), sharex=True, sharey="row", squeeze=False)
    lines: dict[str, Artist] = {}
    for column, (title, names) in zip(grid.T, groups.items(), strict=True):
        if any(map(styles.calibrator, predictors)):
            column[0].set_title(title)
        column[-1].set_xlabel("Severity")
        width = 0.8 / len(names)
        for axes, metric in zip(column, metrics, strict=True):
            for index, name in enumerate(names):
                rows = means[means["predictor"] == name]
                values = [rows.loc[rows["severity"] == severity, metric].dropna() for severity in severities]
                places = np.arange(len(severities)) + (index - (len(names) - 1) / 2) * width
                _draw_boxes(axes, styles.colour(name), values[first_box:], places[first_box:], 0.75 * width)
                look = styles.look(name) | {"linestyle": "none", "markersize": 4}
                (line,) = axes.plot(places, [at_severity.mean() for at_severity in values], **look)
                lines.setdefault(styles.base_name(name), line)
            axes.set_xticks(range(len(severities)), [f"{level:g}" if level else "clean" for level in severities])
            axes.set_xlim(-0.6, len(severities) - 0.4)
            axes.grid(True, axis="y")
    for axes, metric in zip(grid[:, 0], metrics, strict=True):
        axes.set_ylabel(METRIC_TITLES.get(metric, metric))
    add_legend_above(figure, lines)
    return figure


def _draw_boxes(axes: Axes, colour: str, values: list[pd.Series], places: np.ndarray, width: float) -> None:
    """Draw a box for each series of `values`, with whiskers at its least and greatest."""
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
