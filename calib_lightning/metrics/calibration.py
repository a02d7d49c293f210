"""Calibration error, reliability diagrams, and whether a model is miscalibrated by more than chance."""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import betaincinv, gammaln, ndtri, softmax, stdtrit

from calib_lightning.base import block_slices

ECE_BINS = 15
Z_95 = float(ndtri(0.975))  # Standard deviations on each side of a 95% interval.
CALIBRATION_TEST_LEVEL = 0.05  # The significance level of the test of calibration.

_BIN_EDGES = np.arange(1, ECE_BINS) / ECE_BINS
_GRID_POINTS = 512  # The points at which SmoothECE's integral is evaluated.
_BISECTIONS = 12
_DRAWS = 1999  # Simulations of a calibrated model.
_CELLS = 8 * ECE_BINS  # Rows of nearly one confidence are drawn together, so the cost does not grow with their number.


def equal_width_bins(confidence: np.ndarray) -> np.ndarray:
    """Return each row's bin, for rows in any order."""
    return np.searchsorted(_BIN_EDGES, confidence)


def equal_width_ends(confidence: np.ndarray) -> np.ndarray:
    """Return the row after the last of each bin, [1, BINS], for rising `confidence`. Bins are closed on the right."""
    return np.append(np.searchsorted(confidence, _BIN_EDGES, side="right"), len(confidence))[None]


def equal_mass_ends(confidence: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the row after the last of each bin, [B, BINS], for rising `confidence` [N] and resamples `counts` [B, N].

    Bins end at quantiles, and equal confidences share a bin.
    """
    resamples, rows = counts.shape
    totals = counts.sum(axis=1, keepdims=True)
    # One running sum serves the whole batch.
    ranks = totals.cumsum(axis=0) - totals + np.ceil(np.arange(1, ECE_BINS + 1) * totals / ECE_BINS)
    places = np.searchsorted(counts.astype(np.int64).cumsum(), ranks.astype(np.int64))
    quantile_rows = places - rows * np.arange(resamples)[:, None]
    return np.searchsorted(confidence, confidence[quantile_rows], side="right")


def bin_sums(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the sums [B, BINS] of `values` [B, N] over the bins that `ends` marks. Any past the last must be 0."""
    resamples, rows = values.shape
    ends = np.broadcast_to(ends, (resamples, ECE_BINS))
    starts = np.column_stack([np.zeros(resamples, int), ends[:, :-1]])
    filled = starts < ends
    sums = np.zeros(ends.shape)
    sums[filled] = np.add.reduceat(values.ravel(), (starts + rows * np.arange(resamples)[:, None])[filled])
    return sums


def ece(gaps: np.ndarray, total: float | np.ndarray) -> np.ndarray:
    """Return the top label's expected calibration error [B], from each bin's sum of confidence − correct [B, BINS].

    ECE = Σ_bins |Σᵢ (confidenceᵢ − correctᵢ)| / N, where N is the `total` number of rows.
    """
    return np.abs(gaps).sum(axis=1) / total


def mce(gaps: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the maximum calibration error [B]: the largest |confidence − accuracy| of a bin that is not empty."""
    return (np.abs(gaps) / np.maximum(sizes, 1)).max(axis=1)


def classwise_ece(probs: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the mean over classes of the equal-width ECE of that class's probability (Kull et al. 2019), [B].

    That is Σₖ Σ_bins |Σᵢ (pᵢₖ − [k is row i's label])| / (N K), where rows are binned by pᵢₖ.
    """
    rows, classes = probs.shape
    total = np.zeros(len(counts))
    for block in block_slices(classes, max(rows // 2, ECE_BINS * len(counts) // 4)):
        residuals = probs[:, block] - (labels[:, None] == np.arange(classes)[block])
        # Nearly every entry lies in the lowest bin, which is a dense product. The few others make a sparse one.
        above = probs[:, block] > _BIN_EDGES[0]
        row, column = above.nonzero()
        cell = column * ECE_BINS + equal_width_bins(probs[:, block][above])
        upper = counts @ scipy.sparse.csr_array(
            (residuals[above], (row, cell)), shape=(rows, above.shape[1] * ECE_BINS)
        )
        lowest = counts @ np.where(above, 0, residuals)
        total += np.abs(lowest).sum(axis=1) + np.abs(upper).sum(axis=1)
    return total / (counts.sum(axis=1) * classes)


def smooth_ece(confidence: np.ndarray, correct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return SmoothECE [B] (Błasiok and Nakkiran 2024), which is the σ that solves this for confidences cᵢ:

        σ = ∫ |Σᵢ K_σ(t, cᵢ) (cᵢ − correctᵢ)| dt / N

    K_σ is the Gaussian reflected at 0 and 1, which is diagonal in the cosine basis. The integral falls as σ grows, so
    bisection finds the fixed point.
    """
    rows = len(confidence)
    cell = np.minimum((confidence * _GRID_POINTS).astype(int), _GRID_POINTS - 1)
    on_grid = scipy.sparse.csr_array(
        ((confidence - correct) / counts[0].sum(), (np.arange(rows), cell)), shape=(rows, _GRID_POINTS)
    )
    # The grid limits the precision to about 1e-4, so float32 loses nothing here and halves the time.
    sums = counts @ on_grid * (counts[0].sum() / counts.sum(axis=1, keepdims=True))
    spectrum = scipy.fft.dct(np.ascontiguousarray(sums, dtype=np.float32))
    decay = (-0.5 * (np.pi * np.arange(_GRID_POINTS)) ** 2).astype(np.float32)

    def error(sigma: np.ndarray) -> np.ndarray:
        widths, width_of_row = np.unique(sigma, return_inverse=True)  # Bisection leaves the resamples few of them.
        kernels = np.exp(np.maximum(decay * widths[:, None] ** 2, -30))  # The floor keeps slow denormals out.
        return np.abs(scipy.fft.idct(spectrum * kernels[width_of_row], overwrite_x=True)).sum(axis=1)

    sigma = np.full(len(counts), 0.5, dtype=np.float32)
    for step in range(2, _BISECTIONS + 1):
        sigma += np.sign(error(sigma) - sigma) * 0.5**step
    return error(sigma).astype(np.float64)


@dataclass(frozen=True)
class Reliability:
    """A reliability diagram, with one entry for each bin that is not empty.

    `low` and `high` bound a bin's accuracy at 95% (Clopper–Pearson).
    """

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
    """Return the exact 95% interval of a rate, from k `events` in n `trials`.

    It runs from the 2.5% quantile of Beta(k, n − k + 1) to the 97.5% quantile of Beta(k + 1, n − k).
    """
    others = trials - events
    low = betaincinv(events, others + 1, 0.025)
    high = betaincinv(events + 1, others, 0.975)
    return np.where(events > 0, low, 0), np.where(others > 0, high, 1)


def effective_trials(events: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return the number of independent rows whose mean would vary as much as that of `events` [N] or [N, C] does.

    With few `groups` [N] that variance is itself uncertain, which lowers the number further (Korn and Graubard 1998).
    For a rate p in G groups, with the normal and Student's quantiles z and t at 97.5%:

        trials = p (1 − p) / Var(p) × (z / t_{G−1})²
    """
    if groups is None:
        return np.full(events.shape[1:], len(events))
    _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rate = events.mean(axis=0)
    group_count = len(sizes)
    excess = np.zeros((group_count, *events.shape[1:]))
    np.add.at(excess, codes, events - rate)
    variance = np.square(excess).sum(axis=0) / len(events) ** 2 * group_count / max(group_count - 1, 1)
    trials = rate * (1 - rate) / np.maximum(variance, 1e-12) * (Z_95 / stdtrit(max(group_count - 1, 1), 0.975)) ** 2
    return np.where(variance > 1e-12, np.minimum(trials, len(events)), group_count)


def rate_interval(events: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the 95% interval of the mean of `events` [N] or [N, C], which are 0 or 1, and may be in `groups` [N]."""
    trials = effective_trials(events, groups)
    return clopper_pearson(events.sum(axis=0) * (trials / len(events)), trials)


def lower_rate_p_value(
    events: np.ndarray, groups: np.ndarray | None, other_events: np.ndarray, other_groups: np.ndarray | None
) -> float:
    """Return the p-value that `events` [N] are rarer than the others, by Fisher's exact test on effective trials."""
    if not len(events) or not len(other_events):
        return 1.0
    trials = round(float(effective_trials(events, groups)))
    other_trials = round(float(effective_trials(other_events, other_groups)))
    count, other_count = round(trials * events.mean()), round(other_trials * other_events.mean())
    # The hypergeometric distribution of the first count, given the total. scipy.stats takes a second to import.
    total = count + other_count
    possible = np.arange(max(0, total - other_trials), min(trials, total) + 1)
    log_weights = -sum(
        gammaln(cell + 1) for cell in (possible, trials - possible, total - possible, other_trials - total + possible)
    )
    return float(softmax(log_weights)[possible <= count].sum())


def bin_reliability(
    confidence: np.ndarray, correct: np.ndarray, equal_mass: bool = False, groups: np.ndarray | None = None
) -> Reliability:
    """Return the reliability diagram of rows that come by rising `confidence` [N], and may be in `groups` [N]."""
    ones = np.ones((1, len(confidence)))
    ends = equal_mass_ends(confidence, ones) if equal_mass else equal_width_ends(confidence)
    sums = np.concatenate([bin_sums(ones * values, ends) for values in (1, confidence, correct)])
    count, total_confidence, right = sums[:, sums[0] > 0]
    bins = np.split(np.arange(len(correct)), count.cumsum().astype(int)[:-1])
    bands = np.array([rate_interval(correct[rows], None if groups is None else groups[rows]) for rows in bins])
    return Reliability(count.astype(int), total_confidence / count, right / count, *bands.T)


@dataclass(frozen=True)
class Consistency:
    """The result of testing whether answers could have come from a calibrated model."""

    gap: float  # Mean confidence minus accuracy.
    chance: float  # The largest gap that would not by itself reject calibration at the LEVEL.
    p_value: float  # Of the gap and the ECE together.


def run_consistency_test(confidence: np.ndarray, correct: np.ndarray, seed: int = 0) -> Consistency:
    """Test calibration against draws in which each answer is right with its own `confidence` [N].

    The gap between mean confidence and accuracy finds a model that errs one way, and the ECE one that errs both ways.
    The smaller of their p-values is itself ranked among the draws, so that using both raises no more false alarms.
    """
    cells = np.searchsorted(np.arange(1, _CELLS) / _CELLS, confidence)
    sizes, expected, right = (np.bincount(cells, weights, _CELLS) for weights in (None, confidence, correct))
    drawn = np.random.default_rng(seed).binomial(sizes, (expected / np.maximum(sizes, 1)).clip(0, 1), (_DRAWS, _CELLS))
    # [1 + draws, BINS]. The first row is the real answers'.
    gaps = (expected - np.vstack([right, drawn])).reshape(-1, ECE_BINS, _CELLS // ECE_BINS).sum(axis=2) / len(
        confidence
    )
    statistics = np.stack([np.abs(gaps.sum(axis=1)), np.abs(gaps).sum(axis=1)]).round(12)  # The gap, and the ECE.
    p_values = np.stack([_share_up_to(-row) for row in statistics])
    smaller_p_values = p_values.min(axis=0)
    joint_p_values = _share_up_to(smaller_p_values)
    passing = p_values[0] >= smaller_p_values[joint_p_values > CALIBRATION_TEST_LEVEL].min()
    return Consistency(float(gaps[0].sum()), float(statistics[0, passing].max()), float(joint_p_values[0]))


def _share_up_to(values: np.ndarray) -> np.ndarray:
    """Return, for each value, the share of them all that are no larger."""
    return np.searchsorted(np.sort(values), values, side="right") / len(values)
