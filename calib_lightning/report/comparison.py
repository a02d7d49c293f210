"""What a comparison found, in words, tables and figures.

An arm is one predictor over its seeds, a group is the arms that were tested on the same images, and a suite is a set of
conditions that are averaged together.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import (
    METRIC_TITLES,
    Arm,
    ArmGroup,
    ArmScores,
    Suite,
    arm_rows,
    compare_arms,
    summarise_seeds,
)
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.report.figures import make_rows_figure, scale_to_font, wrap_name
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table

_MOST_RIVALS_NAMED = 3  # The most rivals that a sentence names. The rest are counted.
_MOST_CURVES = 16  # The most curves in one panel. More are a search, which the tables show better.

_MEANS_CAPTION = "Mean ± standard deviation over seeds."
_DIFFERENCES_CAPTION = (
    "Each predictor minus its baseline, on the seeds that both have, with a 95% interval over images and seeds. "
    "A star marks one over several seeds that excludes zero; it is not corrected for the number of comparisons."
)


def describe_comparison(group: ArmGroup, suites: list[Suite]) -> Iterator[str]:
    """Yield sentences that name the best arm in each suite, and then what the winners cost.

    Calibration is judged by NLL, since a useless model can have an ECE of 0. Under attack, accuracy comes first, as
    it does where images of a class that the models lack leave no finite NLL.
    """
    winners = []
    for suite in suites:
        scores = suite.mean()
        is_attacked = suite.kind == "attacked"
        mean_metrics = {arm: summarise_seeds(seeds)[0] for arm, seeds in scores.items()}
        nlls = [metrics[HEADLINE_METRICS.index("nll")] for metrics in mean_metrics.values()]
        by_accuracy = is_attacked or not np.isfinite(nlls).all()
        metric, metric_name, extreme = ("accuracy", "accuracy", "highest") if by_accuracy else ("nll", "NLL", "lowest")
        metric_index = HEADLINE_METRICS.index(metric)
        where = suite.name
        if is_attacked and len(suite.levels) > 1:
            where += ", averaged over budgets"
        means = {arm: metrics[metric_index] for arm, metrics in mean_metrics.items()}
        ranked = sorted(means, key=lambda arm: means[arm], reverse=by_accuracy)
        best = ranked[0]
        if len(ranked) == 1:
            yield f"On {where}, only {best.label} was tested: its {metric_name} is {means[best]:.3f}."
        elif means[best] == means[ranked[-1]]:
            yield f"On {where}, every predictor's {metric_name} is {means[best]:.3f}."
        else:
            winners.append(best)
            lead = _describe_lead(group, scores, best, metric_index)
            rivals = _describe_rivals(scores, ranked, metric_index)
            yield f"On {where}, {best.label} has the {extreme} {metric_name}, {means[best]:.3f}{lead}.{rivals}"
    for arm in dict.fromkeys(winners):
        if cost := _describe_cost(arm, group.baseline(arm)):
            yield cost
    if min(len(arm.seeds) for arm in group.arms) == 1:
        yield "Where there is one seed, an interval allows for the test images alone, and not for luck in training."


def suite_tables(group: ArmGroup, suite: Suite) -> Iterator[Table]:
    """Yield the suite's means, their differences from the baseline, and any breakdown by budget or by corruption."""
    rows = list(arm_rows(group, suite.mean()))
    titles = [METRIC_TITLES[metric] for metric in HEADLINE_METRICS]
    body = {
        row["predictor"]: [Cell(str(row["seeds"])), *(_mean_cell(row, metric) for metric in HEADLINE_METRICS)]
        for row in rows
    }
    yield Table(
        f"On {suite.name}", f"{_MEANS_CAPTION} {_describe_suite(suite)}".strip(), ["Predictor", "Seeds", *titles], body
    )
    body = {
        row["predictor"]: [
            Cell(row["baseline"], is_name=True),
            *(_difference_cell(row, metric) for metric in HEADLINE_METRICS),
        ]
        for row in rows
        if "baseline" in row
    }
    if body:
        yield Table(f"Differences on {suite.name}", _DIFFERENCES_CAPTION, ["Predictor", "Baseline", *titles], body)
    if suite.kind == "attacked" and len(suite.levels) > 1:
        columns = {suite.level_label(level): suite.mean(level) for level in suite.levels}
        yield _breakdown_table(f"Accuracy by budget, on {suite.name}", group, columns, "accuracy", spread=True)
    if len(suite.shifts) > 1:
        abbreviate = len(suite.shifts) > 8  # Among the common corruptions, the first word is enough.
        columns = {shift.split("_")[0] if abbreviate else shift: suite.mean(shift=shift) for shift in suite.shifts}
        yield _breakdown_table(f"NLL by corruption, on {suite.name}", group, columns, "nll", spread=False)


def cost_table(group: ArmGroup) -> Table:
    """Return a table of each arm's seeds, training time and forward passes."""
    body = {
        arm.label: [
            Cell(" ".join(map(str, sorted(arm.seeds))) if arm.has_seeds else f"{len(arm.seeds)} sets of weights"),
            Cell(f"{seconds:.1f}" if (seconds := _mean_training_seconds(arm)) else ""),
            Cell(str(_passes_per_image(arm) or "")),
        ]
        for arm in group.arms
    }
    caption = (
        "Mean seconds for all the training that a predictor needs, on whatever hardware its runs had. "
        "Predictors of one run share some of it."
    )
    return Table("Cost", caption, ["Predictor", "Seeds", "Training seconds", "Passes an image"], body)


def differences_figure(group: ArmGroup, scores: ArmScores, styles: Styles) -> Figure | None:
    """Draw each arm's difference from its baseline, with its interval. Return None if no arm has a difference."""
    differences = {}
    for arm in group.arms:
        if arm in scores and (difference := compare_arms(scores, arm, group.baseline(arm))):
            differences[arm] = difference
    if not differences:
        return None
    labels = [arm.label + (" (one seed)" if difference.seeds == 1 else "") for arm, difference in differences.items()]
    figure, grid = make_rows_figure(labels, len(HEADLINE_METRICS))
    for index, (axes, metric) in enumerate(zip(grid, HEADLINE_METRICS, strict=True)):
        axes.axvline(0, color="#888888", linewidth=0.8)
        for place, (arm, difference) in enumerate(differences.items()):
            mean, margin = difference.mean[index], np.nan_to_num(difference.margin[index])
            linestyle: Literal["dotted", "solid"] = "dotted" if difference.seeds == 1 else "solid"
            axes.hlines(place, mean - margin, mean + margin, styles.colour(arm.label), linestyle, linewidth=1.2)
            axes.plot(mean, place, **styles.look(arm.label))
        axes.set_title(f"{METRIC_TITLES[metric]}\n({'right' if metric == 'accuracy' else 'left'} is better)")
    return figure


def level_curves_figure(suite: Suite, clean: ArmScores, styles: Styles) -> Figure | None:
    """Draw the headline metrics against severity or budget. Return None if a panel would have too many curves.

    All arms share the panels, with a row of them for each calibrator. The `clean` scores are drawn at level 0.
    """
    scores_by_level = [clean, *(suite.mean(level) for level in suite.levels)]
    arms = {arm.label: arm for arm in scores_by_level[1]}
    rows = styles.by_calibrator(arms)
    if max(map(len, rows.values())) > _MOST_CURVES:
        return None
    legends = {title: [wrap_name(label) for label in labels] for title, labels in rows.items()}
    heights = [max(2.6, scale_to_font(0.17) * ("\n".join(legend).count("\n") + 4)) for legend in legends.values()]
    levels = [0, *suite.levels]
    level_labels = ["clean", *(suite.level_label(level) for level in suite.levels)]
    figure = Figure(figsize=(11, 0.2 + sum(heights)))
    grid = figure.subplots(len(rows), len(HEADLINE_METRICS), squeeze=False, sharey="col", height_ratios=heights)
    for row, (title, labels) in zip(grid, rows.items(), strict=True):
        for label in labels:
            by_level = np.stack(
                [summarise_seeds(scores[arms[label]]) for scores in scores_by_level]
            )  # [levels, 2, metrics]
            means, deviations = by_level.transpose(1, 2, 0)
            style = styles.look(label)
            for axes, mean, deviation in zip(row, means, deviations, strict=True):
                axes.plot(levels, mean, **style)
                axes.fill_between(levels, mean - deviation, mean + deviation, color=style["color"], alpha=0.12, lw=0)
        for axes, metric in zip(row, HEADLINE_METRICS, strict=True):
            axes.set_xticks(levels, level_labels, rotation=90 if suite.kind == "attacked" else 0)
            axes.set(ylabel=METRIC_TITLES[metric], xlabel="Budget" if suite.kind == "attacked" else "Severity")
            axes.grid(True)
        row[0].set_title(title, loc="left")
        row[-1].legend(
            row[-1].lines, legends[title], loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=scale_to_font(8)
        )
    return figure


def _describe_lead(group: ArmGroup, scores: ArmScores, best: Arm, metric_index: int) -> str:
    """Return a clause on how far the best arm is from its baseline, or "" if the two cannot be paired."""
    baseline = group.baseline(best)
    difference = compare_arms(scores, best, baseline)
    if baseline is None or difference is None:
        return ""
    mean, margin = difference.mean[metric_index], difference.margin[metric_index]
    text = f": {abs(mean):.3f} {'below' if mean < 0 else 'above'} {baseline.label}"
    if np.isnan(margin):
        return text
    text += f" (95% interval {abs(mean) - margin:.3f} to {abs(mean) + margin:.3f})"
    if difference.within_noise[metric_index]:
        text += ", which is within noise"
    return text


def _describe_rivals(scores: ArmScores, ranked: list[Arm], metric_index: int) -> str:
    """Return a sentence on the arms that are within noise of the best, or "" if nothing can be said."""
    best, *others = ranked
    leads = {arm: compare_arms(scores, best, arm) for arm in others}
    tested = {arm: lead for arm, lead in leads.items() if lead and not np.isnan(lead.margin[metric_index])}
    if not (close := [arm.label for arm, lead in tested.items() if lead.within_noise[metric_index]]):
        is_clear = len(tested) == len(others) and all(lead.seeds > 1 for lead in tested.values())
        return " Its lead over every other is beyond noise." if is_clear else ""
    more = f" and {len(close) - _MOST_RIVALS_NAMED} more" if len(close) > _MOST_RIVALS_NAMED else ""
    return f" Within noise of it: {', '.join(close[:_MOST_RIVALS_NAMED])}{more}."


def _describe_cost(arm: Arm, baseline: Arm | None) -> str:
    """Return a sentence on the arm's forward passes and training time, or "" if neither is known."""
    parts = []
    if passes := _passes_per_image(arm):
        parts.append(f"{passes} forward {'passes' if passes > 1 else 'pass'} an image")
    if seconds := _mean_training_seconds(arm):
        baseline_seconds = _mean_training_seconds(baseline) if baseline else None
        ratio = f", {seconds / baseline_seconds:.1f}× its baseline's" if baseline_seconds else ""
        parts.append(f"{seconds:,.0f} s of training{ratio}")
    return f"{arm.label} takes {' and '.join(parts)}." if parts else ""


def _describe_suite(suite: Suite) -> str:
    """Return a caption's sentence on the conditions and images that the suite's means are over."""
    levels = ", ".join(map(suite.level_label, suite.levels))
    sizes = sorted({test.n for test in suite.tests})
    images = f"on {' or '.join(f'{size:,}' for size in sizes)} images"
    return {
        "clean": "",
        "corrupted": f"Each is the mean over {len(suite.tests)} conditions, of severity {levels}, {images}.",
        "shifted": f"Each is the mean over {len(suite.tests)} conditions, {images}.",
        "attacked": f"The worst case over the white-box attacks that all share, {images}. Budgets: {levels}.",
    }[suite.kind]


def _mean_training_seconds(arm: Arm) -> float | None:
    """Return the mean over the seeds that recorded a training time, or None if none did."""
    seconds = [run.info.training_seconds for run in arm.seeds.values() if run.info.training_seconds]
    return float(np.mean(seconds)) if seconds else None


def _passes_per_image(arm: Arm) -> int | None:
    """Return the forward passes that an image takes in the arm's first run, or None if that was not recorded."""
    first_run, *_ = arm.seeds.values()
    return first_run.info.passes


def _mean_cell(row: dict, metric: str) -> Cell:
    """Format a metric's mean and standard deviation over seeds."""
    deviation = row[f"{metric}_std"]
    return Cell(f"{row[metric]:.4f}", "" if pd.isna(deviation) else f"± {deviation:.4f}", {"std": deviation})


def _difference_cell(row: dict, metric: str) -> Cell:
    """Format a metric's difference from the baseline, with a star if its interval over several seeds excludes zero."""
    mean, low, high = (row[f"{metric}_difference{end}"] for end in ("", "_low", "_high"))
    star = " *" if row["paired_seeds"] > 1 and (low > 0 or high < 0) else ""
    interval = "" if pd.isna(low) else f"({low:+.4f}, {high:+.4f}){star}"
    return Cell(f"{mean:+.4f}", interval, {"low": low, "high": high})


def _breakdown_table(title: str, group: ArmGroup, columns: dict[str, ArmScores], metric: str, spread: bool) -> Table:
    """Return a table of one metric by arm and column. `spread` adds the standard deviation over seeds."""
    body: dict[str, list[Cell]] = {}
    for scores in columns.values():
        for row in arm_rows(group, scores):
            body.setdefault(row["predictor"], []).append(
                _mean_cell(row, metric) if spread else Cell(f"{row[metric]:.3f}")
            )
    return Table(title, _MEANS_CAPTION if spread else "Mean over seeds and severities.", ["Predictor", *columns], body)
