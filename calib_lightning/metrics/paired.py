"""Differences between two methods, with an interval that allows for both the test images and the seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from calib_lightning.base import block_slices
from calib_lightning.metrics.calibration import ECE_BINS, Z_95, equal_width_bins
from calib_lightning.metrics.ranking import detection_metrics

_ROUNDING = 1e-12  # A smaller difference comes from summing the same values in another order.
_BISECTIONS = 30
_LARGEST_Z = 10  # Standard deviations, beyond which p-values are not told apart.
SIGNIFICANCE_LEVEL = 0.05  # That of a 95% interval.
HEADLINE_METRICS = ["accuracy", "nll", "ece"]  # As `resample_headline_metrics` orders them.


def bootstrap_image_weights(images: int, resamples: int, seed: int = 0) -> np.ndarray:
    """Return weights [N, 1 + B]: a column of ones, and then those of the Bayesian bootstrap (Rubin 1981).

    Unlike counts they are never zero, so any subset of the images can take its rows of the same resamples.
    """
    weights = np.random.default_rng(seed).standard_exponential((images, 1 + resamples), np.float32)
    weights[:, 0] = 1
    return weights


def poisson_counts(key: int, resamples: int) -> np.ndarray:
    """Return how often each resample [B] of the Poisson bootstrap draws the image with this key.

    It needs no other image, so runs that never meet draw alike. Fewer resamples are the first of these.
    """
    return np.random.default_rng(key % 2**64).poisson(size=resamples).astype(np.uint8)


def image_metric_terms(log_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's terms [3 + BINS, N], whose weighted sums give the headline metrics.

    The rows are one, correct, the NLL, and then a row for each bin with its images' confidence − correct.
    """
    rows = np.arange(len(labels))
    answers = log_probs.argmax(axis=1)
    confidence = np.exp(log_probs[rows, answers], dtype=np.float64)
    correct = answers == labels
    terms = np.zeros((3 + ECE_BINS, len(rows)), np.float32)
    terms[0] = 1
    terms[1] = correct
    terms[2] = np.where(labels < 0, np.nan, -log_probs[rows, labels])
    terms[3 + equal_width_bins(confidence), rows] = confidence - correct
    return terms


def resample_headline_metrics(terms: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return accuracy, NLL and ECE [R, 3, 1 + B] of R records of the same images. The first column is the estimate.

    One product for many records is several times quicker than one for each.
    """
    stacked = np.concatenate(terms)
    sums = (stacked @ weights).astype(np.float64)
    sums[:, 0] = stacked.sum(axis=1, dtype=np.float64)
    sums = sums.reshape(len(terms), 3 + ECE_BINS, -1)
    total_weight = sums[:, :1]
    correct_and_nll = sums[:, 1:3]
    calibration_gap = np.abs(sums[:, 3:]).sum(axis=1, keepdims=True)
    return np.concatenate([correct_and_nll, calibration_gap], axis=1) / total_weight


def resample_detection(
    in_distribution: np.ndarray, outliers: np.ndarray, in_weights: np.ndarray, outlier_weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return AUROC, AUPR and FPR95 [1 + B] of two sets of uncertainties, under their weights [N, 1 + B]."""
    levels, level_of_row = np.unique(np.concatenate([in_distribution, outliers]), return_inverse=True)

    def histogram(row_levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        rows = np.arange(len(row_levels))
        return (sparse.csr_array((np.ones(len(rows)), (row_levels, rows)), (len(levels), len(rows))) @ weights).T

    in_levels, outlier_levels = np.split(level_of_row, [len(in_distribution)])
    blocks = [
        detection_metrics(
            histogram(in_levels, in_weights[:, block]), histogram(outlier_levels, outlier_weights[:, block])
        )
        for block in block_slices(in_weights.shape[1], len(levels))
    ]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


@dataclass(frozen=True)
class Difference:
    """The paired difference between two methods. Each array has an entry for each metric."""

    mean: np.ndarray
    image_error: np.ndarray  # The standard error that the test images give. NaN with no resamples.
    seed_error: np.ndarray  # That of the mean over seeds. 0 for one seed.
    seeds: int
    groups: int | None = None  # How many groups the images were resampled in, if not one by one.

    @property
    def margin(self) -> np.ndarray:
        """Half of the 95% interval."""
        return self._margin_at(Z_95)

    @property
    def within_noise(self) -> np.ndarray:
        return np.abs(self.mean) <= self.margin

    @property
    def p_values(self) -> np.ndarray:
        """The level at which the interval just reaches zero. The margin grows with z, so bisection finds it."""
        z = np.full(len(self.mean), _LARGEST_Z / 2)
        for step in range(2, _BISECTIONS):
            z += np.where(self._margin_at(z) < np.abs(self.mean), _LARGEST_Z, -_LARGEST_Z) / 2**step
        return np.where(np.isnan(self.mean + self.margin), np.nan, 2 * special.ndtr(-z))

    def _margin_at(self, z: float | np.ndarray) -> np.ndarray:
        """Return √((z image_error)² + (t_{S−1} seed_error)²), where Student's t has the same tail as the normal z.

        G groups say as little of their own spread as G seeds would, so with groups t_{G−1} takes the place of z.
        """
        tail = special.ndtr(-z)
        image_quantile = z if self.groups is None else special.stdtrit(self.groups - 1, tail)
        seed_quantile = special.stdtrit(max(self.seeds - 1, 1), tail)
        return np.hypot(image_quantile * self.image_error, seed_quantile * self.seed_error)


def mean_with_error(scores: Sequence[np.ndarray], groups: int | None = None) -> Difference:
    """Return the mean over seeds of resampled `scores`, each [metrics, 1 + B], as its difference from zero.

    The images' error is the spread of the resampled mean. Resampling S seeds has a closed form, the standard error of
    their mean, but with few of them that is itself uncertain, so it gets Student's quantile:

        margin² = (z sd_resamples)² + (t_{S−1} sd_seeds)² / S
    """
    values = np.stack(scores)  # [S, metrics, 1 + B]
    seeds = len(values)
    estimates = values[..., 0]
    known = (resamples[np.isfinite(resamples)] for resamples in values[..., 1:].mean(0))
    image_error = np.array([resamples.std(ddof=1) if len(resamples) > 1 else np.nan for resamples in known])
    seed_error = estimates.std(0, ddof=1) / np.sqrt(seeds) if seeds > 1 else np.zeros(len(image_error))
    return Difference(estimates.mean(0), image_error, seed_error, seeds, groups)


def paired_difference(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray], groups: int | None = None
) -> Difference:
    """Return `first` minus `second`. Each has resampled metrics by seed, in the same order and weights."""
    gaps = np.stack(first) - np.stack(second)
    gaps[np.abs(gaps) < _ROUNDING] = 0
    return mean_with_error(list(gaps), groups)


def holm(p_values: np.ndarray, tests: int | None = None) -> np.ndarray:
    """Return p-values that are corrected for m `tests`, by default as many as are not NaN (Holm 1979).

    In rising order, p̃ᵢ = max_{j ≤ i} min(1, (m − j + 1) pⱼ). Tests that are counted but not given rank last.
    """
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    factors = (tests or len(order)) - np.arange(len(order))
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(factors * p_values[order]).clip(max=1)
    return corrected
