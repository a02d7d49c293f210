"""Accuracy without labels. No estimator is right under every shift, so there are several, and an interval over them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from calib_lightning.metrics.reliability import Z_95
from calib_lightning.monitoring.shares import estimate_shares, implied_prior, reweighted

_BLUR, _STEPS = 0.01, 100  # Of Sinkhorn's algorithm.
_DOUBT = 0.5  # The share of the estimators' range, and of the fall in confidence, that an interval reaches out by.


@dataclass(frozen=True)
class Estimate:
    accuracy: float
    low: float
    high: float
    estimators: dict[str, float]


@dataclass(frozen=True)
class Validated:
    """How a predictor did on labelled validation images, with a temperature."""

    count: int
    accuracy: float
    confidence: float
    threshold: float  # The share of confidences above it equals the accuracy.
    shares: np.ndarray  # [K], of the labels.
    prior: np.ndarray  # [K], that the probabilities have built in.

    @classmethod
    def of(cls, probs: np.ndarray, labels: np.ndarray) -> Self:
        confidence, accuracy = probs.max(axis=1), float((probs.argmax(axis=1) == labels).mean())
        threshold = float(np.quantile(confidence, 1 - accuracy))
        even = np.full(probs.shape[1], 1 / probs.shape[1])  # One more image, of every class, so that no share is zero.
        shares = (np.bincount(labels, minlength=len(even)) + even) / (len(labels) + 1)
        prior = implied_prior(np.vstack([probs, even]), shares)
        return cls(len(labels), accuracy, float(confidence.mean()), threshold, shares, prior)

    def shares_in(self, probs: np.ndarray) -> np.ndarray:
        """Estimates the class shares [K] of the images that got these `probs` [N, K]."""
        return estimate_shares(reweighted(probs, self.shares, self.prior), self.shares)

    def fall(self, probs: np.ndarray) -> float:
        """Returns the fall in mean confidence."""
        return max(0, self.confidence - float(probs.max(axis=1).mean()))

    def estimate(self, probs: np.ndarray, shares: np.ndarray, adapted: np.ndarray, independent: int) -> Estimate:
        """The accuracy of a predictor with these `probs` [N, K], as the median of three estimators.

        `shares` are those of the classes now. `adapted` [N] is the adapted predictor's probability for each answer.
        `independent` counts the images, or their groups.
        """
        means = {
            "adapted": adapted,
            "cot": transported(probs, shares),
            "confidence": probs.max(axis=1),
        }
        # Each less what the mean confidence was too high by in validation (Guillory et al. 2021).
        found = {
            name: float(np.clip(each.mean() - self.confidence + self.accuracy, 0, 1)) for name, each in means.items()
        }
        found["atc"] = float((means["confidence"] > self.threshold).mean())  # Garg et al. 2022
        low, accuracy, high = sorted(found[name] for name in ("adapted", "cot", "atc"))
        chance = Z_95 * math.sqrt(_variance(accuracy, independent) + _variance(self.accuracy, self.count))
        reach = math.hypot(chance, _DOUBT * (high - low), _DOUBT * self.fall(probs))
        return Estimate(accuracy, max(0, accuracy - reach), min(1, accuracy + reach), found)


def _variance(rate: float, count: int) -> float:
    """Of a share of this many, as Agresti and Coull have it, so that it is never zero."""
    rate = (count * rate + 2) / (count + 4)
    return rate * (1 - rate) / count


def transported(probs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Each image's probability for the class that it gets when the classes must have these shares, [N].

    The assignment is the optimal transport that makes their mean largest. That mean is COT (Lu et al. 2023).
    """
    prices = np.zeros(len(shares))
    for blur in np.geomspace(1, _BLUR, _STEPS):  # A small blur alone would take far more steps.
        plan = (probs - prices) / blur
        plan -= logsumexp(plan, axis=1, keepdims=True)
        prices += blur * (logsumexp(plan, axis=0) - np.log(len(probs) * shares))
    return (np.exp(plan) * probs).sum(axis=1)
