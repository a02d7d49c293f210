"""How well an uncertainty score ranks right answers before wrong ones, and known images before outliers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from calib_lightning.metrics.resampling import bootstrap

_KEPT = 0.95


@dataclass(frozen=True)
class RiskCoverage:
    """What each threshold accepts, in each of B resamples. Tied rows go together, so their order cannot matter."""

    thresholds: np.ndarray  # [L], rising: −∞, which accepts nothing, and then each score that occurs.
    accepted: np.ndarray  # [B, L], rows whose score is at most the threshold
    errors: np.ndarray  # [B, L], the wrong ones among them

    @classmethod
    def of(cls, scores: np.ndarray, correct: np.ndarray, counts: np.ndarray | None = None) -> Self:
        """From `scores` [N] and `correct` [N], in any order."""
        order = scores.argsort()
        counts = np.ones((1, len(scores))) if counts is None else counts
        last = np.flatnonzero(np.diff(scores[order], append=np.inf))
        in_order = counts.astype(np.int32).take(order, 1)  # Running sums of integers are the faster.

        def totals(values: np.ndarray) -> np.ndarray:
            found = np.zeros((len(values), len(last) + 1))
            sums = values.cumsum(axis=1, dtype=np.int32)
            found[:, 1:] = sums if len(last) == len(scores) else sums.take(last, 1)
            return found

        return cls(np.append(-np.inf, scores[order][last]), totals(in_order), totals(in_order * (correct[order] == 0)))

    @property
    def coverage(self) -> np.ndarray:
        return self.accepted / self.accepted[:, -1:]

    @property
    def risk(self) -> np.ndarray:
        """The error among accepted answers. It is 0 where there are none."""
        return self.errors / np.maximum(self.accepted, 1)

    @property
    def selective_accuracy(self) -> np.ndarray:
        """(accepted and right + deferred and wrong) / N (Pautsch et al. 2023). At the last threshold, the accuracy."""
        return (self.accepted - 2 * self.errors + self.errors[:, -1:]) / self.accepted[:, -1:]

    def level(self, threshold: float | np.ndarray) -> np.ndarray:
        """The column that any threshold falls in."""
        return np.searchsorted(self.thresholds, threshold, side="right") - 1

    def best_threshold(self) -> float:
        """The highest one with the best selective accuracy. Accepting everything is ∞, so that it does on new data."""
        level = len(self.thresholds) - 1 - self.selective_accuracy[0, ::-1].argmax()
        return np.inf if level == len(self.thresholds) - 1 else float(self.thresholds[level])

    def coverage_at(self, risk: float) -> np.ndarray:
        """The largest coverage whose risk is at most this, [B]."""
        return np.where(self.risk <= risk, self.coverage, 0).max(axis=1)

    def aurc(self) -> np.ndarray:
        """Area under the risk–coverage curve: the mean over k of the error among the k surest rows, [B].

        Tied rows count as their average over all orders. For a tie of m rows with e errors, after c rows with E errors,

            Σ_{j=1..m} (E + j e/m) / (c + j) = e + (E − c e/m) (H_{c+m} − H_c),   H being the harmonic numbers.
        """
        size, errors, rows = np.diff(self.accepted), np.diff(self.errors), self.accepted[:, -1]
        harmonic = np.append(0, np.cumsum(1 / np.arange(1, rows.max() + 1)))
        lead = self.errors[:, :-1] - self.accepted[:, :-1] * errors / np.maximum(size, 1)
        return (errors + lead * np.diff(harmonic[self.accepted.astype(int)])).sum(axis=1) / rows

    def augrc(self) -> np.ndarray:
        """Area under (accepted and wrong) / N against coverage, by trapezoids (Traub et al. 2024), [B]."""
        heights = (self.errors[:, :-1] + self.errors[:, 1:]) / 2
        return (heights * np.diff(self.accepted)).sum(axis=1) / self.accepted[:, -1] ** 2


def _curves(in_distribution: np.ndarray, outliers: np.ndarray) -> dict[str, np.ndarray]:
    """From the number of each kind [B, L] at each level of the score, by rising uncertainty."""
    accepted, fooled = in_distribution.cumsum(axis=1), outliers.cumsum(axis=1)
    positives, negatives = accepted[:, -1], fooled[:, -1]
    threshold = (accepted >= _KEPT * positives[:, None] - 1e-9).argmax(axis=1)
    return {
        # A tie counts as half a pair in the right order.
        "auroc": (outliers * (accepted - in_distribution / 2)).sum(axis=1) / (positives * negatives),
        "aupr": (in_distribution * accepted / np.maximum(accepted + fooled, 1)).sum(axis=1) / positives,
        "fpr95": fooled[np.arange(len(fooled)), threshold] / negatives,
    }


def detection(
    in_distribution: np.ndarray,
    outliers: np.ndarray,
    resamples: int = 1000,
    seed: int = 0,
    groups: np.ndarray | None = None,
) -> dict[str, float]:
    """AUROC, AUPR (average precision) and FPR95 of two sets of uncertainties, with 95% bootstrap intervals.

    FPR95 is the share of outliers accepted at the lowest threshold that accepts 95% of the in-distribution images.
    Those may have `groups`.
    """
    levels, level = np.unique(np.concatenate([in_distribution, outliers]), return_inverse=True)

    def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
        cells = level + len(levels) * (np.arange(len(level)) >= len(in_distribution))
        cells = cells + 2 * len(levels) * np.arange(len(counts))[:, None]
        totals = np.bincount(cells.ravel(), counts.ravel(), 2 * len(levels) * len(counts))
        return _curves(*totals.reshape(len(counts), 2, -1).swapaxes(0, 1))

    every = None if groups is None else np.concatenate([groups, np.arange(len(outliers))])
    return bootstrap(measure, [len(in_distribution), len(outliers)], resamples, seed, every)
