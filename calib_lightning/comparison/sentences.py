"""What a comparison found, in words."""

from collections.abc import Iterator

import numpy as np

from calib_lightning.comparison.arms import Arm, Group
from calib_lightning.comparison.scores import Scores
from calib_lightning.comparison.statistics import over_seeds, paired
from calib_lightning.comparison.suites import Suite
from calib_lightning.metrics.paired import HEADLINE

_NAMED = 3  # More rivals than this are counted.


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
