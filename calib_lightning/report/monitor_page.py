"""The page of `task=monitor`."""

from typing import cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from calib_lightning.analysis import DriftTest, Monitored, StreamState
from calib_lightning.base import OutputFolder
from calib_lightning.report.figures import Gallery, add_legend_above, figure_style, scale_to_font, wrap_name
from calib_lightning.report.page import Section, Sheet, Thumbnail, render_page
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table

_CURRENT_COLOUR = "#0072B2"
_REFERENCE_COLOUR = "#999999"
_LABELS_COLOUR = "#009E73"
_ALARM_COLOUR = "#D55E00"
_EVIDENCE_RANGE = -3, 9  # Of its logarithm. The figure draws what lies beyond at the nearer end.
_MOST_CLASSES = 20  # The most classes in the figure of class shares.
_ESTIMATOR_TITLES = {"adapted": "Adapted predictor", "cot": "Optimal transport", "atc": "Thresholded confidence"}
_ESTIMATE_CAPTION = (
    "The estimate is the median of the three. Its interval allows for chance, and widens as they disagree and as "
    "confidence falls. After a shift it is never above the accuracy in validation, which is the dashed line."
)
_HISTORY_CAPTION = (
    "The dashed lines are the accuracy in validation, the share that is unknown with no shift, and the evidence that "
    "raises the stream's alarm. A batch has no blue point if its accuracy could not be estimated. "
    "history.csv has the numbers."
)
_STRANGEST_CAPTION = "By their novelty, with the predictor's answers. Look for new classes, another camera, or damage."
_DRIFT_CAPTION = (
    "Each p-value is multiplied by the number of tests. The second is against the bundle's own images in the estimated "
    "class shares, so it is small only if the images themselves have changed. "
    "With no change, half of the images are above the median."
)


def render_monitor_page(
    monitored: Monitored,
    history: pd.DataFrame,
    thumbnails: list[bytes | None],
    next_step: tuple[str, str],
    out: OutputFolder,
    settings: ReportSettings,
    config: str,
) -> str:
    """Save the figures in `out`, and return the page's HTML.

    `history` is the table of history.csv, and `thumbnails` are JPEG files of the strangest images.
    """
    gallery = Gallery(out, settings)
    with figure_style(settings.style):
        estimate = []
        if monitored.estimators:
            estimate = gallery.draw("estimate", lambda: _estimate_figure(monitored), _ESTIMATE_CAPTION)
        caption = "monitor.json has every class."
        if len(monitored.class_shares) > _MOST_CLASSES:
            caption = f"The {_MOST_CLASSES} classes that have changed most. {caption}"
        shares = gallery.draw("class_shares", lambda: _shares_figure(monitored), caption)
        over_time = []
        if (stream := monitored.stream) and stream.batches > 1:
            over_time = gallery.draw("history", lambda: _history_figure(history, monitored, stream), _HISTORY_CAPTION)
        gallery.finish()
    tests = {name.capitalize(): _drift_cells(test) for name, test in monitored.tests.items()}
    header = ["Test", "p-value", "Beyond class shares", "Above the median"]
    strangest = Sheet("", _STRANGEST_CAPTION, _caption_thumbnails(monitored, thumbnails))
    sections = [
        Section("Over time", pictures=over_time),
        Section("The strangest images", sheets=[strangest]),
        Section("Class shares", pictures=shares),
        Section("Drift tests", [Table("", _DRIFT_CAPTION, header, tests)]),
    ]
    subtitle = f"{monitored.images:,} unlabelled images."
    if monitored.sampled < monitored.images:
        subtitle += f" The tests and estimates use a random {monitored.sampled:,} of them."
    return render_page(
        Styles({}),
        out.path,
        title=f"Monitoring {monitored.predictor}",
        subtitle=subtitle,
        summary=monitored.sentences,
        next_step=next_step,
        figures=estimate,
        warnings=[],
        sections=sections,
        all_open=True,
        config=config,
    )


def _caption_thumbnails(monitored: Monitored, thumbnails: list[bytes | None]) -> list[Thumbnail]:
    """Pair the JPEG file of each of the strangest images with the predictor's answer and the image's path."""
    captioned = []
    for image, jpeg in zip(monitored.strangest, thumbnails, strict=True):
        answer = f"{image.label}, {image.confidence:.0%} sure"
        if image.unknown:
            answer += ", unknown"
        captioned.append(Thumbnail(jpeg, answer, image.path))
    return captioned


def _drift_cells(test: DriftTest) -> list[Cell]:
    """Return a drift test's row of the table: its two p-values, and the share of images above the median."""
    above_median = "" if test.above_median is None else f"{test.above_median:.0%}"
    return [Cell(_format_p_value(test.p_value)), Cell(_format_p_value(test.beyond_class_shares)), Cell(above_median)]


def _format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _estimate_figure(monitored: Monitored) -> Figure:
    """Draw the estimated accuracy with its interval, above the three estimators that it is the median of."""
    accuracy = cast(float, monitored.estimated_accuracy)
    low = cast(float, monitored.estimated_accuracy_low)
    high = cast(float, monitored.estimated_accuracy_high)
    figure = Figure(figsize=(5.2, 2.2))
    axes = figure.subplots()
    axes.axvline(monitored.reference_accuracy, color=_REFERENCE_COLOUR, linestyle="--", linewidth=1)
    axes.hlines(0, low, high, _CURRENT_COLOUR, linewidth=2)
    axes.plot(accuracy, 0, "o", color=_CURRENT_COLOUR, markersize=7)
    axes.plot(
        [monitored.estimators[name] for name in _ESTIMATOR_TITLES],
        [1, 2, 3],
        "o",
        color=_CURRENT_COLOUR,
        markerfacecolor="white",
    )
    axes.set_yticks(range(4), ["Estimate", *_ESTIMATOR_TITLES.values()])
    axes.set(ylim=(3.5, -0.5), xlabel="Accuracy")
    axes.grid(True, axis="x")
    return figure


def _history_figure(history: pd.DataFrame, monitored: Monitored, stream: StreamState) -> Figure:
    """Draw each batch's accuracy, its share of unknown images, and the evidence of a shift up to it."""
    figure = Figure(figsize=(7, 5.6))
    accuracy, unknown, evidence = figure.subplots(3, sharex=True, height_ratios=(3, 2, 2))
    numbers = history["number"].to_numpy()

    def draw_accuracy(column: str, offset: float, style: str, colour: str) -> Line2D:
        middle, low, high = history[[column, f"{column}_low", f"{column}_high"]].to_numpy(float).T
        accuracy.vlines(numbers + offset, low, high, colour, linewidth=1)
        return accuracy.plot(numbers + offset, middle, style, color=colour)[0]

    legend = {"Estimated": draw_accuracy("estimated_accuracy", 0, "o", _CURRENT_COLOUR)}
    if history["labels"].notna().any():
        legend["By labels"] = draw_accuracy("labelled_accuracy", 0.15, "s", _LABELS_COLOUR)
    unknown.plot(numbers, history["unknown_share"].to_numpy(float), "o-", color=_CURRENT_COLOUR)
    log_evidence = history["log10_evidence"].clip(*_EVIDENCE_RANGE).to_numpy()
    evidence.plot(numbers, log_evidence, "o-", color=_CURRENT_COLOUR)
    if (drifted := history["drift"].to_numpy(bool)).any():
        (legend["Drift"],) = evidence.plot(numbers[drifted], log_evidence[drifted], "o", color=_ALARM_COLOUR)
    levels = {accuracy: monitored.reference_accuracy, unknown: monitored.unknown_rate, evidence: stream.log10_threshold}
    for axes, level in levels.items():
        axes.axhline(level, color=_REFERENCE_COLOUR, linestyle="--", linewidth=1)
        axes.grid(True, axis="y")
        if stream.alarm_batch:
            legend["Stream alarm"] = axes.axvline(stream.alarm_batch, color=_ALARM_COLOUR, linewidth=1, zorder=1)
    accuracy.set(ylabel="Accuracy")
    unknown.set(ylabel="Unknown", ylim=(0, None))
    for axes in (accuracy, unknown):
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    evidence.set(xlabel="Batch", ylabel="Evidence, log10")
    lowest, highest = _EVIDENCE_RANGE
    evidence.set_yticks([lowest, 0, 3, 6, highest], [f"≤ {lowest}", "0", "3", "6", f"≥ {highest}"])
    evidence.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend_above(figure, legend)
    return figure


def _shares_figure(monitored: Monitored) -> Figure:
    """Draw the class shares in validation beside those estimated now, for the classes that have changed most."""
    now, before = monitored.class_shares, monitored.reference_class_shares
    most_changed = set(sorted(now, key=lambda name: -abs(now[name] - before[name]))[:_MOST_CLASSES])
    classes = [name for name in now if name in most_changed]
    labels = [wrap_name(name) for name in classes]
    label_lines = 1 + max(label.count("\n") for label in labels)
    figure = Figure(figsize=(7, 1.1 + (0.15 + scale_to_font(0.15) * label_lines) * len(labels)))
    axes = figure.subplots()
    rows = np.arange(len(labels))
    bars_before = axes.barh(rows - 0.2, [before[name] for name in classes], 0.38, color=_REFERENCE_COLOUR)
    bars_now = axes.barh(rows + 0.2, [now[name] for name in classes], 0.38, color=_CURRENT_COLOUR)
    axes.set_yticks(rows, labels)
    axes.set(ylim=(len(labels) - 0.4, -0.6), xlabel="Share of the images")
    axes.grid(True, axis="x")
    add_legend_above(figure, {"In validation": bars_before[0], "Now, estimated": bars_now[0]})
    return figure
