"""The metrics that a comparison can show. To add one, write a `Measure` and give it a line in `_BUILT_IN`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from calib_lightning.base import block_slices
from calib_lightning.metrics import (
    SCREENING_METRICS,
    Outcomes,
    measure_resamples,
    measure_screening,
    resample_detection,
)
from calib_lightning.runs import Decision, Record

Better = Literal["higher", "lower"]
# From a predictor's decision, a record, and whole weights [N, 1 + B] of its images, to values [1 + B] by metric. The
# first column of weights is all ones. A metric that the record cannot have is left out.
Measure = Callable[[Decision | None, Record, np.ndarray], dict[str, np.ndarray]]

DETECTION_METRICS = ("auroc", "aupr", "fpr95")  # Of outliers, as in ood.csv.
_ATTACK_DETECTION_PREFIX = "auroc_"  # Before a score's name, in results.csv.


@dataclass(frozen=True)
class ComparedMetric:
    """How a metric is measured, and how it is read."""

    measure: Measure | None = None  # None for those that are measured elsewhere.
    better: Better | None = None
    is_share: bool = False  # Whether it can be shown in per cent.


def _brier(decision: Decision | None, record: Record, weights: np.ndarray) -> dict[str, np.ndarray]:
    if not record.has_every_class:
        return {}
    outcomes = Outcomes.from_logits(record.log_probs, record.labels)
    return {"brier": outcomes.brier() @ weights[outcomes.rows] / weights.sum(axis=0)}


def _summary(decision: Decision | None, record: Record, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Measure all that results.csv has for every record, on a few resamples at a time."""
    outcomes = Outcomes.from_logits(record.log_probs, record.labels)
    counts = weights[outcomes.rows].T
    blocks = [measure_resamples(outcomes, counts[block].astype(float, "C")) for block in block_slices(*counts.shape)]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _attack_success(decision: Decision | None, record: Record, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Measure the accuracy before an attack, and what the attack did to the images that were right."""
    if "clean_log_probs" not in record.extras:
        return {}
    was_right = record.extras["clean_log_probs"].argmax(axis=1) == record.labels
    kept = weights[was_right].astype(float)
    totals = kept.sum(axis=0)
    values = {"clean_accuracy": totals / weights.sum(axis=0)}
    values["success_rate"] = 1 - record.correct[was_right] @ kept / np.where(totals > 0, totals, np.nan)
    if "smallest_distance" in record.extras:
        distances = record.extras["smallest_distance"][was_right]
        medians = np.array([np.median(distances.repeat(row)) if row.any() else np.nan for row in kept.T.astype(int)])
        values["median_distance"] = np.where(np.isfinite(medians), medians, np.nan)
    return values


def _attack_detection(decision: Decision | None, record: Record, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Measure how well each score tells the attacked images from their originals."""
    return {
        _ATTACK_DETECTION_PREFIX + name: resample_detection(clean_scores, scores, weights, weights)["auroc"]
        for name, scores in record.uncertainties.items()
        if (clean_scores := record.extras.get(f"clean_{name}")) is not None
    }


def _screening(decision: Decision | None, record: Record, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Measure how well the positive class is found, at the predictor's own cut."""
    if decision is None or not decision.positive:
        return {}
    log_odds = decision.log_odds(record.log_probs)
    is_positive = decision.is_positive(record.labels)
    is_flagged = decision.is_positive(decision.answers(record.log_probs))
    blocks = [
        measure_screening(log_odds, is_positive, is_flagged, weights.T[block].astype(float), decision.prevalence)
        for block in block_slices(*weights.T.shape)
    ]
    return {name: np.concatenate([block[name] for block in blocks]) for name in SCREENING_METRICS}


_BUILT_IN = {
    "accuracy": ComparedMetric(None, "higher", is_share=True),
    "nll": ComparedMetric(None, "lower"),
    "ece": ComparedMetric(None, "lower", is_share=True),
    "brier": ComparedMetric(_brier, "lower"),
    "balanced_accuracy": ComparedMetric(_summary, "higher", is_share=True),
    "confidence": ComparedMetric(_summary, is_share=True),
    "mce": ComparedMetric(_summary, "lower", is_share=True),
    "ece_equal_mass": ComparedMetric(_summary, "lower", is_share=True),
    "ece_classwise": ComparedMetric(_summary, "lower", is_share=True),
    "ece_smooth": ComparedMetric(_summary, "lower", is_share=True),
    "aurc": ComparedMetric(_summary, "lower", is_share=True),
    "augrc": ComparedMetric(_summary, "lower", is_share=True),
    **dict.fromkeys(SCREENING_METRICS, ComparedMetric(_screening, "higher", is_share=True)),
    "clean_accuracy": ComparedMetric(_attack_success, "higher", is_share=True),
    "success_rate": ComparedMetric(_attack_success, "lower", is_share=True),
    "median_distance": ComparedMetric(_attack_success, "higher"),
}
_OF_OUTLIERS = {
    "aupr": ComparedMetric(None, "higher", is_share=True),
    "fpr95": ComparedMetric(None, "lower", is_share=True),
}
COMPARED_METRICS = list(_BUILT_IN)


def compared_metric(name: str) -> ComparedMetric:
    """Return what is known of a metric, which for a user's own is nothing."""
    if name.startswith(_ATTACK_DETECTION_PREFIX):
        return ComparedMetric(_attack_detection, "higher", is_share=True)
    return _BUILT_IN.get(name) or _OF_OUTLIERS.get(name, ComparedMetric())


def measure_built_in(
    names: Sequence[str], decision: Decision | None, record: Record, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the values [1 + B] of at least those of the metrics that have a `Measure`, and that the record has."""
    values: dict[str, np.ndarray] = {}
    for measure in dict.fromkeys(compared_metric(name).measure for name in names):
        if measure:
            values |= measure(decision, record, weights)
    return values
