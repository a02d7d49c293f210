"""What deferring uncertain answers gains, by the selective accuracy of Pautsch et al."""

from collections.abc import Callable

import numpy as np

from calib_lightning.analysis import risk_coverage
from calib_lightning.metrics.paired import bootstrap_image_weights
from calib_lightning.report.selective import preferred_score
from calib_lightning.runs import Record

# The paper does not say how its threshold is chosen. Both of these see only clean validation images.
THRESHOLDS: dict[str, Callable[[Record], float]] = {
    "best on validation": lambda record: risk_coverage(record, preferred_score(record)).best_threshold(),
    "defers 5% of validation": lambda record: float(np.quantile(uncertainty(record), 0.95)),
}


def uncertainty(record: Record) -> np.ndarray:
    """Return each answer's uncertainty [N], by the score that is most particular to the record's method."""
    return record.uncertainties[preferred_score(record)]


def selective_gain(correct: np.ndarray, deferred: np.ndarray, resamples: int) -> np.ndarray:
    """Return selective minus plain accuracy, [1 + B]. Deferring wins a wrong answer, and loses a right one."""
    weights = bootstrap_image_weights(len(correct), resamples).astype(np.float64)
    return np.where(deferred, np.where(correct, -1, 1), 0) @ weights / weights.sum(0)
