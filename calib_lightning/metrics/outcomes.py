"""What the metrics need to know about each prediction."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax

from calib_lightning.base import block_slices


def label_log_probs(log_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each label's log-probability [N]. The label −1 is a class that the model lacks, and so never gives."""
    return np.where(labels < 0, -np.inf, log_probs[np.arange(len(labels)), labels])


@dataclass(frozen=True)
class Outcomes:
    """A set of predictions with their labels, one row for each example, sorted by rising confidence."""

    confidence: np.ndarray  # [N]
    correct: np.ndarray  # [N], 0.0 or 1.0
    nll: np.ndarray  # [N], nats
    probs: np.ndarray  # [N, K]
    labels: np.ndarray  # [N]
    rows: np.ndarray  # [N], where each example stood before the sorting

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        """Return the outcomes of `logits` [N, K] and `labels` [N]. Log-probabilities are logits too.

        Probabilities are not. A single column is the log-probability of an answer, which is right where the label is 0.
        """
        probs = np.empty(logits.shape)
        nll = np.full(len(labels), np.nan)
        answers = np.empty(len(labels), np.int64)
        for rows in block_slices(*logits.shape):
            log_probs = logits[rows].astype(np.float64)
            if logits.shape[1] > 1:
                log_probs = log_softmax(log_probs, axis=1)
                nll[rows] = -label_log_probs(log_probs, labels[rows])
            # Rounding undoes the noise of log and exp, which would break ties and move a typed 0.8 over its bin's edge.
            probs[rows] = np.exp(log_probs).round(14)
            answers[rows] = log_probs.argmax(axis=1)
        confidence = probs.max(axis=1)
        order = np.argsort(confidence, kind="stable")
        for columns in block_slices(logits.shape[1], len(probs)):  # In place, to save memory.
            probs[:, columns] = probs[order, columns]
        return cls(confidence[order], (answers == labels)[order].astype(float), nll[order], probs, labels[order], order)

    def subset(self, rows: np.ndarray) -> Self:
        """Return the outcomes of the examples that stood at `rows` before the sorting."""
        new_rows = np.full(len(self), -1)
        new_rows[rows] = np.arange(len(rows))
        kept = new_rows[self.rows] >= 0
        fields = vars(self) | {"rows": new_rows[self.rows]}
        return type(self)(**{name: values[kept] for name, values in fields.items()})

    @property
    def has_every_class(self) -> bool:
        """Whether each class has a probability, and not only the answer."""
        return self.probs.shape[1] > 1

    def __len__(self) -> int:
        return len(self.labels)

    def brier(self) -> np.ndarray:
        """Return the squared distance of each row's probabilities from its one-hot label, [N]."""
        classes = np.arange(self.probs.shape[1])
        squares = np.empty(len(self))
        for rows in block_slices(*self.probs.shape):
            squares[rows] = np.square(self.probs[rows] - (self.labels[rows, None] == classes)).sum(axis=1)
        return squares + (self.labels < 0)  # A class that the model lacks has a probability of 0, which adds 1.
