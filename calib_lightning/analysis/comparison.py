"""comparison.csv: means over seeds, paired differences from the baselines, and which arms are the best."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
import pandas as pd

from calib_lightning.analysis.arms import Arm, ArmGroup
from calib_lightning.analysis.compared_metrics import COMPARED_METRICS, Better, compared_metric
from calib_lightning.analysis.custom_metrics import custom_metric_names
from calib_lightning.analysis.cuts import decision_rule
from calib_lightning.analysis.scores import ArmScores, Test
from calib_lightning.analysis.suites import Suite
from calib_lightning.base import UserError
from calib_lightning.metrics import HEADLINE_METRICS, SIGNIFICANCE_LEVEL, Difference, holm, paired_difference
from calib_lightning.runs import RunFolder

Correction = Literal["none", "holm"]  # For the number of comparisons.


def choose_metrics(runs: Sequence[RunFolder], asked: Sequence[str] | None) -> list[str]:
    """Return the metrics that were `asked` for, or else the headline ones, a screen's and the user's own."""
    custom = list(dict.fromkeys(name for run in runs for name in custom_metric_names(run.records)))
    known = [*COMPARED_METRICS, *custom]
    for name in asked or ():
        if name not in known and not compared_metric(name).measure:
            raise UserError(f"report.metrics: {name} is not one of {', '.join(known)}, or auroc_ and a score's name")
    rules = (decision_rule(run.records) for run in runs if run.records.about().decision)
    screening = ["auroc", "sensitivity", "specificity"] if any(rule and rule.positive for rule in rules) else []
    return list(dict.fromkeys(asked or [*HEADLINE_METRICS, *screening, *custom]))


def summarise_seeds(seeds: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each metric's mean over seeds, and its sample standard deviation, which is NaN for one seed."""
    values = np.stack([seed_scores[:, 0] for seed_scores in seeds.values()])
    deviations = values.std(0, ddof=1) if len(values) > 1 else np.full(values.shape[1], np.nan)
    return values.mean(0), deviations


def compare_arms(scores: ArmScores, arm: Arm, other: Arm | None) -> Difference | None:
    """Return `arm` minus `other` on the seeds that both have, or None if their runs cannot be paired.

    A named arm's runs are paired in order where seeds cannot pair them.
    """
    if other not in scores or other is None:
        return None
    arm_scores, other_scores = scores[arm], scores[other]
    pairs = []
    if arm.has_seeds and other.has_seeds:
        pairs = [(seed, seed) for seed in sorted(arm_scores.keys() & other_scores.keys())]
    if not pairs and (arm.info.is_named or other.info.is_named):
        pairs = list(zip(sorted(arm_scores), sorted(other_scores), strict=False))
    if not pairs:
        return None
    return paired_difference(
        [arm_scores[seed] for seed, _ in pairs], [other_scores[seed] for _, seed in pairs], scores.groups
    )


def rank_arms(scores: ArmScores, metric_index: int, better: Better) -> dict[Arm, float]:
    """Return the mean of one metric for each arm that has it, the best first."""
    means = {arm: summarise_seeds(seeds)[0][metric_index] for arm, seeds in scores.items()}
    measured = [arm for arm in means if np.isfinite(means[arm])]
    return {arm: means[arm] for arm in sorted(measured, key=lambda arm: means[arm], reverse=better == "higher")}


def lead_p_values(scores: ArmScores, ranked: Sequence[Arm], metric_index: int, correction: Correction) -> np.ndarray:
    """Return the p-value of the first arm's lead over each of the others, or NaN where the two cannot be paired.

    The best was picked by these very scores, so Holm's correction counts every pair of arms.
    """
    best, *others = ranked
    one_metric = {arm: {seed: values[[metric_index]] for seed, values in scores[arm].items()} for arm in ranked}
    leads = (compare_arms(ArmScores(one_metric, scores.groups), best, other) for other in others)
    p_values = np.array([lead.p_values[0] if lead else np.nan for lead in leads])
    return holm(p_values, tests=len(ranked) * len(others) // 2) if correction == "holm" else p_values


def best_arms(scores: ArmScores, metric_index: int, better: Better, correction: Correction) -> list[Arm]:
    """Return the best arm, and those that equal it or are within noise of it. One with no rival is not the best."""
    means = rank_arms(scores, metric_index, better)
    if len(means) < 2:
        return []
    best, *others = means
    p_values = lead_p_values(scores, list(means), metric_index, correction)
    ties = zip(others, p_values >= SIGNIFICANCE_LEVEL, strict=True)
    return [best, *(arm for arm, is_close in ties if is_close or means[arm] == means[best])]


def arm_rows(
    group: ArmGroup, scores: ArmScores, metrics: Sequence[str], correction: Correction = "none"
) -> list[dict[str, Any]]:
    """Return a row for each arm that has scores: its means over seeds, and its paired difference from its baseline.

    Holm's correction is over all the differences in these rows.
    """
    rows = []
    for arm in group.arms:
        if arm not in scores:
            continue
        row: dict[str, Any] = {"predictor": arm.label, "seeds": len(scores[arm])}
        for metric, mean, deviation in zip(metrics, *summarise_seeds(scores[arm]), strict=True):
            row |= {metric: mean, f"{metric}_std": deviation}
        if (baseline := group.baseline(arm)) and (gap := compare_arms(scores, arm, baseline)):
            row |= {"baseline": baseline.label, "paired_seeds": gap.seeds}
            for metric, mean, margin, p_value in zip(metrics, gap.mean, gap.margin, gap.p_values, strict=True):
                name = f"{metric}_difference"
                row |= {name: mean, f"{name}_low": mean - margin, f"{name}_high": mean + margin, f"{name}_p": p_value}
        rows.append(row)
    if correction == "holm":
        places = [(row, f"{metric}_difference_p") for row in rows if "baseline" in row for metric in metrics]
        for (row, name), p_value in zip(places, holm(np.array([row[name] for row, name in places])), strict=True):
            row[name] = p_value
    return rows


def comparison_table(
    group: ArmGroup, suites: list[Suite], tests: dict[Test, ArmScores], correction: Correction = "none"
) -> pd.DataFrame:
    """Return a group's rows of comparison.csv: each suite's mean, and then each single test."""
    sections: list[tuple[dict[str, Any], Test, ArmScores]]
    sections = [({"suite": suite.name}, suite.first_test, suite.mean()) for suite in suites]
    sections += [(asdict(test.condition) | {"n": test.n}, test, scores) for test, scores in tests.items()]
    table = pd.DataFrame(
        {"data": group.title, **columns, **row, **({"score": test.score} if test.score else {})}
        for columns, test, scores in sections
        for row in arm_rows(group, scores, test.metrics, correction)
    )
    first_columns = ["data", "predictor", "suite", "shift", "severity", "attack", "epsilon", "threat", "n"]
    return table[[*first_columns, *table.columns.drop(first_columns)]]
