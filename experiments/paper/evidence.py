"""What a setup's finished runs show, and whether that bears out a claim."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd

from calib_lightning.analysis import Arm, ArmGroup, ArmScores, Test, compare_arms, group_runs, mean_scores, score_group
from calib_lightning.analysis.arms import Replicate
from calib_lightning.base import UserError
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.runs import CLEAN, Condition
from experiments.paper.sweep import finished_runs

Where = Callable[[Condition], bool]
Verdict = Literal["holds", "fails", "cannot tell"]


class NotRun(Exception):
    """The runs that a table or figure needs are not finished."""


def clean(condition: Condition) -> bool:
    return condition == CLEAN


def corrupted(*names: str) -> Where:
    """Choose these corruptions at every severity, or all of them if none is named."""
    return lambda condition: condition.severity > 0 and (not names or condition.shift in names)


def attacked(attack: str, budget: float | None = None) -> Where:
    """Choose a white-box attack at one budget, or at all."""
    return lambda condition: (
        (condition.attack, condition.threat) == (attack, "white_box") and budget in (None, condition.epsilon)
    )


@dataclass(frozen=True)
class Effect:
    """A paired difference that a paper claims to be above zero, for an accuracy, or else below."""

    comparison: str
    metric: str
    mean: float
    margin: float  # Half of the 95% interval.

    @property
    def verdict(self) -> Verdict:
        if not abs(self.mean) > self.margin:
            return "cannot tell"
        return "holds" if (self.mean > 0) == self.metric.endswith("accuracy") else "fails"


class Evidence:
    """The finished runs in a setup's folder."""

    def __init__(self, folder: Path, resamples: int) -> None:
        self.folder = folder
        self.resamples = resamples
        self.runs = finished_runs(folder)

    def arm(self, predictor: str) -> Arm:
        """Return a predictor over its seeds."""
        for arm in self._group.arms:
            if arm.predictor == predictor:
                return arm
        raise NotRun

    def first_seed(self, predictor: str) -> Replicate:
        seeds = self.arm(predictor).seeds
        return seeds[min(seeds)]

    def tests(self, predictors: Sequence[str], where: Where) -> dict[Test, ArmScores]:
        """Return the chosen tests that all these predictors have, on the seeds that have them all."""
        arms = [self.arm(predictor) for predictor in predictors]
        chosen = {
            test: scores
            for test, scores in self._tests.items()
            if where(test.condition) and all(arm in scores for arm in arms)
        }
        seeds_of_each = [set(scores[arm]) for scores in chosen.values() for arm in arms]
        if not chosen or not (seeds := sorted(set.intersection(*seeds_of_each))):
            raise NotRun
        return {
            test: ArmScores({arm: {seed: scores[arm][seed] for seed in seeds} for arm in arms}, scores.groups)
            for test, scores in chosen.items()
        }

    def scores(self, predictors: Sequence[str], where: Where) -> ArmScores:
        """Return each predictor's and seed's mean over the chosen tests."""
        return mean_scores(self.tests(predictors, where).values())

    def frame(self, predictors: Sequence[str], where: Where) -> pd.DataFrame:
        """Return the headline metrics, with a row for each predictor, test and seed."""
        return pd.DataFrame(
            {"predictor": arm.predictor, "shift": test.condition.shift, "severity": test.condition.severity}
            | dict(zip(HEADLINE_METRICS, values[:, 0], strict=True))
            for test, scores in self.tests(predictors, where).items()
            for arm, seeds in scores.items()
            for values in seeds.values()
        )

    def effects(self, pairs: Sequence[tuple[str, str]], place: str, where: Where, *metrics: str) -> Iterator[Effect]:
        """Yield the first of each pair minus the second, in each metric. `place` names the chosen tests."""
        for ours, theirs in pairs:
            difference = compare_arms(self.scores([ours, theirs], where), self.arm(ours), self.arm(theirs))
            for metric in metrics:
                index = HEADLINE_METRICS.index(metric)
                yield Effect(f"{ours} − {theirs}, {place}", metric, difference.mean[index], difference.margin[index])

    def describe(self, predictors: Sequence[str], where: Where) -> str:
        """Return a sentence on the images, severities, steps and seeds behind the chosen tests."""
        tests = self.tests(predictors, where)
        conditions = [test.condition for test in tests]
        parts = [f"{' or '.join(f'{n:,}' for n in sorted({test.n for test in tests}))} images"]
        if severities := sorted({condition.severity for condition in conditions} - {0}):
            parts.append(f"with generated corruptions at severities {', '.join(map(str, severities))}")
        if (steps := max(condition.steps for condition in conditions)) > 1:
            parts.append(f"attacked for {steps:,} steps")
        seeds = len(self.scores(predictors, where)[self.arm(predictors[0])])
        return f"{'One seed' if seeds == 1 else f'{seeds} seeds'}, tested on {' '.join(parts)}."

    @cached_property
    def _group(self) -> ArmGroup:
        if not self.runs:
            raise NotRun
        group, *others = group_runs(self.runs)
        if others or len({arm.predictor for arm in group.arms}) < len(group.arms):
            raise UserError(f"{self.folder} has runs with different settings or data: keep one kind, or use PAPER_OUT=")
        return group

    @cached_property
    def _tests(self) -> dict[Test, ArmScores]:
        return score_group(self._group, self.resamples)
