"""What a comparison found, in words, and what its arms cost.

An arm is one predictor over its seeds, a group is the arms that were tested on the same images, and a suite is a set of
conditions that are averaged together.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from calib_lightning.analysis import (
    METRIC_TITLES,
    Arm,
    ArmGroup,
    ArmScores,
    Correction,
    Suite,
    compare_arms,
    lead_p_values,
    rank_arms,
)
from calib_lightning.metrics import SIGNIFICANCE_LEVEL
from calib_lightning.report.comparison_tables import better_of
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.tables import Cell, Table

_MOST_RIVALS_NAMED = 3  # The most rivals that a sentence names. The rest are counted.


def describe_comparison(group: ArmGroup, suites: list[Suite], settings: ReportSettings) -> Iterator[str]:
    """Yield sentences that name the best arm in each suite, and then what the winners cost."""
    winners = []
    for suite in suites:
        scores = suite.mean()
        if suite.kind == "outliers" or not (metric := _deciding_metric(suite, settings)):
            continue
        metric_index = suite.first_test.metrics.index(metric)
        metric_name = "accuracy" if metric == "accuracy" else METRIC_TITLES.get(metric, metric)
        better = better_of(metric, settings) or "lower"
        where = suite.name
        if suite.kind == "attacked" and len(suite.levels) > 1:
            where += ", averaged over budgets"
        means = rank_arms(scores, metric_index, better)
        ranked = list(means)
        best = ranked[0]
        if len(ranked) == 1:
            yield f"On {where}, only {best.label} was tested: its {metric_name} is {means[best]:.3f}."
        elif means[best] == means[ranked[-1]]:
            yield f"On {where}, every predictor's {metric_name} is {means[best]:.3f}."
        else:
            winners.append(best)
            extreme = "highest" if better == "higher" else "lowest"
            lead = _describe_lead(group, scores, best, metric_index)
            rivals = _describe_rivals(scores, ranked, metric_index, settings.correction)
            yield f"On {where}, {best.label} has the {extreme} {metric_name}, {means[best]:.3f}{lead}.{rivals}"
    yield from _describe_detection(suites)
    for arm in dict.fromkeys(winners):
        if cost := _describe_cost(arm, group.baseline(arm)):
            yield cost
    if min(len(arm.seeds) for arm in group.arms) == 1:
        yield "Where there is one seed, an interval allows for the test images alone, and not for luck in training."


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


def _deciding_metric(suite: Suite, settings: ReportSettings) -> str | None:
    """Return the metric that the sentences rank by, among those that every arm has and that have a better side.

    Calibration is judged by NLL, since a useless model can have an ECE of 0. Under attack, accuracy comes first.
    """
    scores = suite.mean()
    metrics = suite.first_test.metrics
    preferred = ["accuracy"] if suite.kind == "attacked" else ["nll", "accuracy"]
    for metric in [*(metric for metric in preferred if metric in metrics), *metrics]:
        better = better_of(metric, settings)
        if better and len(rank_arms(scores, metrics.index(metric), better)) == len(scores):
            return metric
    return None


def _describe_detection(suites: list[Suite]) -> Iterator[str]:
    """Yield a sentence for each set of outliers, on the arm and the score that tell it best from the clean images."""
    results: dict[str, list[tuple[float, str, str]]] = defaultdict(list)  # By the outliers' name.
    for suite in suites:
        if suite.kind == "outliers":
            test = suite.first_test
            aurocs = rank_arms(suite.mean(), test.metrics.index("auroc"), "higher")
            results[suite.subject] += [(auroc, arm.label, test.score) for arm, auroc in aurocs.items()]
    for subject, candidates in results.items():
        auroc, label, score = max(candidates, key=lambda candidate: candidate[0])
        yield f"On {subject}, the highest AUROC is {auroc:.3f}, of {label} by {score}."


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


def _describe_rivals(scores: ArmScores, ranked: list[Arm], metric_index: int, correction: Correction) -> str:
    """Return a sentence on the arms that are within noise of the best, or "" if nothing can be said."""
    best, *others = ranked
    p_values = lead_p_values(scores, ranked, metric_index, correction)
    if not (close := [arm.label for arm, p in zip(others, p_values, strict=True) if p >= SIGNIFICANCE_LEVEL]):
        leads = [compare_arms(scores, best, arm) for arm in others]
        is_clear = np.isfinite(p_values).all() and all(lead and lead.seeds > 1 for lead in leads)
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


def _mean_training_seconds(arm: Arm) -> float | None:
    """Return the mean over the seeds that recorded a training time, or None if none did."""
    seconds = [run.info.training_seconds for run in arm.seeds.values() if run.info.training_seconds]
    return float(np.mean(seconds)) if seconds else None


def _passes_per_image(arm: Arm) -> int | None:
    """Return the forward passes that an image takes in the arm's first run, or None if that was not recorded."""
    first_run, *_ = arm.seeds.values()
    return first_run.info.passes
