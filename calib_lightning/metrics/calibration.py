"""Estimators of calibration error. Rows come by rising confidence; `counts` is [B, N] and each result is [B]."""

import numpy as np
from scipy import fft, sparse

from calib_lightning.inputs.blocks import blocks

BINS = 15
_EDGES = np.arange(1, BINS) / BINS
_GRID = 512
_BISECTIONS = 12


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
