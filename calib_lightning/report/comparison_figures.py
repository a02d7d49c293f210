"""A comparison's figures: differences from the baseline, curves over severity or budget, and box plots."""

from collections.abc import Sized
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import (
    METRIC_TITLES,
    ArmGroup,
    ArmScores,
    Suite,
    compare_arms,
    compared_metric,
    summarise_seeds,
)
from calib_lightning.metrics import mean_with_error
from calib_lightning.report.boxes import severity_boxes
from calib_lightning.report.comparison_tables import better_of, measured_metrics
from calib_lightning.report.figures import make_rows_figure, scale_to_font, wrap_name
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.style import Styles

_MOST_CURVES = 16  # The most curves or boxes in one panel. More are a search, which the tables show better.
_BETTER_SIDES = {"higher": "\n(right is better)", "lower": "\n(left is better)", None: ""}


def differences_figure(group: ArmGroup, suite: Suite, styles: Styles, settings: ReportSettings) -> Figure | None:
    """Draw each arm's difference from its baseline, with its interval. Return None if no arm has a difference."""
    scores = suite.mean()
    differences = {}
    for arm in group.arms:
        if arm in scores and (difference := compare_arms(scores, arm, group.baseline(arm))):
            differences[arm] = difference
    metrics = {
        metric: index
        for index, metric in enumerate(suite.first_test.metrics)
        if any(np.isfinite(difference.mean[index]) for difference in differences.values())
    }
    if not metrics:
        return None
    labels = [arm.label + (" (one seed)" if difference.seeds == 1 else "") for arm, difference in differences.items()]
    figure, grid = make_rows_figure(labels, len(metrics))
    figure.set_figwidth(_figure_width(metrics))
    for axes, (metric, index) in zip(grid, metrics.items(), strict=True):
        axes.axvline(0, color="#888888", linewidth=0.8)
        for place, (arm, difference) in enumerate(differences.items()):
            mean, margin = difference.mean[index], np.nan_to_num(difference.margin[index])
            linestyle: Literal["dotted", "solid"] = "dotted" if difference.seeds == 1 else "solid"
            axes.hlines(place, mean - margin, mean + margin, styles.colour(arm.label), linestyle, linewidth=1.2)
            axes.plot(mean, place, **styles.look(arm.label))
        axes.set_title(METRIC_TITLES.get(metric, metric) + _BETTER_SIDES[better_of(metric, settings)])
    return figure


def level_curves_figure(suite: Suite, clean: ArmScores | None, styles: Styles) -> Figure | None:
    """Draw each metric against severity or budget, in its 95% band. Return None if a panel would have too many curves.

    All arms share the panels, with a row of them for each calibrator. Any `clean` scores are drawn at level 0.
    """
    scores_by_level = ({0.0: clean} if clean else {}) | {level: suite.mean(level) for level in suite.levels}
    scores = suite.mean()
    metrics = measured_metrics(scores, suite.first_test.metrics)
    arms = {arm.label: arm for arm in scores}
    rows = styles.by_calibrator(arms)
    if not metrics or max(map(len, rows.values())) > _MOST_CURVES:
        return None
    are_uneven = len(set(map(len, scores.values()))) > 1
    names = {label: f"{label}, seeds: {len(scores[arm])}" if are_uneven else label for label, arm in arms.items()}
    legends = {title: [wrap_name(names[label]) for label in labels] for title, labels in rows.items()}
    heights = [max(2.6, scale_to_font(0.17) * ("\n".join(legend).count("\n") + 4)) for legend in legends.values()]
    levels = list(scores_by_level)
    level_labels = [suite.level_label(level) if level else "clean" for level in levels]
    figure = Figure(figsize=(_figure_width(metrics), 0.2 + sum(heights)))
    grid = figure.subplots(len(rows), len(metrics), squeeze=False, sharey="col", height_ratios=heights)
    for row, (title, labels) in zip(grid, rows.items(), strict=True):
        for label in labels:
            points = [
                mean_with_error(list(at_level[arms[label]].values()), scores.groups)
                for at_level in scores_by_level.values()
            ]
            means = np.stack([point.mean for point in points], axis=1)  # [metrics, levels]
            margins = np.stack([point.margin for point in points], axis=1)
            style = styles.look(label)
            for axes, (metric, index) in zip(row, metrics.items(), strict=True):
                band = np.clip([means[index] - margins[index], means[index] + margins[index]], *_range_of(metric))
                axes.plot(levels, means[index], **style)
                axes.fill_between(levels, *band, color=style["color"], alpha=0.12, lw=0)
        for axes, metric in zip(row, metrics, strict=True):
            axes.set_xticks(levels, level_labels, rotation=90 if suite.kind == "attacked" else 0)
            axes.set(
                ylabel=METRIC_TITLES.get(metric, metric), xlabel="Budget" if suite.kind == "attacked" else "Severity"
            )
            axes.grid(True)
        row[0].set_title(title, loc="left")
        row[-1].legend(
            row[-1].lines, legends[title], loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=scale_to_font(8)
        )
    return figure


def boxes_figure(suite: Suite, clean: ArmScores | None, styles: Styles) -> Figure | None:
    """Draw box plots over the corruptions of each arm's means over seeds. Return None if there would be too many."""
    scores = suite.mean()
    metrics = measured_metrics(scores, suite.first_test.metrics)
    if not metrics or max(map(len, styles.by_calibrator(arm.label for arm in scores).values())) > _MOST_CURVES:
        return None
    by_condition = {(test.condition.shift, test.condition.severity): suite.tests[test] for test in suite.tests}
    if clean:
        by_condition["clean", 0] = clean
    rows = []
    for (shift, severity), condition_scores in by_condition.items():
        for arm, seeds in condition_scores.items():
            means, _ = summarise_seeds(seeds)
            place = {"predictor": arm.label, "shift": shift, "severity": severity}
            rows.append(place | {metric: means[index] for metric, index in metrics.items()})
    return severity_boxes(pd.DataFrame(rows), styles, list(metrics))


def _figure_width(metrics: Sized) -> float:
    """Return the inches that a panel for each metric takes, with the arms' names beside them."""
    return 3.5 + 2.5 * len(metrics)


def _range_of(metric: str) -> tuple[float, float]:
    """Return the least and the most that a metric can be. Of a user's own, nothing is known."""
    known = compared_metric(metric)
    if known.is_share:
        return 0, 1
    return (0 if known.better else -np.inf), np.inf
