"""The answers that thresholds rest on: those of the validation and holdout images, or the out-of-fold ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from calib_lightning.base import derive_seed, digest
from calib_lightning.metrics import pick_one_per_group
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION, PredictorInfo, Record, Records

PRETRAINED_ON_HOLDOUT = (
    "Its pretrained weights have probably seen the held-out images, so those can promise nothing. "
    "task=calibrate certifies its bundle on labelled images that are new to it."
)


@dataclass(frozen=True)
class HeldOut:
    """One predictor's answers for images that it was not trained on."""

    validation: Record | None  # It proposes thresholds. Cross-validation has none, and proposes them without labels.
    holdout: Record  # It certifies one. Under cross-validation these are the out-of-fold answers.
    groups: np.ndarray | None = None  # [N], of the holdout's images.

    @classmethod
    def of(cls, records: Records, predictor: PredictorInfo) -> Self | None:
        """Return the predictor's held-out answers, or None if it has none that a threshold could rest on."""
        about = records.about()
        is_cross_validated = bool(about.folds)
        holdout = records.find(predictor, VALIDATION if is_cross_validated else HOLDOUT)
        if holdout is None or about.was_pretrained_on_holdout:
            return None
        return cls(
            None if is_cross_validated else records.load(predictor, VALIDATION), holdout, records.groups(holdout)
        )

    @property
    def is_cross_validated(self) -> bool:
        return self.validation is None


def one_image_per_group(record: Record, groups: np.ndarray | None) -> Record:
    """Return the record with one random image of each group, so that its images are independent.

    Which one depends on no predictor's answers.
    """
    if groups is None:
        return record
    return record.select(pick_one_per_group(groups, derive_seed(0, "guarantee", digest(record.ids))))


def class_counts(records: Records, predictor: PredictorInfo) -> np.ndarray | None:
    """Return the images [K] of each class that stand for the predictor's prior, or None if it lacks every class.

    They are the training set's or, where that is not known, the validation or else the test images'.
    """
    counts = np.array(records.about().training_counts)
    if counts.any():
        return counts
    record = records.find(predictor, VALIDATION) or records.load(predictor, CLEAN)
    if not record.has_every_class:
        return None
    return np.bincount(record.labels[record.labels >= 0], minlength=record.log_probs.shape[1])
