"""The page of `task=monitor`."""

from typing import cast

import numpy as np
from matplotlib.figure import Figure

from calib_lightning.analysis import DriftTest, Monitored
from calib_lightning.base import OutputFolder
from calib_lightning.report.figures import Gallery, figure_style, font, legend_above, wrap
from calib_lightning.report.page import Section, Sheet, Thumbnail, render
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table

_NOW, _BEFORE = "#0072B2", "#999999"
_MOST_CLASSES = 20
_ESTIMATORS = {"adapted": "Adapted predictor", "cot": "Optimal transport", "atc": "Thresholded confidence"}
_ESTIMATE = (
    "The estimate is the median of the three. Its interval allows for chance, and widens as they disagree and as "
    "confidence falls. After a shift it is never above the accuracy in validation, which is the dashed line."
)
_STRANGEST = "By their novelty, with the predictor's answers. Look for new classes, another camera, or damage."
_TESTS = (
    "Each p-value is multiplied by the number of tests. The second is against the bundle's own images in the estimated "
    "class shares, so it is small only if the images themselves have changed. "
    "With no change, half of the images are above the median."
)


def render_monitor_page(
    found: Monitored,
    thumbnails: list[bytes | None],
    next_step: tuple[str, str],
    out: OutputFolder,
    settings: ReportSettings,
    config: str,
) -> str:
    """`thumbnails` are JPEG files of the strangest images."""
    gallery = Gallery(out, settings)
    with figure_style(settings.style):
        estimate = gallery.draw("estimate", lambda: _estimate_figure(found), _ESTIMATE) if found.estimators else []
        caption = f"The {_MOST_CLASSES} classes that have changed most. " * (len(found.class_shares) > _MOST_CLASSES)
        shares = gallery.draw("class_shares", lambda: _shares_figure(found), caption + "monitor.json has every class.")
        gallery.finish()
    tests = {name.capitalize(): _test_cells(test) for name, test in found.tests.items()}
    sections = [
        Section("The strangest images", sheets=[Sheet("", _STRANGEST, _sheet(found, thumbnails))]),
        Section("Class shares", pictures=shares),
        Section(
            "Drift tests", [Table("", _TESTS, ["Test", "p-value", "Beyond class shares", "Above the median"], tests)]
        ),
    ]
    sampled = f" The tests and estimates use a random {found.sampled:,} of them." * (found.sampled < found.images)
    return render(
        Styles({}),
        out.path,
        title=f"Monitoring {found.predictor}",
        subtitle=f"{found.images:,} unlabelled images.{sampled}",
        summary=found.sentences,
        next_step=next_step,
        figures=estimate,
        warnings=[],
        sections=sections,
        all_open=True,
        config=config,
    )


def _sheet(found: Monitored, thumbnails: list[bytes | None]) -> list[Thumbnail]:
    return [
        Thumbnail(content, f"{each.label}, {each.confidence:.0%} sure" + ", unknown" * bool(each.unknown), each.path)
        for each, content in zip(found.strangest, thumbnails, strict=True)
    ]


def _test_cells(test: DriftTest) -> list[Cell]:
    p_values = (
        "" if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}" for p in (test.p_value, test.beyond_class_shares)
    )
    return [*map(Cell, p_values), Cell("" if test.above_median is None else f"{test.above_median:.0%}")]


def _estimate_figure(found: Monitored) -> Figure:
    low, accuracy, high = (
        cast(float, each)
        for each in (found.estimated_accuracy_low, found.estimated_accuracy, found.estimated_accuracy_high)
    )
    axes = (figure := Figure(figsize=(5.2, 2.2))).subplots()
    axes.axvline(found.reference_accuracy, color=_BEFORE, linestyle="--", linewidth=1)
    axes.hlines(0, low, high, _NOW, linewidth=2)
    axes.plot(accuracy, 0, "o", color=_NOW, markersize=7)
    axes.plot([found.estimators[name] for name in _ESTIMATORS], [1, 2, 3], "o", color=_NOW, markerfacecolor="white")
    axes.set_yticks(range(4), ["Estimate", *_ESTIMATORS.values()])
    axes.set(ylim=(3.5, -0.5), xlabel="Accuracy")
    axes.grid(True, axis="x")
    return figure


def _shares_figure(found: Monitored) -> Figure:
    now, before = found.class_shares, found.reference_class_shares
    most = set(sorted(now, key=lambda name: -abs(now[name] - before[name]))[:_MOST_CLASSES])
    labels = [wrap(name) for name in now if name in most]
    rows, lines = np.arange(len(labels)), 1 + max(label.count("\n") for label in labels)
    axes = (figure := Figure(figsize=(7, 1.1 + (0.15 + font(0.15) * lines) * len(labels)))).subplots()
    bars = {
        title: axes.barh(rows + offset, [shares[name] for name in now if name in most], 0.38, color=colour)[0]
        for title, shares, offset, colour in (
            ("In validation", before, -0.2, _BEFORE),
            ("Now, estimated", now, 0.2, _NOW),
        )
    }
    axes.set_yticks(rows, labels)
    axes.set(ylim=(len(labels) - 0.4, -0.6), xlabel="Share of the images")
    axes.grid(True, axis="x")
    legend_above(figure, bars)
    return figure
