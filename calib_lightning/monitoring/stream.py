"""An alarm for a lasting shift, whose false-alarm rate holds over a whole stream of batches, however long.

Every batch is compared with the same reference images, so their chance error never averages out, and evidence that was
simply multiplied up would in time find it. Half of the rate is therefore spent once, on bounds for the true share of
each event, such as "brightness is under its median". The other half goes to a sequential test that a share has left
its bounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betaincinv

from calib_lightning.monitoring.drift import PREDICTED_CLASSES, Histograms

_EDGES = slice(3, None, 4)  # The histograms' edges that are watched: every sixteenth of the reference images.
_TILTS = 0.05 * 2.0 ** np.arange(7)  # The rises in an event's log-odds that are looked for.


@dataclass(frozen=True)
class Tally:
    """How often each event occurred among some independent images."""

    images: int
    below: dict[str, list[int]]  # By scalar, how many images are at or under each watched edge.
    predicted: list[int]  # How many answers fell into each group of classes.

    @classmethod
    def of(cls, histograms: Histograms, scalars: dict[str, np.ndarray], predicted_groups: np.ndarray) -> Self:
        """Count the events among images with these `scalars` [N] and `predicted_groups` [N]."""
        below = {
            name: (values[:, None] <= edges).sum(axis=0).tolist()
            for (name, values), edges in zip(scalars.items(), histograms.edges[:, _EDGES], strict=True)
        }
        predicted = np.bincount(predicted_groups, minlength=len(histograms.predicted))
        return cls(len(predicted_groups), below, predicted.tolist())

    def events(self) -> np.ndarray:
        """Return the count [E] of every event, and then of every event's opposite."""
        counts = np.concatenate([*self.below.values(), self.predicted])
        return np.concatenate([counts, self.images - counts])

    def changes(self) -> list[str]:
        """Return, for each of the `events`, what it means if that becomes more common."""

        def describe(direction: str) -> list[str]:
            of_scalars = [f"{name} is {direction}" for name, counts in self.below.items() for _ in counts]
            return of_scalars + [f"the {PREDICTED_CLASSES} have new shares"] * len(self.predicted)

        return describe("lower") + describe("higher")


@dataclass(frozen=True)
class StreamTest:
    """The state of the sequential test after each of T batches."""

    log_evidence: np.ndarray  # [T]
    log_threshold: float
    alarm_index: int | None  # Of the first batch whose evidence reached the threshold.
    change: str | None  # The strongest one, at that batch.


def run_stream_test(histograms: Histograms, tallies: Sequence[Tally | None], false_alarm_rate: float) -> StreamTest:
    """Test batches that share no image and no group for a shift that began at any of them. None is an empty batch.

    If an event's share is at most h, and it occurs in k of a batch's n images, then for any tilt λ > 0

        L = exp(λk) / (1 − h + h exp(λ))ⁿ

    has a mean of at most 1. A shift begins at batch t with the weight wₜ = 1 / (t (t + 1)), and these add up to 1. So

        Rₜ = (Rₜ₋₁ + wₜ) Lₜ,

    averaged over events and tilts, lies under a supermartingale that starts at 1. By Ville's inequality, the chance
    that it ever reaches 1 / α is at most α.
    """
    half_rate = false_alarm_rate / 2
    log_threshold = -math.log(half_rate)
    log_normalisers = np.log1p(_highest_shares(histograms, half_rate)[:, None] * np.expm1(_TILTS))  # [E, tilts]
    log_ratios = np.full(log_normalisers.shape, -np.inf)  # log R
    log_evidence = np.empty(len(tallies))
    alarm_index = change = None
    for index, tally in enumerate(tallies):
        log_ratios = np.logaddexp(log_ratios, -math.log((index + 1) * (index + 2)))
        if tally is not None:
            log_ratios += tally.events()[:, None] * _TILTS - tally.images * log_normalisers
        largest = log_ratios.max()
        log_evidence[index] = largest + math.log(np.exp(log_ratios - largest).mean())
        if alarm_index is None and tally is not None and log_evidence[index] >= log_threshold:
            alarm_index = index
            change = tally.changes()[log_ratios.max(axis=1).argmax()]
    return StreamTest(log_evidence, log_threshold, alarm_index, change)


def _highest_shares(histograms: Histograms, error_rate: float) -> np.ndarray:
    """Return upper bounds [E] on the true shares of a tally's events, which all hold but for this `error_rate`.

    Each scalar, and the predicted classes, get an equal part δ of it. The distribution function of a scalar lies within
    √(log(2 / δ) / 2m) of that of m reference images, everywhere at once (the Dvoretzky–Kiefer–Wolfowitz inequality).
    The classes have Clopper–Pearson bounds, which are much closer for a rare one.
    """
    count = histograms.count
    part = error_rate / (len(histograms.edges) + 1)
    below = histograms.below[:, _EDGES].ravel() / count
    margin = math.sqrt(math.log(2 / part) / (2 * count))

    def class_bounds(events: np.ndarray) -> np.ndarray:
        bounds = betaincinv(events + 1, count - events, 1 - part / (2 * len(events)))
        return np.where(events < count, bounds, 1)

    predicted = histograms.predicted
    bounds = below + margin, class_bounds(predicted), 1 - below + margin, class_bounds(count - predicted)
    return np.concatenate(bounds).clip(max=1)
