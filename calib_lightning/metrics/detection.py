"""How well an uncertainty score tells in-distribution images from outliers. In-distribution is the positive class."""

import numpy as np

from calib_lightning.metrics.bootstrap import bootstrap

_KEPT = 0.95


def _curves(in_distribution: np.ndarray, outliers: np.ndarray) -> dict[str, np.ndarray]:
    """From the number of each kind [B, L] at each level of the score, by rising uncertainty."""
    accepted, fooled = in_distribution.cumsum(axis=1), outliers.cumsum(axis=1)
    positives, negatives = accepted[:, -1], fooled[:, -1]
    threshold = (accepted >= _KEPT * positives[:, None] - 1e-9).argmax(axis=1)
    return {
        # A tie counts as half a pair in the right order.
        "auroc": (outliers * (accepted - in_distribution / 2)).sum(axis=1) / (positives * negatives),
        "aupr": (in_distribution * accepted / np.maximum(accepted + fooled, 1)).sum(axis=1) / positives,
        "fpr95": fooled[np.arange(len(fooled)), threshold] / negatives,
    }


def detection(
    in_distribution: np.ndarray,
    outliers: np.ndarray,
    resamples: int = 1000,
    seed: int = 0,
    groups: np.ndarray | None = None,
) -> dict[str, float]:
    """AUROC, AUPR (average precision) and FPR95 of two sets of uncertainties, with 95% bootstrap intervals.

    FPR95 is the share of outliers accepted at the lowest threshold that accepts 95% of the in-distribution images.
    Those may have `groups`.
    """
    levels, level = np.unique(np.concatenate([in_distribution, outliers]), return_inverse=True)

    def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
        cells = level + len(levels) * (np.arange(len(level)) >= len(in_distribution))
        cells = cells + 2 * len(levels) * np.arange(len(counts))[:, None]
        totals = np.bincount(cells.ravel(), counts.ravel(), 2 * len(levels) * len(counts))
        return _curves(*totals.reshape(len(counts), 2, -1).swapaxes(0, 1))

    every = None if groups is None else np.concatenate([groups, np.arange(len(outliers))])
    return bootstrap(measure, [len(in_distribution), len(outliers)], resamples, seed, every)
