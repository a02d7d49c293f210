"""How well confidence ranks right answers above wrong ones."""

import numpy as np


def aurc(confidence: np.ndarray, correct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Area under the risk–coverage curve: the mean over k of the error among the k most confident rows, [B].

    Tied rows count as their average over all orders. For a tie of m rows with e errors, after c rows with E errors,

        Σ_{j=1..m} (E + j e/m) / (c + j) = e + (E − c e/m) (H_{c+m} − H_c),   H being the harmonic numbers.
    """
    rows = len(confidence)
    ties = np.flatnonzero(np.diff(confidence, prepend=-1))
    size, errors = counts, counts * (1 - correct)
    if len(ties) < rows:
        size, errors = np.add.reduceat(size, ties, axis=1), np.add.reduceat(errors, ties, axis=1)
    size, errors = size[:, ::-1], errors[:, ::-1]
    covered = size.cumsum(axis=1)
    harmonic = np.append(0, np.cumsum(1 / np.arange(1, rows + 1)))
    span = np.diff(harmonic[covered.astype(int)], axis=1, prepend=0)
    lead = errors.cumsum(axis=1) - covered * errors / np.maximum(size, 1)  # Equal to E − c e/m.
    return (errors + lead * span).sum(axis=1) / rows
