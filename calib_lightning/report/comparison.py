"""What a comparison found, in words, tables and figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import TITLES, Arm, Group, Scores, Suite, arm_rows, over_seeds, paired
from calib_lightning.metrics import HEADLINE
from calib_lightning.report.figures import font, rows_figure, wrap
from calib_lightning.report.style import Styles
from calib_lightning.report.tables import Cell, Table

_NAMED = 3  # More rivals than this are counted.

_MEANS = "Mean ± standard deviation over seeds."
_DIFFERENCES = (
    "Each predictor minus its baseline, on the seeds that both have, with a 95% interval over images and seeds. "
    "A star marks one over several seeds that excludes zero; it is not corrected for the number of comparisons."
)

_MOST_CURVES = 16  # In one panel. More are a search, which the tables show better.


def training_seconds(arm: Arm) -> float | None:
    known = [each.info.training_seconds for each in arm.seeds.values() if each.info.training_seconds]
    return float(np.mean(known)) if known else None


def passes(arm: Arm) -> int | None:
    return next(iter(arm.seeds.values())).info.passes


def findings(group: Group, suites: list[Suite]) -> Iterator[str]:
    """Calibration is judged by NLL, since a useless model can have an ECE of 0. Under attack, accuracy comes first."""
    winners = []
    for suite in suites:
        scores, metric = suite.mean(), "accuracy" if suite.kind == "attacked" else "nll"
        index = HEADLINE.index(metric)
        where = suite.name + ", averaged over budgets" * (suite.kind == "attacked" and len(suite.levels) > 1)
        means = {arm: over_seeds(seeds)[0][index] for arm, seeds in scores.items()}
        ranked = sorted(means, key=means.__getitem__, reverse=metric == "accuracy")
        best, what = ranked[0], "highest accuracy" if metric == "accuracy" else "lowest NLL"
        if len(ranked) == 1:
            yield f"On {where}, only {best.label} was tested: its {what.split()[1]} is {means[best]:.3f}."
        elif means[best] == means[ranked[-1]]:
            yield f"On {where}, every predictor's {what.split()[1]} is {means[best]:.3f}."
        else:
            winners.append(best)
            lead, rivals = _against_baseline(group, scores, best, index), _rivals(scores, ranked, index)
            yield f"On {where}, {best.label} has the {what}, {means[best]:.3f}{lead}.{rivals}"
    yield from filter(None, (_cost(arm, group.baseline(arm)) for arm in dict.fromkeys(winners)))
    if min(len(arm.seeds) for arm in group.arms) == 1:
        yield "Where there is one seed, an interval allows for the test images alone, and not for luck in training."


def _against_baseline(group: Group, scores: Scores, best: Arm, index: int) -> str:
    if not ((baseline := group.baseline(best)) and (found := paired(scores, best, baseline))):
        return ""
    mean, margin = found.mean[index], found.margin[index]
    text = f": {abs(mean):.3f} {'below' if mean < 0 else 'above'} {baseline.label}"
    if np.isnan(margin):
        return text
    interval = f" (95% interval {abs(mean) - margin:.3f} to {abs(mean) + margin:.3f})"
    return text + interval + ", which is within noise" * bool(found.within_noise[index])


def _rivals(scores: Scores, ranked: list[Arm], index: int) -> str:
    best, *others = ranked
    leads = {arm: paired(scores, best, arm) for arm in others}
    tested = {arm: lead for arm, lead in leads.items() if lead and not np.isnan(lead.margin[index])}
    if not (close := [arm.label for arm, lead in tested.items() if lead.within_noise[index]]):
        is_clear = len(tested) == len(others) and all(lead.seeds > 1 for lead in tested.values())
        return " Its lead over every other is beyond noise." if is_clear else ""
    more = f" and {len(close) - _NAMED} more" * (len(close) > _NAMED)
    return f" Within noise of it: {', '.join(close[:_NAMED])}{more}."


def _cost(arm: Arm, baseline: Arm | None) -> str:
    parts = []
    if count := passes(arm):
        parts.append(f"{count} forward pass{'es' * (count > 1)} an image")
    if seconds := training_seconds(arm):
        theirs = baseline and training_seconds(baseline)
        parts.append(f"{seconds:,.0f} s of training" + (f", {seconds / theirs:.1f}× its baseline's" if theirs else ""))
    return f"{arm.label} takes {' and '.join(parts)}." if parts else ""


def _mean(row: dict, metric: str) -> Cell:
    deviation = row[f"{metric}_std"]
    return Cell(f"{row[metric]:.4f}", "" if pd.isna(deviation) else f"± {deviation:.4f}", {"std": deviation})


def _difference(row: dict, metric: str) -> Cell:
    mean, low, high = (row[f"{metric}_difference{end}"] for end in ("", "_low", "_high"))
    star = " *" if row["paired_seeds"] > 1 and (low > 0 or high < 0) else ""
    interval = "" if pd.isna(low) else f"({low:+.4f}, {high:+.4f}){star}"
    return Cell(f"{mean:+.4f}", interval, {"low": low, "high": high})


def suite_tables(group: Group, suite: Suite) -> Iterator[Table]:
    rows, titles = list(arm_rows(group, suite.mean())), [TITLES[metric] for metric in HEADLINE]
    body = {row["predictor"]: [Cell(str(row["seeds"])), *(_mean(row, metric) for metric in HEADLINE)] for row in rows}
    yield Table(f"On {suite.name}", f"{_MEANS} {_scope(suite)}".strip(), ["Predictor", "Seeds", *titles], body)
    body = {
        row["predictor"]: [Cell(row["baseline"], is_name=True), *(_difference(row, metric) for metric in HEADLINE)]
        for row in rows
        if "baseline" in row
    }
    if body:
        yield Table(f"Differences on {suite.name}", _DIFFERENCES, ["Predictor", "Baseline", *titles], body)
    if suite.kind == "attacked" and len(suite.levels) > 1:
        columns = {suite.level_label(level): suite.mean(level) for level in suite.levels}
        yield _breakdown(f"Accuracy by budget, on {suite.name}", group, columns, "accuracy", spread=True)
    if len(suite.shifts) > 1:
        short = len(suite.shifts) > 8  # Among the common corruptions, the first word is enough.
        columns = {shift.split("_")[0] if short else shift: suite.mean(shift=shift) for shift in suite.shifts}
        yield _breakdown(f"NLL by corruption, on {suite.name}", group, columns, "nll", spread=False)


def _scope(suite: Suite) -> str:
    levels, sizes = ", ".join(map(suite.level_label, suite.levels)), sorted({test.n for test in suite.tests})
    images = f"on {' or '.join(f'{size:,}' for size in sizes)} images"
    return {
        "clean": "",
        "corrupted": f"Each is the mean over {len(suite.tests)} conditions, of severity {levels}, {images}.",
        "shifted": f"Each is the mean over {len(suite.tests)} conditions, {images}.",
        "attacked": f"The worst case over the white-box attacks that all share, {images}. Budgets: {levels}.",
    }[suite.kind]


def _breakdown(title: str, group: Group, columns: dict[str, Scores], metric: str, spread: bool) -> Table:
    body: dict[str, list[Cell]] = {}
    for scores in columns.values():
        for row in arm_rows(group, scores):
            body.setdefault(row["predictor"], []).append(_mean(row, metric) if spread else Cell(f"{row[metric]:.3f}"))
    return Table(title, _MEANS if spread else "Mean over seeds and severities.", ["Predictor", *columns], body)


def cost_table(group: Group) -> Table:
    body = {
        arm.label: [
            Cell(" ".join(map(str, sorted(arm.seeds))) if arm.has_seeds else f"{len(arm.seeds)} sets of weights"),
            Cell(f"{seconds:.1f}" if (seconds := training_seconds(arm)) else ""),
            Cell(str(passes(arm) or "")),
        ]
        for arm in group.arms
    }
    caption = (
        "Mean seconds for all the training that a predictor needs, on whatever hardware its runs had. "
        "Predictors of one run share some of it."
    )
    return Table("Cost", caption, ["Predictor", "Seeds", "Training seconds", "Passes an image"], body)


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
