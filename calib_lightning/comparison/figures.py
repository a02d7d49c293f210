"""A comparison's figures."""

from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from calib_lightning.comparison.arms import Arm, Group
from calib_lightning.comparison.scores import Scores
from calib_lightning.comparison.statistics import over_seeds, paired
from calib_lightning.comparison.suites import Suite
from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.style import TITLES, by_calibrator, colour, look

_ROWS_OF_CURVES = 8  # More are a search, which the tables show better.


def differences_figure(group: Group, scores: Scores) -> Figure | None:
    found = {arm: each for arm in group.arms if arm in scores and (each := paired(scores, arm, group.baseline(arm)))}
    if not found:
        return None
    figure = Figure(figsize=(11, 0.9 + 0.26 * len(found)))
    grid = figure.subplots(1, len(HEADLINE), sharey=True)
    for index, (axes, metric) in enumerate(zip(grid, HEADLINE, strict=True)):
        axes.axvline(0, color="#888888", linewidth=0.8)
        for place, (arm, each) in enumerate(found.items()):
            mean, margin = each.mean[index], np.nan_to_num(each.margin[index])
            axes.hlines(place, mean - margin, mean + margin, colour(arm.predictor), linewidth=1.2)
            axes.plot(mean, place, **look(arm.predictor))
        axes.set_title(f"{TITLES[metric]} ({'right' if metric == 'accuracy' else 'left'} is better)")
        axes.locator_params(axis="x", nbins=4)
        axes.grid(True)
    grid[0].set_yticks(range(len(found)), [arm.label for arm in found])
    grid[0].set_ylim(len(found) - 0.4, -0.6)
    return figure


def curves_figure(suite: Suite, clean: Scores) -> Figure | None:
    """Against severity or budget. There is a row for each recipe and calibrator, so that few lines share a panel."""
    points = [clean, *map(suite.mean, suite.levels)]
    rows: dict[str, list[Arm]] = {}
    for arm in points[1]:
        (calibrator,) = by_calibrator([arm.predictor])
        rows.setdefault("; ".join(filter(None, (arm.recipe_label, calibrator))), []).append(arm)
    if len(rows) > _ROWS_OF_CURVES:
        return None
    figure, levels = Figure(figsize=(11, 0.2 + 2.6 * len(rows))), [0, *suite.levels]
    grid = figure.subplots(len(rows), len(HEADLINE), squeeze=False, sharey="col")
    for row, (title, arms) in zip(grid, rows.items(), strict=True):
        for arm, marker in zip(arms, cycle("os^Dv<>ph"), strict=False):
            means, deviations = np.stack([over_seeds(scores[arm]) for scores in points]).transpose(1, 2, 0)
            style = look(arm.predictor) | ({"marker": marker} if arm.settings_label else {})
            for axes, mean, deviation in zip(row, means, deviations, strict=True):
                axes.plot(levels, mean, label=f"{arm.predictor} {arm.settings_label}".strip(), **style)
                axes.fill_between(levels, mean - deviation, mean + deviation, color=style["color"], alpha=0.12, lw=0)
        for axes, metric in zip(row, HEADLINE, strict=True):
            axes.set_xticks(
                levels, ["clean", *map(suite.level_label, suite.levels)], rotation=90 * (suite.kind == "attacked")
            )
            axes.set(ylabel=TITLES[metric], xlabel="Budget" if suite.kind == "attacked" else "Severity")
            axes.grid(True)
        row[0].set_title(title, loc="left")
        row[-1].legend(loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=8)
    return figure
