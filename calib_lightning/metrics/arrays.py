"""Metrics of probabilities [N, K] and labels [N], given as NumPy arrays, torch tensors or lists.

Each is the number that results.csv has in the column of its name.
"""

from typing import Any

import numpy as np

from calib_lightning.base import UserError
from calib_lightning.metrics import calibration
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.ranking import RiskCoverage

_SUM_TOLERANCE = 0.02  # Enough for bfloat16.


def accuracy(probabilities: Any, labels: Any) -> float:
    """The share of rows whose likeliest class is the label."""
    return float(_outcomes(probabilities, labels).correct.mean())


def nll(probabilities: Any, labels: Any) -> float:
    """The negative log-likelihood in nats: the mean of −log p(label). It is infinite if one of those is zero."""
    return float(_outcomes(probabilities, labels).nll.mean())


def brier(probabilities: Any, labels: Any) -> float:
    """The Brier score: the mean over rows of Σₖ (pₖ − [k is the label])², from 0 to 2."""
    return float(_outcomes(probabilities, labels).brier().mean())


def ece(probabilities: Any, labels: Any) -> float:
    """The expected calibration error: the mean |confidence − accuracy| of 15 equal-width bins, weighted by size."""
    outcomes = _outcomes(probabilities, labels)
    ends = calibration.equal_width_ends(outcomes.confidence)
    gaps = calibration.bin_sums((outcomes.confidence - outcomes.correct)[None], ends)
    return calibration.ece(gaps, len(outcomes)).item()


def aurc(probabilities: Any, labels: Any) -> float:
    """The area under the risk–coverage curve: the mean over k of the error among the k most confident rows."""
    outcomes = _outcomes(probabilities, labels)
    return RiskCoverage.of(-outcomes.confidence, outcomes.correct).aurc().item()


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, np.float64)


def _outcomes(probabilities: Any, labels: Any) -> Outcomes:
    probs, classes = _array(probabilities), _array(labels)
    if probs.ndim != 2 or probs.shape[1] < 2 or classes.shape != probs.shape[:1] or not len(classes):
        shapes = f"{list(probs.shape)} and {list(classes.shape)}"
        raise UserError(f"expected probabilities [N, K] for two classes or more, and labels [N]; got {shapes}")
    if not ((probs >= 0).all() and (np.abs(probs.sum(axis=1) - 1) <= _SUM_TOLERANCE).all()):
        raise UserError("expected probabilities, whose rows add up to 1: for logits, take their softmax first")
    if len(odd := classes[~np.isin(classes, np.arange(probs.shape[1]))]):
        raise UserError(f"labels must be whole numbers from 0 to {probs.shape[1] - 1}, and one is {odd[0]:g}")
    with np.errstate(divide="ignore"):
        return Outcomes.from_logits(np.log(probs), classes.astype(np.int64))
