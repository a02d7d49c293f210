"""A comparison's figures."""

import numpy as np
from matplotlib.figure import Figure

from calib_lightning.comparison.arms import Group
from calib_lightning.comparison.scores import Scores
from calib_lightning.comparison.statistics import over_seeds, paired
from calib_lightning.comparison.suites import Suite
from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.report.drawing import font, rows_figure, wrap
from calib_lightning.report.labels import TITLES
from calib_lightning.report.style import Styles

_MOST_CURVES = 16  # In one panel. More are a search, which the tables show better.


def differences_figure(group: Group, scores: Scores, styles: Styles) -> Figure | None:
    found = {arm: each for arm in group.arms if arm in scores and (each := paired(scores, arm, group.baseline(arm)))}
    if not found:
        return None
    figure, grid = rows_figure(
        [arm.label + (" (one seed)" if each.seeds == 1 else "") for arm, each in found.items()], len(HEADLINE)
    )
    for index, (axes, metric) in enumerate(zip(grid, HEADLINE, strict=True)):
        axes.axvline(0, color="#888888", linewidth=0.8)
        for place, (arm, each) in enumerate(found.items()):
            mean, margin = each.mean[index], np.nan_to_num(each.margin[index])
            axes.hlines(
                place,
                mean - margin,
                mean + margin,
                styles.colour(arm.label),
                "dotted" if each.seeds == 1 else "solid",
                linewidth=1.2,
            )
            axes.plot(mean, place, **styles.look(arm.label))
        axes.set_title(f"{TITLES[metric]}\n({'right' if metric == 'accuracy' else 'left'} is better)")
    return figure


def curves_figure(suite: Suite, clean: Scores, styles: Styles) -> Figure | None:
    """Against severity or budget. All arms share the axes, with a row of them for each calibrator."""
    points = [clean, *map(suite.mean, suite.levels)]
    arms = {arm.label: arm for arm in points[1]}
    rows = styles.by_calibrator(arms)
    if max(map(len, rows.values())) > _MOST_CURVES:
        return None
    legends = {title: [wrap(label) for label in labels] for title, labels in rows.items()}
    heights = [max(2.6, font(0.17) * ("\n".join(legend).count("\n") + 4)) for legend in legends.values()]
    figure, levels = Figure(figsize=(11, 0.2 + sum(heights))), [0, *suite.levels]
    grid = figure.subplots(len(rows), len(HEADLINE), squeeze=False, sharey="col", height_ratios=heights)
    for row, (title, labels) in zip(grid, rows.items(), strict=True):
        for label in labels:
            means, deviations = np.stack([over_seeds(scores[arms[label]]) for scores in points]).transpose(1, 2, 0)
            style = styles.look(label)
            for axes, mean, deviation in zip(row, means, deviations, strict=True):
                axes.plot(levels, mean, **style)
                axes.fill_between(levels, mean - deviation, mean + deviation, color=style["color"], alpha=0.12, lw=0)
        for axes, metric in zip(row, HEADLINE, strict=True):
            axes.set_xticks(
                levels, ["clean", *map(suite.level_label, suite.levels)], rotation=90 * (suite.kind == "attacked")
            )
            axes.set(ylabel=TITLES[metric], xlabel="Budget" if suite.kind == "attacked" else "Severity")
            axes.grid(True)
        row[0].set_title(title, loc="left")
        row[-1].legend(row[-1].lines, legends[title], loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=font(8))
    return figure
