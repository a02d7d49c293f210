"""The shares of the classes among unlabelled images."""

import math

import numpy as np

_STEPS, _SETTLED = 200, 1e-5
_RAMP = 0.1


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


def believed(found: np.ndarray, source: np.ndarray, count: int, error: float) -> np.ndarray:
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
