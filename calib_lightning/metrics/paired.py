"""Differences between two methods, with an interval that allows for both the test images and the seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from calib_lightning.metrics.calibration import ECE_BINS, Z_95, equal_width_bins

_ROUNDING = 1e-12  # A smaller difference comes from summing the same values in another order.
HEADLINE_METRICS = ["accuracy", "nll", "ece"]  # As `resample_headline_metrics` orders them.


def bootstrap_image_weights(images: int, resamples: int, seed: int = 0) -> np.ndarray:
    """Return weights [N, 1 + B]: a column of ones, and then those of the Bayesian bootstrap (Rubin 1981).

    Unlike counts they are never zero, so any subset of the images can take its rows of the same resamples.
    """
    weights = np.random.default_rng(seed).standard_exponential((images, 1 + resamples), np.float32)
    weights[:, 0] = 1
    return weights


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


@dataclass(frozen=True)
class Difference:
    """The paired difference between two methods. Each array has an entry for each headline metric."""

    mean: np.ndarray
    margin: np.ndarray  # Half of the 95% interval. NaN with no resamples.
    seeds: int

    @property
    def within_noise(self) -> np.ndarray:
        return np.abs(self.mean) <= self.margin


def paired_difference(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Difference:
    """Return `first` minus `second`. Each has resampled metrics by seed, in the same order and weights.

    The images' part of the margin is the spread of the resampled mean difference. Resampling S seeds has a closed form,
    the standard error of their mean, but with few of them that is itself uncertain, so it gets Student's quantile:

        margin² = (z sd_resamples)² + (t_{S−1} sd_seeds)² / S
    """
    gaps = np.stack(first) - np.stack(second)  # [S, metrics, 1 + B]
    gaps[np.abs(gaps) < _ROUNDING] = 0
    seeds = len(gaps)
    estimates = gaps[..., 0]
    if gaps.shape[-1] < 3:  # A spread needs two resamples.
        return Difference(estimates.mean(0), np.full(gaps.shape[1], np.nan), seeds)
    margin = Z_95 * gaps[..., 1:].mean(0).std(-1, ddof=1)
    if seeds > 1:
        margin = np.hypot(margin, special.stdtrit(seeds - 1, 0.975) * estimates.std(0, ddof=1) / np.sqrt(seeds))
    return Difference(estimates.mean(0), margin, seeds)
