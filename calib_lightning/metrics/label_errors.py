"""Which labels are probably wrong: confident learning (Northcutt et al. 2021), from out-of-sample probabilities."""

import numpy as np


def probably_mislabelled(log_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[N]. True where the answer differs from the label, and is as sure as that class's own images are on average."""
    rows, classes = log_probs.shape
    answers = log_probs.argmax(axis=1)
    own, best = (np.exp(log_probs[np.arange(rows), each], dtype=np.float64) for each in (labels, answers))
    sizes = np.bincount(labels, minlength=classes)
    thresholds = np.where(sizes > 0, np.bincount(labels, own, classes) / np.maximum(sizes, 1), np.inf)
    return (answers != labels) & (best >= thresholds[answers])
