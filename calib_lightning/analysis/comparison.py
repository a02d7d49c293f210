"""comparison.csv: every arm and seed on shared resamples of the images, with means and paired differences."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby, islice
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from calib_lightning.analysis.arms import Arm, Group, Replicate
from calib_lightning.analysis.labels import NORMS, budget_label
from calib_lightning.analysis.worst_case import worst_cases
from calib_lightning.base import derive_seed, digest, progress
from calib_lightning.corruptions import COMMON
from calib_lightning.metrics import HEADLINE, Difference, difference, image_terms, image_weights, resampled
from calib_lightning.runs import CLEAN, Condition, Record

_AT_ONCE = 64  # Records.

Scores = dict[Arm, dict[int, np.ndarray]]  # By seed, as `resampled` gives them.

Kind = Literal["clean", "corrupted", "shifted", "attacked"]


@dataclass(frozen=True, order=True)
class Test:
    """A condition on certain images. With another limit or corruption seed, it is another test."""

    condition: Condition
    images: str
    n: int


class _Weights:
    """An image has the same weights in every record, so that its corrupted and attacked copies go together."""

    def __init__(self, ids: np.ndarray, resamples: int) -> None:
        self._index, self._resamples = pd.Index(ids), resamples
        self._known = {digest(ids): image_weights(len(ids), resamples)}

    def of(self, ids: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """The images of a group share theirs."""
        if groups is not None:
            return image_weights(groups.max() + 1, self._resamples)[groups]
        if (key := digest(ids)) not in self._known:
            rows, whole = self._index.get_indexer(ids), next(iter(self._known.values()))
            # Published files may hold other images than the clean test set.
            own = (rows < 0).any()
            self._known[key] = image_weights(len(ids), self._resamples, derive_seed(0, key)) if own else whole[rows]
        return self._known[key]


def score_group(group: Group, resamples: int) -> dict[Test, Scores]:
    """It includes the worst case at each budget, over the white-box attacks that all attacked runs share."""
    replicates = [(arm, seed, arm.seeds[seed]) for arm in group.arms for seed in sorted(arm.seeds)]
    conditions = [each.run.records.conditions(each.info) for *_, each in replicates]
    white_box = [found for own in conditions if (found := {each for each in own if each.threat == "white_box"})]
    shared = set.intersection(*white_box) if white_box else set()
    weights = _Weights(_load(replicates[0][2], CLEAN).ids, resamples)
    scores: dict[Test, Scores] = defaultdict(lambda: defaultdict(dict))

    stores, known = [each.run.records for *_, each in replicates], {}  # type: ignore[var-annotated]

    def groups_of(record: Record) -> np.ndarray | None:
        """From the first run that has any for these images, since all must get the same weights."""
        if (test := _test(record)) not in known:
            found = (each.attributes(record.condition) for each in stores)
            fitting = (each for each in found if not record.condition.is_test_set or each.inputs == record.inputs)
            known[test] = next((each.groups_of(record.ids) for each in fitting if each.groups), None)
        return known[test]

    bar = progress(replicates, "Comparing", unit="predictor")
    for (arm, seed, replicate), own in zip(bar, conditions, strict=True):
        described = ((each, (each.ids, groups_of(each))) for each in _records(replicate, own, shared))
        for _, alike in groupby(described, lambda pair: digest(*pair[1])):
            while batch := [(_test(r), of, image_terms(r.log_probs, r.labels)) for r, of in islice(alike, _AT_ONCE)]:
                tests, images, terms = zip(*batch, strict=True)
                for test, values in zip(tests, resampled(terms, weights.of(*images[0])), strict=True):
                    scores[test][arm][seed] = values
    return dict(scores)


def _records(replicate: Replicate, conditions: list[Condition], shared: set[Condition]) -> Iterator[Record]:
    attacks = []
    for record in (_load(replicate, condition) for condition in conditions if not condition.is_outlier):
        yield record
        attacks += [record] * (record.condition in shared)
    yield from worst_cases(attacks, {condition.epsilon for condition in shared})


def _test(record: Record) -> Test:
    # An attack's `inputs` name the predictor that it was made on, so they differ from arm to arm.
    images = record.inputs if record.condition.attack == "none" else digest(record.ids)
    return Test(record.condition, images, len(record.ids))


def _load(replicate: Replicate, condition: Condition) -> Record:
    return replicate.run.records.load(replicate.info, condition)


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
