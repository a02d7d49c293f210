"""Metrics of probabilities [N, K] and labels [N], given as NumPy arrays, torch tensors or lists.

Each is the number that results.csv has in the column of its name.
"""

from typing import Any

import numpy as np

from calib_lightning.base import UserError
from calib_lightning.metrics import calibration
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.ranking import RiskCoverage

_SUM_TOLERANCE = 0.02  # How far from 1 a row's sum may be. It is enough for bfloat16.


def accuracy(probabilities: Any, labels: Any) -> float:
    """Return the share of rows whose likeliest class is the label.

    Args:
        probabilities: [N, K], as a NumPy array, a torch tensor or lists. Logits are refused.
        labels: [N] class numbers, from 0 to K − 1.

    Returns:
        The accuracy, from 0 to 1.

    Example:
        ```python
        accuracy([[0.9, 0.1], [0.7, 0.3]], [0, 1])  # 0.5
        ```
    """
    return float(_checked_outcomes(probabilities, labels).correct.mean())


def nll(probabilities: Any, labels: Any) -> float:
    """Return the negative log-likelihood: the mean over rows of −log p(label).

    Args:
        probabilities: [N, K], as a NumPy array, a torch tensor or lists. Logits are refused.
        labels: [N] class numbers, from 0 to K − 1.

    Returns:
        The NLL in nats. It is infinite if a label has a probability of zero.

    Example:
        ```python
        nll([[0.9, 0.1], [0.7, 0.3]], [0, 1])  # 0.655
        ```
    """
    return float(_checked_outcomes(probabilities, labels).nll.mean())


def brier(probabilities: Any, labels: Any) -> float:
    """Return the Brier score: the mean over rows of Σₖ (pₖ − [k is the label])².

    Args:
        probabilities: [N, K], as a NumPy array, a torch tensor or lists. Logits are refused.
        labels: [N] class numbers, from 0 to K − 1.

    Returns:
        The score, from 0 to 2. Lower is better.

    Example:
        ```python
        brier([[0.9, 0.1], [0.7, 0.3]], [0, 1])  # 0.5
        ```
    """
    return float(_checked_outcomes(probabilities, labels).brier().mean())


def ece(probabilities: Any, labels: Any) -> float:
    """Return the expected calibration error: Σ (n / N) |confidence − accuracy| over 15 equal-width bins of n rows.

    Args:
        probabilities: [N, K], as a NumPy array, a torch tensor or lists. Logits are refused.
        labels: [N] class numbers, from 0 to K − 1.

    Returns:
        The ECE of the likeliest class, from 0 to 1. Lower is better.

    Example:
        ```python
        ece([[0.9, 0.1], [0.7, 0.3]], [0, 1])  # 0.4
        ```
    """
    outcomes = _checked_outcomes(probabilities, labels)
    ends = calibration.equal_width_ends(outcomes.confidence)
    gaps = calibration.bin_sums((outcomes.confidence - outcomes.correct)[None], ends)
    return calibration.ece(gaps, len(outcomes)).item()


def aurc(probabilities: Any, labels: Any) -> float:
    """Return the area under the risk–coverage curve: the mean over k of the error among the k most confident rows.

    Args:
        probabilities: [N, K], as a NumPy array, a torch tensor or lists. Logits are refused.
        labels: [N] class numbers, from 0 to K − 1.

    Returns:
        The area, from 0 to 1. Lower is better.

    Example:
        ```python
        aurc([[0.9, 0.1], [0.7, 0.3]], [0, 1])  # 0.25
        ```
    """
    outcomes = _checked_outcomes(probabilities, labels)
    return RiskCoverage.of(-outcomes.confidence, outcomes.correct).aurc().item()


def _as_float64(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, np.float64)


def _checked_outcomes(probabilities: Any, labels: Any) -> Outcomes:
    """Return the outcomes of a user's arrays. Refuse wrong shapes, logits, and labels that are no class numbers."""
    probs, classes = _as_float64(probabilities), _as_float64(labels)
    if probs.ndim != 2 or probs.shape[1] < 2 or classes.shape != probs.shape[:1] or not len(classes):
        shapes = f"{list(probs.shape)} and {list(classes.shape)}"
        raise UserError(f"expected probabilities [N, K] for two classes or more, and labels [N]; got {shapes}")
    if not ((probs >= 0).all() and (np.abs(probs.sum(axis=1) - 1) <= _SUM_TOLERANCE).all()):
        raise UserError("expected probabilities, whose rows add up to 1: for logits, take their softmax first")
    invalid = classes[~np.isin(classes, np.arange(probs.shape[1]))]
    if len(invalid):
        raise UserError(f"labels must be whole numbers from 0 to {probs.shape[1] - 1}, and one is {invalid[0]:g}")
    with np.errstate(divide="ignore"):
        return Outcomes.from_logits(np.log(probs), classes.astype(np.int64))
