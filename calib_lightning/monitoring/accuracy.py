"""Class shares and accuracy without labels. No estimator is right under every shift, so there are several."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from calib_lightning.metrics import Z_95

_STEPS, _SETTLED = 200, 1e-5
_RAMP = 0.1

_BLUR, _SINKHORN_STEPS = 0.01, 100  # Of Sinkhorn's algorithm.
_DOUBT = 0.5  # The share of the estimators' range, and of the fall in confidence, that an interval reaches out by.


def estimate_shares(probs: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The shares [K] under which calibrated `probs` [N, K] are likeliest, by EM (Saerens et al. 2002).

    `source` has the shares that they were calibrated for. It counts as one more image, so no class becomes impossible.
    """
    likelihoods, shares = probs / source, source
    for _ in range(_STEPS):
        before, shares = shares, (shares * ((1 / (likelihoods @ shares)) @ likelihoods) + source) / (len(probs) + 1)
        if total_variation(shares, before) < _SETTLED:
            break
    return shares


def implied_prior(probs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Returns the class prior [K] that `probs` [N, K] have built in, from the true `shares` of their images.

    It is the prior from which Bayes' rule, on moving them to those shares, makes their mean equal the shares. A weak
    model's differs from its training set's, and EM fails without this correction (Alexandari et al. 2020).
    """
    weights = np.ones_like(shares)
    for _ in range(_STEPS):
        means = weights * ((1 / (probs @ weights)) @ probs) / len(probs)
        if total_variation(means, shares) < _SETTLED:
            break
        weights *= shares / means
    return shares / weights / (shares / weights).sum()


def shrink_prior(found: np.ndarray, source: np.ndarray, count: int, error: float) -> np.ndarray:
    """The `source` shares while the `found` ones differ by no more than `error` and chance; well beyond that, those."""
    excess = total_variation(found, source) - chance_variation(source, count) - error
    return source + np.clip(excess / _RAMP, 0, 1) * (found - source)


def reweighted(probs: np.ndarray, shares: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The probabilities under other class shares, by Bayes' rule."""
    joint = probs * (shares / source)
    return joint / joint.sum(axis=1, keepdims=True)


def total_variation(first: np.ndarray, second: np.ndarray) -> float:
    """The share of the images that would have to change class."""
    return float(np.abs(first - second).sum() / 2)


def chance_variation(shares: np.ndarray, count: int) -> float:
    """About the mean `total_variation` between the shares and those of a sample of this many."""
    each = np.sqrt(shares * (1 - shares) / (2 * math.pi * count))
    return float(np.minimum(each, shares * (1 - shares)).sum())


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
    for blur in np.geomspace(1, _BLUR, _SINKHORN_STEPS):  # A small blur alone would take far more steps.
        plan = (probs - prices) / blur
        plan -= logsumexp(plan, axis=1, keepdims=True)
        prices += blur * (logsumexp(plan, axis=0) - np.log(len(probs) * shares))
    return (np.exp(plan) * probs).sum(axis=1)
