"""The numbers of a reliability diagram, apart from its drawing."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from calib_lightning.metrics.calibration import bin_sums, equal_mass_ends, equal_width_ends

Z_95 = float(ndtri(0.975))  # Standard deviations on each side of a 95% interval.


@dataclass(frozen=True)
class Reliability:
    """One entry for each bin that is not empty. `low` and `high` bound its accuracy at 95% (Clopper–Pearson)."""

    count: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def overconfidence(self) -> float:
        """Mean confidence minus accuracy, over all rows."""
        return float(np.average(self.confidence - self.accuracy, weights=self.count))


def clopper_pearson(events: np.ndarray, trials: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """The exact 95% interval of a rate."""
    others = trials - events
    low, high = betaincinv(events, others + 1, 0.025), betaincinv(events + 1, others, 0.975)
    return np.where(events > 0, low, 0), np.where(others > 0, high, 1)


def rate_interval(events: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The 95% interval of the mean of `events` [N] or [N, C], which are 0 or 1.

    In `groups` [N] they count as the number of independent rows that would vary as much (Korn and Graubard 1998).
    """
    if groups is None:
        return clopper_pearson(events.sum(axis=0), len(events))
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rate, count, excess = events.mean(axis=0), len(sizes), np.zeros((len(sizes), *events.shape[1:]))
    np.add.at(excess, codes, events - rate)
    variance = np.square(excess).sum(axis=0) / len(events) ** 2 * count / max(count - 1, 1)
    trials = rate * (1 - rate) / np.maximum(variance, 1e-12) * (Z_95 / stdtrit(max(count - 1, 1), 0.975)) ** 2
    trials = np.where(variance > 1e-12, np.minimum(trials, len(events)), count)
    return clopper_pearson(rate * trials, trials)


def reliability(confidence: np.ndarray, correct: np.ndarray, equal_mass: bool = False) -> Reliability:
    """Bin rows that come by rising `confidence` [N]."""
    ones = np.ones((1, len(confidence)))
    ends = equal_mass_ends(confidence, ones) if equal_mass else equal_width_ends(confidence)
    sums = np.concatenate([bin_sums(ones * values, ends) for values in (1, confidence, correct)])
    count, total_confidence, right = sums[:, sums[0] > 0]
    return Reliability(count.astype(int), total_confidence / count, right / count, *clopper_pearson(right, count))
