"""Whether a model is miscalibrated by more than chance: consistency resampling (Bröcker and Smith 2007)."""

from dataclasses import dataclass

import numpy as np

from calib_lightning.metrics.calibration import BINS

LEVEL = 0.05
_DRAWS = 1999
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
