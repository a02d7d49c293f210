"""Means over conditions. Within a suite, every arm and seed has been through exactly the same tests."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from calib_lightning.comparison.scores import Scores, Test
from calib_lightning.inputs.corruption_names import COMMON
from calib_lightning.report.labels import NORMS, budget_label

Kind = Literal["clean", "corrupted", "shifted", "attacked"]


@dataclass(frozen=True)
class Suite:
    kind: Kind
    name: str  # As in "corrupted images (published)".
    tests: dict[Test, Scores]
    left_out: int = 0  # Tests that only some runs have.

    def mean(self, level: float | None = None, shift: str | None = None) -> Scores:
        """Over all tests, or over those of one severity or budget, or of one corruption."""
        chosen = [
            scores
            for test, scores in self.tests.items()
            if level in (None, _level(test)) and shift in (None, test.condition.shift)
        ]
        return {
            arm: {seed: np.mean([scores[arm][seed] for scores in chosen], axis=0) for seed in seeds}
            for arm, seeds in chosen[0].items()
        }

    @property
    def levels(self) -> list[float]:
        return sorted(set(map(_level, self.tests)))

    @property
    def shifts(self) -> list[str]:
        return list(dict.fromkeys(test.condition.shift for test in self.tests))

    def level_label(self, level: float) -> str:
        norm = next(iter(self.tests)).condition.attack.removeprefix("worst_")
        return budget_label(level, norm) if self.kind == "attacked" else f"{level:g}"


def _level(test: Test) -> float:
    return test.condition.severity or test.condition.epsilon


def _suite_of(test: Test) -> tuple[Kind, str] | None:
    condition = test.condition
    if condition.threat == "worst":
        return "attacked", f"images under {NORMS[condition.attack.removeprefix('worst_')]} attack"
    if condition.attack != "none":
        return None
    if condition.is_custom:
        return "shifted", f"shifted images ({condition.shift})"
    if not condition.severity:
        return "clean", "clean images"
    origin = condition.source if condition.constants == "none" else f"generated, {condition.constants} constants"
    return "corrupted", f"corrupted images ({origin}{', extra kinds' * (condition.shift not in COMMON)})"


def suites(scores: dict[Test, Scores]) -> Iterator[Suite]:
    """The clean one first."""
    found: dict[tuple, dict[Test, Scores]] = defaultdict(dict)
    for test, each in scores.items():
        if key := _suite_of(test):
            found[key][test] = each
    for kind, name in sorted(found, key=lambda key: (get_args(Kind).index(key[0]), key[1])):
        tests = _most_complete(found[kind, name])
        yield Suite(kind, name, tests, len(found[kind, name]) - len(tests))


def _most_complete(tests: dict[Test, Scores]) -> dict[Test, Scores]:
    """The tests that all runs share or, where that gives more results, more tests on fewer runs.

    So one run that was cut short drops out, instead of shrinking the suite for all the others.
    """
    takers = {test: frozenset((arm, seed) for arm in each for seed in each[arm]) for test, each in tests.items()}
    counts = Counter(takers.values())
    runs = max(counts, key=lambda runs: len(runs) * sum(count for other, count in counts.items() if runs <= other))
    return {
        test: {arm: kept for arm in each if (kept := {s: v for s, v in each[arm].items() if (arm, s) in runs})}
        for test, each in tests.items()
        if runs <= takers[test]
    }
