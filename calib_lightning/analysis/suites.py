"""Suites: the tests of a comparison that are averaged together, all on the same images and from the same runs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np

from calib_lightning.analysis.arms import Arm
from calib_lightning.analysis.labels import NORM_TITLES, budget_label
from calib_lightning.analysis.scores import ArmScores, Test
from calib_lightning.base import digest
from calib_lightning.corruptions import COMMON_CORRUPTIONS

Kind = Literal["clean", "corrupted", "shifted", "attacked", "outliers"]


@dataclass(frozen=True)
class Suite:
    """Tests of one kind that are averaged together, such as all the published corruptions."""

    kind: Kind
    name: str  # As in "corrupted images (published)".
    tests: dict[Test, ArmScores]
    left_out: int = 0  # Tests that only some runs have, or that are of other images than the rest.

    def mean(self, level: float | None = None) -> ArmScores:
        """Return the mean scores over all tests, or over those of one severity or budget."""
        return mean_scores(scores for test, scores in self.tests.items() if level in (None, _level(test)))

    @property
    def subject(self) -> str:
        """The name without the score, which the suites of one set of outliers share."""
        return self.name.removesuffix(f" by {self.first_test.score}")

    @property
    def first_test(self) -> Test:
        """One of the tests, whose metrics, score and number of images are those of all."""
        return next(iter(self.tests))

    @property
    def levels(self) -> list[float]:
        """The severities or the budgets, rising."""
        return sorted({_level(test) for test in self.tests})

    @property
    def shifts(self) -> list[str]:
        return list(dict.fromkeys(test.condition.shift for test in self.tests))

    def balanced(self) -> Self:
        """Return the largest part that has the same corruptions at every severity, as a curve over them needs."""
        levels_by_shift = {
            shift: frozenset(_level(test) for test in self.tests if test.condition.shift == shift)
            for shift in self.shifts
        }
        levels = max(
            levels_by_shift.values(),
            key=lambda levels: (len(levels) * sum(levels <= other for other in levels_by_shift.values()), len(levels)),
        )
        tests = {
            test: scores
            for test, scores in self.tests.items()
            if _level(test) in levels and levels <= levels_by_shift[test.condition.shift]
        }
        return replace(self, tests=tests)

    def level_label(self, level: float) -> str:
        """Return a severity or a budget as it would be typed."""
        if self.kind != "attacked":
            return f"{level:g}"
        return budget_label(level, norm=self.first_test.condition.attack.removeprefix("worst_"))


def mean_scores(tests: Iterable[ArmScores]) -> ArmScores:
    """Return each arm's and seed's mean over these tests, which all have the same ones."""
    chosen = list(tests)
    means = {
        arm: {seed: np.mean([scores[arm][seed] for scores in chosen], axis=0) for seed in seeds}
        for arm, seeds in chosen[0].items()
    }
    return ArmScores(means, chosen[0].groups)


def split_into_suites(scores: dict[Test, ArmScores]) -> Iterator[Suite]:
    """Yield the suites that these tests make up, the clean one first."""
    tests_by_suite: dict[tuple, dict[Test, ArmScores]] = defaultdict(dict)
    for test, test_scores in scores.items():
        if key := _suite_of(test):
            tests_by_suite[key][test] = test_scores
    for kind, name in sorted(tests_by_suite, key=lambda key: (get_args(Kind).index(key[0]), key[1])):
        tests = most_complete(tests_by_suite[kind, name])
        yield Suite(kind, name, tests, len(tests_by_suite[kind, name]) - len(tests))


def most_complete(tests: dict[Test, ArmScores]) -> dict[Test, ArmScores]:
    """Return the tests and runs that give the most results, of which each run has all, on one set of images.

    So one run that was cut short drops out, instead of shrinking the suite for all the others.
    """
    tests_by_images: dict[str, dict[Test, ArmScores]] = defaultdict(dict)
    for test, scores in tests.items():
        tests_by_images[digest(test.keys)][test] = scores

    def size(chosen: dict[Test, ArmScores]) -> tuple[int, int]:
        return sum(len(seeds) for scores in chosen.values() for seeds in scores.values()), next(iter(chosen)).n

    return max(map(_with_the_same_runs, tests_by_images.values()), key=size)


def _level(test: Test) -> float:
    """Return the test's severity or, for an attack, its budget."""
    return test.condition.severity or test.condition.epsilon


def _suite_of(test: Test) -> tuple[Kind, str] | None:
    """Return the kind and the name of the test's suite. A single attack has none: only the worst case counts."""
    condition = test.condition
    if condition.is_outlier:
        return "outliers", f"outliers ({condition.shift.removeprefix('ood_')}) by {test.score}"
    if condition.threat == "worst":
        return "attacked", f"images under {NORM_TITLES[condition.attack.removeprefix('worst_')]} attack"
    if condition.attack != "none":
        return None
    if condition.is_custom:
        return "shifted", f"shifted images ({condition.shift})"
    if not condition.severity:
        return "clean", "clean images"
    origin = condition.source if condition.constants == "none" else f"generated, {condition.constants} constants"
    if condition.shift not in COMMON_CORRUPTIONS:
        origin += ", extra kinds"
    return "corrupted", f"corrupted images ({origin})"


def _with_the_same_runs(tests: dict[Test, ArmScores]) -> dict[Test, ArmScores]:
    """Return the tests that all runs share or, where that gives more results, more tests on fewer runs."""
    runs_by_test = {
        test: frozenset((arm, seed) for arm, by_seed in scores.items() for seed in by_seed)
        for test, scores in tests.items()
    }
    test_counts = Counter(runs_by_test.values())

    def count_results(runs: frozenset[tuple[Arm, int]]) -> int:
        """Return the number of these runs times the number of tests that all of them have."""
        return len(runs) * sum(count for other_runs, count in test_counts.items() if runs <= other_runs)

    kept_runs = max(test_counts, key=count_results)

    def of_kept_runs(scores: ArmScores) -> ArmScores:
        kept = {
            arm: {seed: values for seed, values in by_seed.items() if (arm, seed) in kept_runs}
            for arm, by_seed in scores.items()
        }
        return ArmScores({arm: by_seed for arm, by_seed in kept.items() if by_seed}, scores.groups)

    return {test: of_kept_runs(scores) for test, scores in tests.items() if kept_runs <= runs_by_test[test]}
