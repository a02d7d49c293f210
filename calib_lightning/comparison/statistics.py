"""The rows of comparison.csv."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from calib_lightning.comparison.arms import Arm, Group
from calib_lightning.comparison.scores import Scores, Test
from calib_lightning.comparison.suites import Suite
from calib_lightning.metrics.paired import HEADLINE, Difference, difference


def over_seeds(seeds: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each metric's mean and sample standard deviation, which is NaN for one seed."""
    values = np.stack([each[:, 0] for each in seeds.values()])
    return values.mean(0), values.std(0, ddof=1) if len(values) > 1 else np.full(len(HEADLINE), np.nan)


def paired(scores: Scores, arm: Arm, other: Arm | None) -> Difference | None:
    """On the seeds that both have. A named arm's runs are paired in order where seeds cannot pair them."""
    if other not in scores or other is None:
        return None
    ours, theirs = scores[arm], scores[other]
    pairs = [(seed, seed) for seed in sorted(ours.keys() & theirs.keys()) if arm.has_seeds and other.has_seeds]
    if not pairs and (arm.info.is_named or other.info.is_named):
        pairs = list(zip(sorted(ours), sorted(theirs), strict=False))
    return difference([ours[seed] for seed, _ in pairs], [theirs[seed] for _, seed in pairs]) if pairs else None


def arm_rows(group: Group, scores: Scores) -> Iterator[dict[str, Any]]:
    for arm in (arm for arm in group.arms if arm in scores):
        row: dict[str, Any] = {"predictor": arm.label, "seeds": len(scores[arm])}
        for metric, mean, deviation in zip(HEADLINE, *over_seeds(scores[arm]), strict=True):
            row |= {metric: mean, f"{metric}_std": deviation}
        if (baseline := group.baseline(arm)) and (found := paired(scores, arm, baseline)):
            row |= {"baseline": baseline.label, "paired_seeds": found.seeds}
            for metric, mean, margin in zip(HEADLINE, found.mean, found.margin, strict=True):
                name = f"{metric}_difference"
                row |= {name: mean, f"{name}_low": mean - margin, f"{name}_high": mean + margin}
        yield row


def all_rows(group: Group, suites: list[Suite], tests: dict[Test, Scores]) -> pd.DataFrame:
    """Each suite's mean, and then each single test."""
    places: list[tuple[dict[str, Any], Scores]] = [({"suite": suite.name}, suite.mean()) for suite in suites]
    places += [(asdict(test.condition) | {"n": test.n}, scores) for test, scores in tests.items()]
    table = pd.DataFrame(
        {"data": group.title, **place, **row} for place, scores in places for row in arm_rows(group, scores)
    )
    first = ["data", "predictor", "suite", "shift", "severity", "attack", "epsilon", "threat", "n"]
    return table[[*first, *table.columns.drop(first)]]
