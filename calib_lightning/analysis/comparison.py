"""comparison.csv: every arm and seed on shared resamples of the images, with means and paired differences."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby, islice
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from calib_lightning.analysis.arms import Arm, ArmGroup, Replicate
from calib_lightning.analysis.labels import NORM_TITLES, budget_label
from calib_lightning.analysis.worst_case import worst_cases
from calib_lightning.base import derive_seed, digest, progress
from calib_lightning.corruptions import COMMON_CORRUPTIONS
from calib_lightning.metrics import (
    HEADLINE_METRICS,
    Difference,
    bootstrap_image_weights,
    image_metric_terms,
    paired_difference,
    resample_headline_metrics,
)
from calib_lightning.runs import CLEAN, Condition, Record, Records

_RECORDS_AT_ONCE = 64

ArmScores = dict[Arm, dict[int, np.ndarray]]  # By arm and seed: [metrics, 1 + B], as `resampled` gives them.

Kind = Literal["clean", "corrupted", "shifted", "attacked"]


@dataclass(frozen=True, order=True)
class Test:
    """A condition on certain images. With another limit or corruption seed, it is another test."""

    condition: Condition
    images: str
    n: int


def score_group(group: ArmGroup, resamples: int) -> dict[Test, ArmScores]:
    """Score every arm and seed on each of its tests, with the same resamples of the images.

    The tests include the worst case at each budget, over the white-box attacks that all attacked runs share.
    """
    replicates = [(arm, seed, arm.seeds[seed]) for arm in group.arms for seed in sorted(arm.seeds)]
    stores = [replicate.run.records for _, _, replicate in replicates]
    conditions_by_run = [replicate.run.records.conditions(replicate.info) for _, _, replicate in replicates]
    shared_attacks = _shared_white_box_attacks(conditions_by_run)
    _, _, first_replicate = replicates[0]
    weights = _Weights(_load(first_replicate, CLEAN).ids, resamples)
    scores: dict[Test, ArmScores] = defaultdict(lambda: defaultdict(dict))
    groups_by_test: dict[Test, np.ndarray | None] = {}

    def groups_of(record: Record) -> np.ndarray | None:
        test = _test_of(record)
        if test not in groups_by_test:
            groups_by_test[test] = _first_groups(stores, record)
        return groups_by_test[test]

    bar = progress(replicates, "Comparing", unit="predictor")
    for (arm, seed, replicate), conditions in zip(bar, conditions_by_run, strict=True):
        records = _records_to_score(replicate, conditions, shared_attacks)
        # Records of the same images have the same weights, so one product scores a batch of them.
        for _, same_images in groupby(records, lambda record: digest(record.ids, groups_of(record))):
            while batch := [
                (_test_of(record), record.ids, image_metric_terms(record.log_probs, record.labels))
                for record in islice(same_images, _RECORDS_AT_ONCE)
            ]:
                tests, ids, terms = zip(*batch, strict=True)
                batch_weights = weights.of(ids[0], groups_by_test[tests[0]])
                for test, values in zip(tests, resample_headline_metrics(terms, batch_weights), strict=True):
                    scores[test][arm][seed] = values
    return dict(scores)


@dataclass(frozen=True)
class Suite:
    """Tests of one kind that are averaged together, such as all the published corruptions."""

    kind: Kind
    name: str  # As in "corrupted images (published)".
    tests: dict[Test, ArmScores]
    left_out: int = 0  # Tests that only some runs have.

    def mean(self, level: float | None = None, shift: str | None = None) -> ArmScores:
        """Return the mean scores over all tests, or over those of one severity or budget, or of one corruption."""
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
        """The severities or the budgets, rising."""
        return sorted({_level(test) for test in self.tests})

    @property
    def shifts(self) -> list[str]:
        return list(dict.fromkeys(test.condition.shift for test in self.tests))

    def level_label(self, level: float) -> str:
        """Return a severity or a budget as it would be typed."""
        if self.kind != "attacked":
            return f"{level:g}"
        any_test = next(iter(self.tests))  # A suite has one norm.
        return budget_label(level, norm=any_test.condition.attack.removeprefix("worst_"))


def split_into_suites(scores: dict[Test, ArmScores]) -> Iterator[Suite]:
    """Yield the suites that these tests make up, the clean one first."""
    tests_by_suite: dict[tuple, dict[Test, ArmScores]] = defaultdict(dict)
    for test, test_scores in scores.items():
        if key := _suite_of(test):
            tests_by_suite[key][test] = test_scores
    for kind, name in sorted(tests_by_suite, key=lambda key: (get_args(Kind).index(key[0]), key[1])):
        tests = _most_complete(tests_by_suite[kind, name])
        yield Suite(kind, name, tests, len(tests_by_suite[kind, name]) - len(tests))


def summarise_seeds(seeds: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each metric's mean over seeds, and its sample standard deviation, which is NaN for one seed."""
    values = np.stack([seed_scores[:, 0] for seed_scores in seeds.values()])
    deviations = values.std(0, ddof=1) if len(values) > 1 else np.full(len(HEADLINE_METRICS), np.nan)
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
    return paired_difference([arm_scores[seed] for seed, _ in pairs], [other_scores[seed] for _, seed in pairs])


def arm_rows(group: ArmGroup, scores: ArmScores) -> Iterator[dict[str, Any]]:
    """Yield a row for each arm that has scores: its means over seeds, and its paired difference from its baseline."""
    for arm in group.arms:
        if arm not in scores:
            continue
        row: dict[str, Any] = {"predictor": arm.label, "seeds": len(scores[arm])}
        for metric, mean, deviation in zip(HEADLINE_METRICS, *summarise_seeds(scores[arm]), strict=True):
            row |= {metric: mean, f"{metric}_std": deviation}
        if (baseline := group.baseline(arm)) and (gap := compare_arms(scores, arm, baseline)):
            row |= {"baseline": baseline.label, "paired_seeds": gap.seeds}
            for metric, mean, margin in zip(HEADLINE_METRICS, gap.mean, gap.margin, strict=True):
                name = f"{metric}_difference"
                row |= {name: mean, f"{name}_low": mean - margin, f"{name}_high": mean + margin}
        yield row


def comparison_table(group: ArmGroup, group_suites: list[Suite], tests: dict[Test, ArmScores]) -> pd.DataFrame:
    """Return a group's rows of comparison.csv: each suite's mean, and then each single test."""
    sections: list[tuple[dict[str, Any], ArmScores]] = [({"suite": suite.name}, suite.mean()) for suite in group_suites]
    sections += [(asdict(test.condition) | {"n": test.n}, scores) for test, scores in tests.items()]
    table = pd.DataFrame(
        {"data": group.title, **columns, **row} for columns, scores in sections for row in arm_rows(group, scores)
    )
    first_columns = ["data", "predictor", "suite", "shift", "severity", "attack", "epsilon", "threat", "n"]
    return table[[*first_columns, *table.columns.drop(first_columns)]]


class _Weights:
    """Bootstrap weights that are the same for an image in every record, so that its shifted copies go together."""

    def __init__(self, clean_ids: np.ndarray, resamples: int) -> None:
        self._clean_index = pd.Index(clean_ids)
        self._resamples = resamples
        self._clean_weights = bootstrap_image_weights(len(clean_ids), resamples)
        self._cache = {digest(clean_ids): self._clean_weights}

    def of(self, ids: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Return the weights [N, 1 + B] of these images. The images of a group share theirs."""
        if groups is not None:
            return bootstrap_image_weights(groups.max() + 1, self._resamples)[groups]
        key = digest(ids)
        if key not in self._cache:
            rows = self._clean_index.get_indexer(ids)
            if (rows < 0).any():  # Published files may hold other images than the clean test set.
                self._cache[key] = bootstrap_image_weights(len(ids), self._resamples, derive_seed(0, key))
            else:
                self._cache[key] = self._clean_weights[rows]
        return self._cache[key]


def _shared_white_box_attacks(conditions_by_run: list[list[Condition]]) -> set[Condition]:
    """Return the white-box attacks that every run has, leaving aside the runs that have none."""
    attacks_by_run = []
    for conditions in conditions_by_run:
        if attacks := {condition for condition in conditions if condition.threat == "white_box"}:
            attacks_by_run.append(attacks)
    return set.intersection(*attacks_by_run) if attacks_by_run else set()


def _first_groups(stores: list[Records], record: Record) -> np.ndarray | None:
    """Return the groups of the record's images from the first run that has any, since all must get the same weights."""
    for store in stores:
        attributes = store.attributes(record.condition)
        has_same_images = not record.condition.is_test_set or attributes.inputs == record.inputs
        if has_same_images and attributes.groups:
            return attributes.groups_of(record.ids)
    return None


def _records_to_score(
    replicate: Replicate, conditions: list[Condition], shared_attacks: set[Condition]
) -> Iterator[Record]:
    """Yield the replicate's labelled records, and then the worst cases over the `shared_attacks`."""
    attacked = []
    for condition in conditions:
        if condition.is_outlier:
            continue
        record = _load(replicate, condition)
        yield record
        if record.condition in shared_attacks:
            attacked.append(record)
    yield from worst_cases(attacked, {condition.epsilon for condition in shared_attacks})


def _test_of(record: Record) -> Test:
    # An attack's `inputs` name the predictor that it was made on, so they differ from arm to arm.
    images = record.inputs if record.condition.attack == "none" else digest(record.ids)
    return Test(record.condition, images, len(record.ids))


def _load(replicate: Replicate, condition: Condition) -> Record:
    return replicate.run.records.load(replicate.info, condition)


def _level(test: Test) -> float:
    """Return the test's severity or, for an attack, its budget."""
    return test.condition.severity or test.condition.epsilon


def _suite_of(test: Test) -> tuple[Kind, str] | None:
    """Return the kind and the name of the test's suite. A single attack has none: only the worst case counts."""
    condition = test.condition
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


def _most_complete(tests: dict[Test, ArmScores]) -> dict[Test, ArmScores]:
    """Return the tests that all runs share or, where that gives more results, more tests on fewer runs.

    So one run that was cut short drops out, instead of shrinking the suite for all the others.
    """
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
        return {arm: by_seed for arm, by_seed in kept.items() if by_seed}

    return {test: of_kept_runs(scores) for test, scores in tests.items() if kept_runs <= runs_by_test[test]}
