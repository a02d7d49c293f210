"""Every arm and seed of a comparison, scored on shared resamples of the images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice

import numpy as np

from calib_lightning.analysis.arms import Arm, ArmGroup, Replicate
from calib_lightning.analysis.compared_metrics import DETECTION_METRICS, measure_built_in
from calib_lightning.analysis.custom_metrics import CustomValues
from calib_lightning.analysis.cuts import decision_rule, fit_decision
from calib_lightning.analysis.same_images import ImageWeights
from calib_lightning.analysis.worst_case import worst_cases
from calib_lightning.base import digest, load_preset, progress
from calib_lightning.metrics import (
    HEADLINE_METRICS,
    SCREENING_METRICS,
    image_metric_terms,
    resample_detection,
    resample_headline_metrics,
)
from calib_lightning.runs import CLEAN, Condition, Decision, Record

_RECORDS_AT_ONCE = 64


class ArmScores(dict[Arm, dict[int, np.ndarray]]):
    """Scores by arm and seed, each [metrics, 1 + B]: the estimate, and then its resamples."""

    def __init__(self, scores: Mapping[Arm, dict[int, np.ndarray]], groups: int | None) -> None:
        super().__init__(scores)
        self.groups = groups  # How many groups the images were resampled in, if not one by one.


@dataclass(frozen=True, order=True)
class Test:
    """A condition on certain images. With another limit or corruption seed, it is another test."""

    condition: Condition
    images: str
    metrics: tuple[str, ...]  # The rows of its scores.
    keys: np.ndarray = field(compare=False, repr=False)  # Of the images that it was made from, rising.
    groups: int | None = field(compare=False)  # How many they fall into, if they are in groups.
    score: str = ""  # The uncertainty by which outliers are told from the clean images.

    @property
    def n(self) -> int:
        return len(self.keys)


class Scorer:
    """Scores a group's arms on these `metrics`. An image has the same weights for every arm, seed and condition."""

    def __init__(self, group: ArmGroup, resamples: int, metrics: Sequence[str] = tuple(HEADLINE_METRICS)) -> None:
        self._images = group.images
        self._metrics = tuple(metrics)
        self._weights = ImageWeights(resamples)
        self._replicates = [(arm, seed, arm.seeds[seed]) for arm in group.arms for seed in sorted(arm.seeds)]
        self._stores = list(dict.fromkeys(replicate.run.records for _, _, replicate in self._replicates))
        self._conditions = [replicate.run.records.conditions(replicate.info) for _, _, replicate in self._replicates]

    def labelled_tests(self) -> dict[Test, ArmScores]:
        """Score the labelled images, and the worst case over the white-box attacks that all attacked runs share."""
        shared_attacks = _shared_white_box_attacks(self._conditions)
        scores: dict[Test, ArmScores] = {}
        bar = progress(self._replicates, "Comparing", unit="predictor")
        for (arm, seed, replicate), conditions in zip(bar, self._conditions, strict=True):
            for test, values in self._score(replicate, _labelled_records(replicate, conditions, shared_attacks)):
                scores.setdefault(test, ArmScores({}, test.groups)).setdefault(arm, {})[seed] = values
        return scores

    def outlier_tests(self) -> dict[Test, ArmScores]:
        """Score how well each uncertainty tells each set of outliers from the clean images."""
        scores: dict[Test, ArmScores] = {}
        for (arm, seed, replicate), conditions in zip(self._replicates, self._conditions, strict=True):
            for condition in conditions:
                if condition.is_outlier:
                    for test, values in self._score_detection(replicate, _load(replicate, condition)):
                        scores.setdefault(test, ArmScores({}, test.groups)).setdefault(arm, {})[seed] = values
        return scores

    def clean_part(self, test: Test, scores: ArmScores) -> ArmScores | None:
        """Score the arms and seeds of `scores` on the originals of the test's images, or return None without them."""
        clean_scores = ArmScores({arm: {} for arm in scores}, scores.groups)
        for arm, seeds in scores.items():
            for seed in seeds:
                clean = _load(arm.seeds[seed], CLEAN)
                rows = np.isin(self._images.keys(arm.seeds[seed].run.records, clean), test.keys)
                if rows.sum() < test.n:
                    return None
                part = clean.select(rows)
                ((_, clean_scores[arm][seed]),) = self._score(arm.seeds[seed], [part])
        return clean_scores

    def _score(self, replicate: Replicate, records: Iterable[Record]) -> Iterator[tuple[Test, np.ndarray]]:
        """Yield each record's test and its scores [metrics, 1 + B]."""
        store = replicate.run.records
        custom = CustomValues(store)
        decision = _decision_of(replicate) if set(self._metrics).intersection(SCREENING_METRICS) else None
        described = ((record, *self._keys_and_groups(replicate, record)) for record in records)
        # Records of the same images have the same weights, so one product gives the headline metrics of a batch.
        for _, same_images in groupby(described, lambda entry: digest(*entry[1:])):
            _, keys, groups = first = next(same_images)
            weights = self._weights.of(keys, groups)
            sorted_keys = np.sort(keys)
            group_count = _count_groups(groups)
            measured = (
                (
                    Test(record.condition, self._images.name(store, record), self._metrics, sorted_keys, group_count),
                    image_metric_terms(record.log_probs, record.labels),
                    measure_built_in(self._metrics, decision, record, weights) | custom.resampled(record, weights),
                )
                for record, _, _ in chain([first], same_images)
            )
            unknown = np.full(weights.shape[1], np.nan)
            while batch := list(islice(measured, _RECORDS_AT_ONCE)):
                tests, terms, others = zip(*batch, strict=True)
                for test, headline, values in zip(
                    tests, resample_headline_metrics(terms, weights), others, strict=True
                ):
                    values |= dict(zip(HEADLINE_METRICS, headline, strict=True))
                    yield test, np.stack([values.get(metric, unknown) for metric in self._metrics])

    def _score_detection(self, replicate: Replicate, outliers: Record) -> Iterator[tuple[Test, np.ndarray]]:
        """Yield a test and its scores [3, 1 + B] for each uncertainty."""
        clean = _load(replicate, CLEAN)
        clean_keys, groups = self._keys_and_groups(replicate, clean)
        keys = self._images.keys(replicate.run.records, outliers)
        weights = self._weights.of(clean_keys, groups), self._weights.of(keys, None)
        images = self._images.name(replicate.run.records, outliers)
        for name, scores in outliers.uncertainties.items():
            if name in clean.uncertainties:
                values = resample_detection(clean.uncertainties[name], scores, *weights)
                test = Test(outliers.condition, images, DETECTION_METRICS, np.sort(keys), _count_groups(groups), name)
                yield test, np.stack([values[metric] for metric in DETECTION_METRICS])

    def _keys_and_groups(self, replicate: Replicate, record: Record) -> tuple[np.ndarray, np.ndarray | None]:
        keys = self._images.keys(replicate.run.records, record)
        return keys, self._images.groups(self._stores, record.condition, keys)


def score_group(
    group: ArmGroup, resamples: int, metrics: Sequence[str] = tuple(HEADLINE_METRICS)
) -> dict[Test, ArmScores]:
    """Score every arm and seed on each of its tests of labelled images, with the same resamples of them."""
    return Scorer(group, resamples, metrics).labelled_tests()


def _shared_white_box_attacks(conditions_by_run: list[list[Condition]]) -> set[Condition]:
    """Return the white-box attacks that every run has, leaving aside the runs that have none."""
    attacks_by_run = []
    for conditions in conditions_by_run:
        if attacks := {condition for condition in conditions if condition.threat == "white_box"}:
            attacks_by_run.append(attacks)
    return set.intersection(*attacks_by_run) if attacks_by_run else set()


def _labelled_records(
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


def _decision_of(replicate: Replicate) -> Decision | None:
    """Return the replicate's decision, as its own run's report has it."""
    records = replicate.run.records
    if (rule := decision_rule(records)) is None:
        return None
    abstention = replicate.run.read_config().get("abstention") or load_preset("abstention")
    return fit_decision(records, replicate.info, rule, abstention["confidence"]).certified


def _count_groups(groups: np.ndarray | None) -> int | None:
    return None if groups is None else len(np.unique(groups))


def _load(replicate: Replicate, condition: Condition) -> Record:
    return replicate.run.records.load(replicate.info, condition)
