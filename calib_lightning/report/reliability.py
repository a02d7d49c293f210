"""Reliability diagrams: the classic one of accuracy, and the modified one of confidence minus accuracy."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from calib_lightning.metrics import ECE_BINS, Reliability
from calib_lightning.report.figures import add_legend_above, scale_to_font, wrap_name
from calib_lightning.report.style import Styles

MODIFIED_DIAGRAM_CAPTION = "Confidence minus accuracy in 15 bins of equal mass: above zero is overconfident."
_MOST_CONFIDENT = 1 - 1e-6  # The logit axis has no place for 1.
_CONFIDENCE_TICKS = (0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.99999)


def classic_diagram(curves: dict[str, Reliability], styles: Styles) -> Figure:
    """Draw a panel for each predictor: accuracy against confidence in equal-width bins, over the bins' counts."""
    rows = list(styles.by_calibrator(curves).values())
    columns = max(map(len, rows))
    figure = Figure(figsize=(0.6 + 2.35 * columns, 3.3 * len(rows)))
    grid = figure.add_gridspec(2 * len(rows), columns, height_ratios=[3, 1] * len(rows))
    for row, names in enumerate(rows):
        for column, name in enumerate(names):
            top = figure.add_subplot(grid[2 * row, column])
            bottom = figure.add_subplot(grid[2 * row + 1, column])
            _draw_accuracy(top, name, curves[name], styles)
            _draw_counts(bottom, curves[name], styles.colour(name))
            if column == 0:
                top.set_ylabel("Accuracy")
                bottom.set_ylabel("Images")
    return figure


def modified_diagram(panels: dict[str, dict[str, Reliability]], styles: Styles, columns: int = 2) -> Figure:
    """Draw confidence minus accuracy against confidence, in equal-mass bins: above zero is overconfident.

    `panels` has the curves by the panel's title, then by predictor.
    """
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(0.6 + min(5, 11 / columns) * columns, 0.6 + 2.8 * rows))
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    lines: dict[str, Artist] = {}
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=False):
        axes.axhline(0, color="#999999", linewidth=0.8)
        for name, curve in curves.items():
            x = np.minimum(curve.confidence, _MOST_CONFIDENT)
            (line,) = axes.plot(x, curve.confidence - curve.accuracy, **styles.look(name))
            lines.setdefault(styles.base_name(name), line)
        axes.set(title=title, xscale="logit")
        axes.grid(True)
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    all_curves = [curve for curves in panels.values() for curve in curves.values()]
    _set_confidence_axis(grid[0, 0], all_curves, narrow=columns > 2)
    figure.supxlabel("Confidence (logit scale)", fontsize=scale_to_font(9))
    figure.supylabel("Confidence − accuracy", fontsize=scale_to_font(9))
    add_legend_above(figure, lines)
    return figure


def modified_diagram_by_calibrator(curves: dict[str, Reliability], styles: Styles) -> Figure:
    """Draw the modified diagram of these predictors, with a panel for each calibrator."""
    panels = {title: {name: curves[name] for name in names} for title, names in styles.by_calibrator(curves).items()}
    return modified_diagram(panels, styles)


def _describe_overconfidence(curve: Reliability) -> str:
    """Return the gap between mean confidence and accuracy in words, such as "overconfident by 0.031"."""
    gap = curve.overconfidence
    digits = 2 if abs(gap) >= 0.1 else 3
    return f"{'over' if gap > 0 else 'under'}confident by {abs(gap):.{digits}f}"


def _bin_centres(curve: Reliability) -> np.ndarray:
    """Return the centre of the equal-width bin that each of the curve's mean confidences lies in."""
    return (np.ceil(curve.confidence * ECE_BINS - 1e-9) - 0.5) / ECE_BINS


def _draw_accuracy(axes: Axes, name: str, curve: Reliability, styles: Styles) -> None:
    """Draw each bin's accuracy with its interval, over the diagonal of perfect calibration."""
    axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.8)
    axes.bar(
        _bin_centres(curve), curve.high - curve.low, 1 / ECE_BINS, curve.low, color=styles.colour(name), alpha=0.17
    )
    axes.plot(curve.confidence, curve.accuracy, clip_on=False, **styles.look(name))
    axes.set(xlim=(0, 1), ylim=(0, 1), xticklabels=[])
    axes.set_title(
        f"{wrap_name(name, 30)}\n{_describe_overconfidence(curve)}, n = {curve.count.sum():,}",
        fontsize=scale_to_font(8.5),
        pad=9,
    )


def _draw_counts(axes: Axes, curve: Reliability, colour: str) -> None:
    """Draw the number of images in each bin, on a log scale since the last bin often holds nearly all."""
    bars = axes.bar(_bin_centres(curve), curve.count, 0.9 / ECE_BINS, color=colour, alpha=0.6, log=True)
    axes.bar_label(bars, [f"{count:,}" for count in curve.count], fontsize=scale_to_font(6), rotation=90, padding=1.5)
    axes.set(xlim=(0, 1), ylim=(0.5, 20 * curve.count.sum() ** 1.4), xlabel="Confidence")
    axes.yaxis.set_major_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())


def _set_confidence_axis(axes: Axes, curves: Iterable[Reliability], narrow: bool) -> None:
    """Fit the limits and ticks of the logit axis to the curves. A `narrow` panel gets fewer ticks."""
    confidences = np.minimum(np.concatenate([curve.confidence for curve in curves]), _MOST_CONFIDENT)
    low = min(confidences.min() * 0.8, 0.5)
    high = max(1 - (1 - confidences.max()) * 0.7, 0.9)
    ticks = [tick for tick in _CONFIDENCE_TICKS if low <= tick <= high]
    if narrow and len(ticks) > 4:
        ticks = [tick for tick in ticks if tick in (0.5, 0.99, 0.9999)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(low, high)
