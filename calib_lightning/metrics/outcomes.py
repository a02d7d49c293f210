"""What the metrics need to know about each prediction."""

from dataclasses import dataclass
from typing import Self

import numpy as np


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
        """`logits` [N, K] are always read as logits. Log-probabilities are logits too; probabilities are not."""
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        log_probs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        order = np.argsort(log_probs.max(axis=1), kind="stable")
        log_probs, labels = log_probs[order], labels[order]
        probs = np.exp(log_probs)
        correct = (log_probs.argmax(axis=1) == labels).astype(np.float64)
        return cls(probs.max(axis=1), correct, -log_probs[np.arange(len(labels)), labels], probs, labels, order)

    def __len__(self) -> int:
        return len(self.labels)

    def residuals(self) -> np.ndarray:
        """Probability minus the one-hot label, [N, K]."""
        residuals = self.probs.copy()
        residuals[np.arange(len(self)), self.labels] -= 1
        return residuals
