"""Class shares and accuracy without labels. No estimator is right under every shift, so there are several."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logsumexp

from calib_lightning.metrics import Z_95

_MOST_STEPS = 200  # Of each fixed-point iteration on class shares.
_CONVERGED = 1e-5  # The total variation under which such an iteration stops.
_SHRINKAGE_RAMP = 0.1  # The total variation, beyond chance and error, from which estimated shares are taken in full.
_SINKHORN_STEPS = 100
_FINAL_BLUR = 0.01  # The entropic regularisation at Sinkhorn's last step.
_DOUBT = 0.5  # The share of the estimators' range, and of the fall in confidence, that widens an interval.


@dataclass(frozen=True)
class AccuracyEstimate:
    """An accuracy that was estimated without labels, its interval, and each estimator's own value."""

    accuracy: float
    low: float
    high: float
    estimators: dict[str, float]


@dataclass(frozen=True)
class ValidationSummary:
    """How a predictor did on labelled validation images, after temperature scaling."""

    count: int
    accuracy: float
    confidence: float  # The mean of the top probability.
    threshold: float  # The share of confidences above it equals the accuracy.
    shares: np.ndarray  # [K], the class shares of the labels.
    prior: np.ndarray  # [K], the class prior that the probabilities have built in.

    @classmethod
    def of(cls, probs: np.ndarray, labels: np.ndarray) -> Self:
        """Summarise the validation images' `probs` [N, K] and `labels` [N]."""
        confidence = probs.max(axis=1)
        accuracy = float((probs.argmax(axis=1) == labels).mean())
        threshold = float(np.quantile(confidence, 1 - accuracy))
        uniform = np.full(probs.shape[1], 1 / probs.shape[1])  # One more image, of every class: no share is then zero.
        shares = (np.bincount(labels, minlength=len(uniform)) + uniform) / (len(labels) + 1)
        prior = implied_prior(np.vstack([probs, uniform]), shares)
        return cls(len(labels), accuracy, float(confidence.mean()), threshold, shares, prior)

    def shares_in(self, probs: np.ndarray) -> np.ndarray:
        """Estimate the class shares [K] of the images that got these `probs` [N, K]."""
        return estimate_shares(reweight_to_prior(probs, self.shares, self.prior), self.shares)

    def estimate(
        self, probs: np.ndarray, shares: np.ndarray, adapted: np.ndarray, independent: int
    ) -> AccuracyEstimate:
        """Estimate the accuracy of a predictor with these `probs` [N, K], as the median of three estimators.

        `shares` [K] are the class shares now. `adapted` [N] is the adapted predictor's probability for each answer.
        `independent` counts the images, or their groups.
        """
        confidence = probs.max(axis=1)
        chances_of_being_right = {
            "adapted": adapted,
            "cot": transport_to_shares(probs, shares),
            "confidence": confidence,
        }
        # Each mean, less the amount by which the mean confidence was too high in validation (Guillory et al. 2021).
        estimators = {
            name: float(np.clip(chances.mean() - self.confidence + self.accuracy, 0, 1))
            for name, chances in chances_of_being_right.items()
        }
        # Average thresholded confidence (Garg et al. 2022).
        estimators["atc"] = float((confidence > self.threshold).mean())
        lowest, median, highest = sorted(estimators[name] for name in ("adapted", "cot", "atc"))

        variance = _binomial_variance(median, independent) + _binomial_variance(self.accuracy, self.count)
        fall_in_confidence = max(0, self.confidence - float(confidence.mean()))
        half_width = math.hypot(Z_95 * math.sqrt(variance), _DOUBT * (highest - lowest), _DOUBT * fall_in_confidence)
        return AccuracyEstimate(median, max(0, median - half_width), min(1, median + half_width), estimators)


def estimate_shares(probs: np.ndarray, source_prior: np.ndarray) -> np.ndarray:
    """Estimate the class shares [K] under which calibrated `probs` [N, K] are likeliest, by EM (Saerens et al. 2002).

    The `source_prior` s is the one that they were calibrated for. It counts as one more image, so that no class becomes
    impossible. With the likelihoods Lᵢₖ = pᵢₖ / sₖ, each step moves the shares q by

        qₖ ← (Σᵢ qₖ Lᵢₖ / Σⱼ qⱼ Lᵢⱼ + sₖ) / (N + 1).
    """
    likelihoods = probs / source_prior
    shares = source_prior
    for _ in range(_MOST_STEPS):
        previous = shares
        expected_counts = shares * ((1 / (likelihoods @ shares)) @ likelihoods)
        shares = (expected_counts + source_prior) / (len(probs) + 1)
        if total_variation(shares, previous) < _CONVERGED:
            break
    return shares


def implied_prior(probs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the class prior [K] that `probs` [N, K] have built in, from the true class `shares` of their images.

    It is the prior π from which Bayes' rule, on moving them to those shares q, makes their mean equal the shares:

        meanᵢ(wₖ pᵢₖ / Σⱼ wⱼ pᵢⱼ) = qₖ, where wₖ = qₖ / πₖ.

    A weak model's differs from its training set's, and EM fails without this correction (Alexandari et al. 2020).
    """
    weights = np.ones_like(shares)
    for _ in range(_MOST_STEPS):
        mean_probs = weights * ((1 / (probs @ weights)) @ probs) / len(probs)
        if total_variation(mean_probs, shares) < _CONVERGED:
            break
        weights *= shares / mean_probs
    unnormalised = shares / weights
    return unnormalised / unnormalised.sum()


def shrink_prior(estimated: np.ndarray, source_prior: np.ndarray, count: int, tolerance: float) -> np.ndarray:
    """Shrink class shares [K] that were `estimated` from `count` images towards the `source_prior`.

    The result is source + λ (estimated − source). The weight λ is 0 while chance and the `tolerance` explain the total
    variation between the two, and then rises linearly to 1.
    """
    excess = total_variation(estimated, source_prior) - chance_variation(source_prior, count) - tolerance
    return source_prior + np.clip(excess / _SHRINKAGE_RAMP, 0, 1) * (estimated - source_prior)


def reweight_to_prior(probs: np.ndarray, new_prior: np.ndarray, old_prior: np.ndarray) -> np.ndarray:
    """Move `probs` [N, K] from one class prior to another by Bayes' rule: p′ₖ ∝ pₖ newₖ / oldₖ."""
    joint = probs * (new_prior / old_prior)
    return joint / joint.sum(axis=1, keepdims=True)


def total_variation(first: np.ndarray, second: np.ndarray) -> float:
    """Return ½ Σₖ |firstₖ − secondₖ| of two sets of class shares: the share of images that would change class."""
    return float(np.abs(first - second).sum() / 2)


def chance_variation(shares: np.ndarray, count: int) -> float:
    """Approximate the mean `total_variation` between the class `shares` and those of a sample of `count` images.

    A class with the share q adds √(q (1 − q) / 2πn), by the normal approximation, but never more than q (1 − q).
    """
    by_class = np.sqrt(shares * (1 - shares) / (2 * math.pi * count))
    return float(np.minimum(by_class, shares * (1 - shares)).sum())


def transport_to_shares(probs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return each image's probability [N] for the class that it gets when the classes must have these `shares` [K].

    The assignment is the optimal transport plan T that maximises Σᵢₖ Tᵢₖ pᵢₖ, where Σₖ Tᵢₖ = 1 and Σᵢ Tᵢₖ = N sharesₖ.
    Sinkhorn's algorithm finds it. The mean of the result is the estimator COT (Lu et al. 2023).
    """
    class_prices = np.zeros(len(shares))
    for blur in np.geomspace(1, _FINAL_BLUR, _SINKHORN_STEPS):  # A small blur alone would take far more steps.
        log_plan = (probs - class_prices) / blur
        log_plan -= logsumexp(log_plan, axis=1, keepdims=True)
        class_prices += blur * (logsumexp(log_plan, axis=0) - np.log(len(probs) * shares))
    return (np.exp(log_plan) * probs).sum(axis=1)


def _binomial_variance(rate: float, count: int) -> float:
    """Return the variance p̃ (1 − p̃) / n of a `rate` p among `count` images.

    Agresti and Coull's p̃ = (np + 2) / (n + 4) keeps it above zero.
    """
    adjusted = (count * rate + 2) / (count + 4)
    return adjusted * (1 - adjusted) / count
