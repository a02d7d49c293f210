"""The numbers of a reliability diagram, apart from its drawing."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, gammaln, ndtri, softmax, stdtrit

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


def effective_trials(events: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Returns the number of independent rows whose mean would vary as much as that of `events` [N] or [N, C] does.

    With few `groups` [N] that variance is itself uncertain, which lowers the number further (Korn and Graubard 1998).
    """
    if groups is None:
        return np.full(events.shape[1:], len(events))
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rate, count, excess = events.mean(axis=0), len(sizes), np.zeros((len(sizes), *events.shape[1:]))
    np.add.at(excess, codes, events - rate)
    variance = np.square(excess).sum(axis=0) / len(events) ** 2 * count / max(count - 1, 1)
    trials = rate * (1 - rate) / np.maximum(variance, 1e-12) * (Z_95 / stdtrit(max(count - 1, 1), 0.975)) ** 2
    return np.where(variance > 1e-12, np.minimum(trials, len(events)), count)


def rate_interval(events: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the 95% interval of the mean of `events` [N] or [N, C], which are 0 or 1, and may be in `groups` [N]."""
    trials = effective_trials(events, groups)
    return clopper_pearson(events.sum(axis=0) * (trials / len(events)), trials)


def lower_rate_p_value(
    events: np.ndarray, groups: np.ndarray | None, other_events: np.ndarray, other_groups: np.ndarray | None
) -> float:
    """Tests whether the first `events` [N] are rarer than the others: Fisher's exact test on their effective trials."""
    if not len(events) or not len(other_events):
        return 1.0
    trials, other_trials = (
        round(float(effective_trials(*each))) for each in ((events, groups), (other_events, other_groups))
    )
    count, other_count = round(trials * events.mean()), round(other_trials * other_events.mean())
    # The hypergeometric distribution of the first count, given the total. scipy.stats takes a second to import.
    total = count + other_count
    possible = np.arange(max(0, total - other_trials), min(trials, total) + 1)
    log_weights = -sum(
        gammaln(cell + 1) for cell in (possible, trials - possible, total - possible, other_trials - total + possible)
    )
    return float(softmax(log_weights)[possible <= count].sum())


def reliability(
    confidence: np.ndarray, correct: np.ndarray, equal_mass: bool = False, groups: np.ndarray | None = None
) -> Reliability:
    """Bins rows that come by rising `confidence` [N], and that may be in `groups` [N]."""
    ones = np.ones((1, len(confidence)))
    ends = equal_mass_ends(confidence, ones) if equal_mass else equal_width_ends(confidence)
    sums = np.concatenate([bin_sums(ones * values, ends) for values in (1, confidence, correct)])
    count, total_confidence, right = sums[:, sums[0] > 0]
    bins = np.split(np.arange(len(correct)), count.cumsum().astype(int)[:-1])
    bands = np.array([rate_interval(correct[rows], None if groups is None else groups[rows]) for rows in bins])
    return Reliability(count.astype(int), total_confidence / count, right / count, *bands.T)
