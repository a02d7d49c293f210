"""What the metrics need to know about each prediction."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax


@dataclass(frozen=True)
class Outcomes:
    """One row an example, by rising confidence."""

    confidence: np.ndarray  # [N]
    correct: np.ndarray  # [N], 0.0 or 1.0
    nll: np.ndarray  # [N], nats
    probs: np.ndarray  # [N, K]
    labels: np.ndarray  # [N]
    rows: np.ndarray  # [N], where each example stood before the sorting

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        """`logits` [N, K] are always read as logits. Log-probabilities are logits too; probabilities are not.

        A single column is the log-probability of an answer, which is right where the label is 0.
        """
        log_probs, nll = logits.astype(np.float64), np.full(len(labels), np.nan)
        if logits.shape[1] > 1:
            log_probs = log_softmax(log_probs, axis=1)
            nll = -log_probs[np.arange(len(labels)), labels]
        correct = (log_probs.argmax(axis=1) == labels).astype(np.float64)
        # Rounding undoes the noise of log and exp, which would break ties and move a typed 0.8 over its bin's edge.
        probs = np.exp(log_probs, out=log_probs).round(14)
        confidence = probs.max(axis=1)
        order = np.argsort(confidence, kind="stable")
        return cls(confidence[order], correct[order], nll[order], probs[order], labels[order], order)

    def subset(self, rows: np.ndarray) -> Self:
        """Of the examples that stood at `rows` before the sorting."""
        place = np.full(len(self), -1)
        place[rows] = np.arange(len(rows))
        kept = place[self.rows] >= 0
        return type(self)(**{name: values[kept] for name, values in (vars(self) | {"rows": place[self.rows]}).items()})

    @property
    def has_every_class(self) -> bool:
        return self.probs.shape[1] > 1

    def __len__(self) -> int:
        return len(self.labels)

    def residuals(self) -> np.ndarray:
        """Probability minus the one-hot label, [N, K]."""
        residuals = self.probs.copy()
        residuals[np.arange(len(self)), self.labels] -= 1
        return residuals
