"""Which labels are probably wrong, from out-of-sample probabilities."""

import numpy as np
import scipy
from scipy.special import log_softmax, softmax

from calib_lightning.base import block_slices

_FALSE_DISCOVERY_RATE = 0.05


def probably_mislabelled(log_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Tell which labels [N] are too unlikely to be among a calibrated model's honest mistakes.

    A label's p-value is the probability of all classes that are no likelier than it. Benjamini and Hochberg's rule
    then keeps right labels to 5% of those that are flagged, and flags none 95% of the time where none is wrong.
    """
    temperature = _softening_temperature(log_probs, labels)
    p_values = np.empty(len(labels))
    for rows in block_slices(*log_probs.shape):
        probs = softmax(log_probs[rows].astype(np.float64) / temperature, axis=1)
        label_probs = np.take_along_axis(probs, labels[rows, None], axis=1)
        p_values[rows] = np.where(probs <= label_probs, probs, 0).sum(axis=1)
    rising = np.sort(p_values)
    # Flag up to the last p-value with p₍ₖ₎ ≤ 0.05 k / N.
    passing = rising[rising <= _FALSE_DISCOVERY_RATE * np.arange(1, len(rising) + 1) / len(rising)]
    return p_values <= passing.max(initial=-1)


def _softening_temperature(log_probs: np.ndarray, labels: np.ndarray) -> float:
    """Return the best temperature of 1 or more. An overconfident model would accuse every label that it misses."""
    block_count = len(list(block_slices(*log_probs.shape)))
    rows = np.arange(0, len(labels), block_count)  # An even sample, of one block's size.
    logits = np.maximum(log_probs[rows].astype(np.float64), -1e4)  # A probability may be zero.

    def nll(log_temperature: float) -> float:
        return -log_softmax(logits / np.exp(log_temperature), axis=1)[np.arange(len(rows)), labels[rows]].mean()

    return float(np.exp(scipy.optimize.minimize_scalar(nll, bounds=(0, np.log(100)), options={"xatol": 0.01}).x))
