"""Every arm and seed under every condition, on shared resamples of the images."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
import pandas as pd

from calib_lightning.base.hashing import derive_seed, digest
from calib_lightning.comparison.arms import Arm, Group, Replicate
from calib_lightning.metrics.paired import image_terms, image_weights, resampled
from calib_lightning.report.worst_case import worst_cases
from calib_lightning.runtime.console import progress
from calib_lightning.store.conditions import CLEAN, Condition
from calib_lightning.store.records import Record

_AT_ONCE = 64  # Records.

Scores = dict[Arm, dict[int, np.ndarray]]  # By seed, as `resampled` gives them.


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
