"""Calibration error, reliability diagrams, and whether a model is miscalibrated by more than chance."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, sparse
from scipy.special import betaincinv, gammaln, ndtri, softmax, stdtrit

from calib_lightning.base import blocks

BINS = 15
_EDGES = np.arange(1, BINS) / BINS
_GRID = 512
_BISECTIONS = 12

Z_95 = float(ndtri(0.975))  # Standard deviations on each side of a 95% interval.

LEVEL = 0.05
_DRAWS = 1999


def equal_width_bins(confidence: np.ndarray) -> np.ndarray:
    """Each row's bin, for rows in any order."""
    return np.searchsorted(_EDGES, confidence)


def equal_width_ends(confidence: np.ndarray) -> np.ndarray:
    """The row after the last of each bin, [1, BINS]. Bins are closed on the right."""
    return np.append(np.searchsorted(confidence, _EDGES, side="right"), len(confidence))[None]


def equal_mass_ends(confidence: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The row after the last of each bin, [B, BINS]. Bins end at quantiles; equal confidences share a bin."""
    resamples, rows = counts.shape
    totals = counts.sum(axis=1, keepdims=True)
    # One running sum serves the whole batch.
    ranks = totals.cumsum(axis=0) - totals + np.ceil(np.arange(1, BINS + 1) * totals / BINS)
    places = np.searchsorted(counts.astype(np.int64).cumsum(), ranks.astype(np.int64))
    quantile_rows = places - rows * np.arange(resamples)[:, None]
    return np.searchsorted(confidence, confidence[quantile_rows], side="right")


def bin_sums(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Sums of `values` [B, N] over the bins that `ends` marks, [B, BINS]. Any past the last bin must be 0."""
    resamples, rows = values.shape
    ends = np.broadcast_to(ends, (resamples, BINS))
    starts = np.column_stack([np.zeros(resamples, int), ends[:, :-1]])
    filled, sums = starts < ends, np.zeros(ends.shape)
    sums[filled] = np.add.reduceat(values.ravel(), (starts + rows * np.arange(resamples)[:, None])[filled])
    return sums


def ece(gaps: np.ndarray, total: float | np.ndarray) -> np.ndarray:
    """Expected calibration error of the top label, from each bin's sum of confidence − correct."""
    return np.abs(gaps).sum(axis=1) / total


def mce(gaps: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The largest |confidence − accuracy| of a bin that is not empty."""
    return (np.abs(gaps) / np.maximum(sizes, 1)).max(axis=1)


def classwise_ece(probs: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mean over classes of the equal-width ECE of that class's probability (Kull et al. 2019)."""
    (rows, classes), total = probs.shape, np.zeros(len(counts))
    for some in blocks(classes, max(rows // 2, BINS * len(counts) // 4)):
        residuals = probs[:, some] - (labels[:, None] == np.arange(classes)[some])
        # Nearly every entry lies in the lowest bin, which is a dense product. The few others make a sparse one.
        above = probs[:, some] > _EDGES[0]
        row, column = above.nonzero()
        cell = column * BINS + equal_width_bins(probs[:, some][above])
        upper = counts @ sparse.csr_array((residuals[above], (row, cell)), shape=(rows, above.shape[1] * BINS))
        lowest = counts @ np.where(above, 0, residuals)
        total += np.abs(lowest).sum(axis=1) + np.abs(upper).sum(axis=1)
    return total / (counts.sum(axis=1) * classes)


def smooth_ece(confidence: np.ndarray, correct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """SmoothECE (Błasiok and Nakkiran 2024): the σ at which ∫ |Σᵢ K_σ(t, cᵢ) (cᵢ − correctᵢ)| dt / N equals σ.

    K_σ is the Gaussian reflected at 0 and 1, which is diagonal in the cosine basis. The integral falls as σ grows, so
    bisection finds the fixed point.
    """
    rows = len(confidence)
    cell = np.minimum((confidence * _GRID).astype(int), _GRID - 1)
    on_grid = sparse.csr_array(((confidence - correct) / counts[0].sum(), (np.arange(rows), cell)), shape=(rows, _GRID))
    # The grid limits the precision to about 1e-4, so float32 loses nothing here and halves the time.
    sums = counts @ on_grid * (counts[0].sum() / counts.sum(axis=1, keepdims=True))
    spectrum = fft.dct(np.ascontiguousarray(sums, dtype=np.float32))
    decay = (-0.5 * (np.pi * np.arange(_GRID)) ** 2).astype(np.float32)

    def error(sigma: np.ndarray) -> np.ndarray:
        kernel = np.exp(np.maximum(decay * sigma[:, None] ** 2, -30))  # The floor keeps slow denormals out.
        return np.abs(fft.idct(spectrum * kernel)).sum(axis=1)

    sigma = np.full(len(counts), 0.5, dtype=np.float32)
    for step in range(2, _BISECTIONS + 1):
        sigma += np.sign(error(sigma) - sigma) * 0.5**step
    return error(sigma).astype(np.float64)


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


_CELLS = 8 * BINS  # Rows of nearly one confidence are drawn together, so the cost does not grow with their number.


@dataclass(frozen=True)
class Consistency:
    gap: float  # Mean confidence minus accuracy.
    chance: float  # The largest gap that would not by itself reject calibration at the LEVEL.
    p_value: float  # Of the gap and the ECE together.


def consistency(confidence: np.ndarray, correct: np.ndarray, seed: int = 0) -> Consistency:
    """Draws whether each answer is right from its own `confidence` [N], as a calibrated model's would be.

    The gap finds a model that errs one way, and the ECE one that errs both ways. The smaller of their p-values is
    itself ranked among the draws, so that using both raises no more false alarms.
    """
    cells = np.searchsorted(np.arange(1, _CELLS) / _CELLS, confidence)
    sizes, expected, right = (np.bincount(cells, each, _CELLS) for each in (None, confidence, correct))
    drawn = np.random.default_rng(seed).binomial(sizes, (expected / np.maximum(sizes, 1)).clip(0, 1), (_DRAWS, _CELLS))
    gaps = (expected - np.vstack([right, drawn])).reshape(-1, BINS, _CELLS // BINS).sum(axis=2) / len(confidence)
    statistics = np.stack([np.abs(gaps.sum(axis=1)), np.abs(gaps).sum(axis=1)]).round(12)
    each = np.stack([_share_up_to(-row) for row in statistics])
    smaller = each.min(axis=0)
    joint = _share_up_to(smaller)
    passing = each[0] >= smaller[joint > LEVEL].min()
    return Consistency(float(gaps[0].sum()), float(statistics[0, passing].max()), float(joint[0]))


def _share_up_to(values: np.ndarray) -> np.ndarray:
    """For each value, the share of them all that are no larger."""
    return np.searchsorted(np.sort(values), values, side="right") / len(values)
