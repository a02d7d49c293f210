"""What `task=monitor` finds, as sentences and as monitor.json."""

import json
from dataclasses import asdict, dataclass

import numpy as np

from calib_lightning.base import newest_format_of
from calib_lightning.metrics import clopper_pearson

NO_GUARANTEE = "That is an estimate and no guarantee: with no labels, every estimator can be wrong."
_CHANGES_NAMED = 3
_NOTABLE_GAIN = 0.05  # A rise in a class's share that is worth a mention even where the images have changed.
_NOTABLY_FEWER = 0.95  # Groups and copies are mentioned if they leave at most this share of the images.


@dataclass(frozen=True)
class DriftTest:
    """The result of comparing one statistic between the new images and the reference images."""

    p_value: float  # Times the number of tests.
    beyond_class_shares: float | None  # The same, against reference images in the new class shares.
    above_median: float | None  # The share of new images above the median of those.


@dataclass(frozen=True)
class StrangeImage:
    """One of the new images that are least like the reference images."""

    path: str
    label: str
    confidence: float
    novelty: float
    unknown: bool | None


@dataclass(frozen=True)
class LabelledAccuracy:
    """The accuracy on a batch by the labels of a random sample of it, with a 95% interval."""

    labels: int
    skipped: int  # The images with no label that were listed before the last one that has one.
    accuracy: float
    low: float
    high: float


@dataclass(frozen=True)
class StreamState:
    """What all the batches in one folder show together."""

    batches: int
    number: int  # Of this batch, counting from 1.
    counted: int  # Its independent images whose file and group are in no earlier batch.
    counted_in_all: int
    batches_with_drift: int
    alarm: bool
    alarm_batch: int | None  # The number of the batch that raised it.
    change: str | None  # The strongest one, at that batch.
    log10_evidence: float
    log10_threshold: float


@dataclass(frozen=True)
class Monitored:
    """What the monitor found in a set of unlabelled images. The fields are the keys of monitor.json."""

    predictor: str
    images: int
    sampled: int  # Of them, for the tests and the estimates.
    independent: int  # Of those, with each group and each set of copies as one.
    drift: bool
    drift_p_value: float
    false_alarm_rate: float
    changed: list[str]  # The tests whose drift the class shares do not explain.
    estimated_accuracy: float | None
    estimated_accuracy_low: float | None
    estimated_accuracy_high: float | None
    estimators: dict[str, float]
    no_estimate_because: str | None
    class_shares: dict[str, float]
    unknown_share: float | None
    unknown_rate: float
    reference_images: int
    reference_accuracy: float
    reference_class_shares: dict[str, float]
    tests: dict[str, DriftTest]
    strangest: list[StrangeImage]
    labelled: LabelledAccuracy | None = None
    stream: StreamState | None = None  # Only the task keeps a history.

    @property
    def sentences(self) -> list[str]:
        """The findings in plain words, one entry for each subject that there is something to say about."""
        parts = (
            self._on_groups(),
            self._on_drift(),
            self._on_labels(),
            self._on_accuracy(),
            self._on_shares(),
            self._on_unknown(),
            self._on_stream(),
        )
        return [sentence for sentence in parts if sentence]

    def as_json(self) -> str:
        """Return the text of monitor.json."""
        document = {
            "made_by": "task=monitor",
            "format": newest_format_of("monitor"),
            **asdict(self),
            "sentences": self.sentences,
        }
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"

    def _on_groups(self) -> str:
        if self.independent > _NOTABLY_FEWER * self.sampled:
            return ""
        return f"The {self.sampled:,} images count as {self.independent:,}, since groups and near copies count once."

    def _on_drift(self) -> str:
        reference = f"the {self.reference_images:,} that the bundle was calibrated on"
        test = f"a test that raises a false alarm at most {100 * self.false_alarm_rate:.3g}% of the time"
        if not self.drift:
            return f"No drift: {test} cannot tell these images from {reference}. It can miss a small shift."
        how = "New class shares explain that, with no sign of a change in the images themselves."
        if self.changed:
            changes = ", ".join(self._describe_change(name) for name in self.changed[:_CHANGES_NAMED])
            how = f"The largest changes are: {changes}."
        return f"Drift: these images differ from {reference}, by {test}. {how} No guarantee holds for them."

    def _describe_change(self, name: str) -> str:
        return f"{name} is {'higher' if (self.tests[name].above_median or 0) > 0.5 else 'lower'}"

    def _on_labels(self) -> str:
        if (labelled := self.labelled) is None:
            return ""
        interval = f"95% interval {labelled.low:.1%} to {labelled.high:.1%}"
        if labelled.labels == self.images:
            interval = "every image is labelled"
        sentence = (
            f"By your labels for {labelled.labels:,} of them, its accuracy is {labelled.accuracy:.1%} ({interval}), "
            f"against {self.reference_accuracy:.0%} in validation."
        )
        if labelled.skipped:
            sentence += f" That holds only if the rows that you skipped ({labelled.skipped:,}) are like the others."
        return sentence

    def _on_accuracy(self) -> str:
        if self.labelled and self.no_estimate_because:
            return ""
        if self.labelled:
            return (
                f"With no labels, the estimate is {self.estimated_accuracy:.0%} ({self.estimated_accuracy_low:.0%} to "
                f"{self.estimated_accuracy_high:.0%}), and has no guarantee."
            )
        if self.no_estimate_because:
            return f"Its accuracy on them is unknown: {self.no_estimate_because}. Only labels can tell."
        return (
            f"Its accuracy on them is about {self.estimated_accuracy:.0%} ({self.estimated_accuracy_low:.0%} to "
            f"{self.estimated_accuracy_high:.0%}), against {self.reference_accuracy:.0%} in validation. {NO_GUARANTEE}"
        )

    def _on_shares(self) -> str:
        gains = {name: share - self.reference_class_shares[name] for name, share in self.class_shares.items()}
        name = max(gains, key=lambda name: gains[name])
        if not self.drift or (self.changed and gains[name] < _NOTABLE_GAIN):
            return ""
        rise = f"from {self.reference_class_shares[name]:.0%} to about {self.class_shares[name]:.0%}"
        doubt = " Badly damaged images can mimic that." if self.changed else ""
        return f"The class that has grown most is {name}, {rise}.{doubt}"

    def _on_unknown(self) -> str:
        if self.unknown_share is None:
            return ""
        sentence = (
            f"It marks {self.unknown_share:.1%} as unknown, against {100 * self.unknown_rate:.3g}% with no shift."
        )
        lowest_share, _ = clopper_pearson(np.round(self.unknown_share * self.images), self.images)
        if lowest_share > 2 * self.unknown_rate and not self.no_estimate_because and not self.labelled:
            sentence += " If those are of new classes, its accuracy is lower than estimated."
        return sentence

    def _on_stream(self) -> str:
        stream = self.stream
        if stream is None or stream.batches == 1:
            return ""
        place = (
            f"This is batch {stream.number:,} of {stream.batches:,}, of which {stream.batches_with_drift:,} had drift."
        )
        if stream.counted < _NOTABLY_FEWER * self.independent:
            place += f" It adds {stream.counted:,} images to the stream, where each file and each group counts once."
        test = (
            f"a test that raises a false alarm in at most {100 * self.false_alarm_rate:.3g}% of streams, however long"
        )
        if not stream.alarm:
            return f"{place} No stream alarm: {test}, finds no shift in their {stream.counted_in_all:,} images."
        alarm = f"{place} Stream alarm since batch {stream.alarm_batch:,}, by {test}: {stream.change}."
        return alarm if self.drift else f"{alarm} No guarantee holds while that lasts."
