"""How well an uncertainty score ranks right answers before wrong ones, and known images before outliers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from calib_lightning.metrics.resampling import bootstrap

_TRUE_POSITIVE_RATE = 0.95  # The share of in-distribution images that are accepted where FPR95 is measured.


@dataclass(frozen=True)
class RiskCoverage:
    """A risk–coverage curve: what each threshold accepts, in each of B resamples.

    Tied rows go together, so their order cannot matter.
    """

    thresholds: np.ndarray  # [L], rising: −∞, which accepts nothing, and then each score that occurs.
    accepted: np.ndarray  # [B, L], rows whose score is at most the threshold
    errors: np.ndarray  # [B, L], the wrong ones among them

    @classmethod
    def of(cls, scores: np.ndarray, correct: np.ndarray, counts: np.ndarray | None = None) -> Self:
        """Return the curve of uncertainty `scores` [N] and `correct` [N], in any order, under `counts` [B, N]."""
        order = scores.argsort()
        counts = np.ones((1, len(scores))) if counts is None else counts
        last = np.flatnonzero(np.diff(scores[order], append=np.inf))  # The last row of each tie.
        sorted_counts = counts.astype(np.int32).take(order, 1)  # Running sums of integers are the faster.

        def running_totals(values: np.ndarray) -> np.ndarray:
            padded = np.zeros((len(values), len(last) + 1))
            sums = values.cumsum(axis=1, dtype=np.int32)
            padded[:, 1:] = sums if len(last) == len(scores) else sums.take(last, 1)
            return padded

        return cls(
            np.append(-np.inf, scores[order][last]),
            running_totals(sorted_counts),
            running_totals(sorted_counts * (correct[order] == 0)),
        )

    @classmethod
    def expected(cls, scores: np.ndarray, confidence: np.ndarray) -> Self:
        """Return the curve that needs no labels: each row counts as right in proportion to its `confidence` [N]."""
        curve = cls.of(scores, np.ones(len(scores)))
        errors = np.append(0, np.cumsum(1 - confidence[scores.argsort()].clip(max=1)))
        return replace(curve, errors=errors[curve.accepted.astype(int)])

    @property
    def coverage(self) -> np.ndarray:
        """The share of rows that each threshold accepts, [B, L]."""
        return self.accepted / self.accepted[:, -1:]

    @property
    def risk(self) -> np.ndarray:
        """The error among accepted answers. It is 0 where there are none."""
        return self.errors / np.maximum(self.accepted, 1)

    @property
    def selective_accuracy(self) -> np.ndarray:
        """The share of rows that are accepted and right, or deferred and wrong (Pautsch et al. 2023), [B, L].

        At the last threshold it is the accuracy.
        """
        return (self.accepted - 2 * self.errors + self.errors[:, -1:]) / self.accepted[:, -1:]

    def level(self, threshold: float | np.ndarray) -> np.ndarray:
        """Return the column that any threshold falls in."""
        return np.searchsorted(self.thresholds, threshold, side="right") - 1

    def best_threshold(self) -> float:
        """Return the highest threshold with the best selective accuracy.

        If that accepts every row, return ∞, which accepts every row of new data too.
        """
        level = len(self.thresholds) - 1 - self.selective_accuracy[0, ::-1].argmax()
        return np.inf if level == len(self.thresholds) - 1 else float(self.thresholds[level])

    def coverage_at(self, risk: float) -> np.ndarray:
        """Return the largest coverage whose risk is at most this, [B]."""
        return np.where(self.risk <= risk, self.coverage, 0).max(axis=1)

    def aurc(self) -> np.ndarray:
        """Return the area under the risk–coverage curve [B]: the mean over k of the error among the k surest rows.

        Tied rows count as their average over all orders. For a tie of m rows with e errors, after c rows with E errors,

            Σ_{j=1..m} (E + j e/m) / (c + j) = e + (E − c e/m) (H_{c+m} − H_c),   H being the harmonic numbers.
        """
        size = np.diff(self.accepted)  # m
        errors = np.diff(self.errors)  # e
        rows = self.accepted[:, -1]
        harmonic = np.append(0, np.cumsum(1 / np.arange(1, rows.max() + 1)))
        lead = self.errors[:, :-1] - self.accepted[:, :-1] * errors / np.maximum(size, 1)  # E − c e/m
        return (errors + lead * np.diff(harmonic[self.accepted.astype(int)])).sum(axis=1) / rows

    def augrc(self) -> np.ndarray:
        """Return the area under (accepted and wrong) / N against coverage, by trapezoids (Traub et al. 2024), [B]."""
        heights = (self.errors[:, :-1] + self.errors[:, 1:]) / 2
        return (heights * np.diff(self.accepted)).sum(axis=1) / self.accepted[:, -1] ** 2


def score_detection(
    in_distribution: np.ndarray,
    outliers: np.ndarray,
    resamples: int = 1000,
    seed: int = 0,
    groups: np.ndarray | None = None,
) -> dict[str, float]:
    """Return AUROC, AUPR (average precision) and FPR95 of two sets of uncertainties, with 95% bootstrap intervals.

    FPR95 is the share of outliers accepted at the lowest threshold that accepts 95% of the in-distribution images.
    Those may have `groups`.
    """
    levels, level_of_row = np.unique(np.concatenate([in_distribution, outliers]), return_inverse=True)

    def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
        # One histogram serves the batch, with a cell for each resample, kind of image and level of the score.
        is_outlier = np.arange(len(level_of_row)) >= len(in_distribution)
        cells = np.where(is_outlier, level_of_row + len(levels), level_of_row)
        cells = cells + 2 * len(levels) * np.arange(len(counts))[:, None]
        totals = np.bincount(cells.ravel(), counts.ravel(), 2 * len(levels) * len(counts))
        return detection_metrics(*totals.reshape(len(counts), 2, -1).swapaxes(0, 1))

    all_groups = None if groups is None else np.concatenate([groups, np.arange(len(outliers))])
    return bootstrap(measure, [len(in_distribution), len(outliers)], resamples, seed, all_groups)


def detection_metrics(in_distribution: np.ndarray, outliers: np.ndarray) -> dict[str, np.ndarray]:
    """Return AUROC, AUPR and FPR95 [B] from the number of images of each kind [B, L] at each rising score."""
    true_positives, false_positives = in_distribution.cumsum(axis=1), outliers.cumsum(axis=1)
    positives, negatives = true_positives[:, -1], false_positives[:, -1]
    threshold = (true_positives >= _TRUE_POSITIVE_RATE * positives[:, None] - 1e-9).argmax(axis=1)
    return {
        # A tie counts as half a pair in the right order.
        "auroc": (outliers * (true_positives - in_distribution / 2)).sum(axis=1) / (positives * negatives),
        "aupr": (in_distribution * true_positives / np.maximum(true_positives + false_positives, 1)).sum(axis=1)
        / positives,
        "fpr95": false_positives[np.arange(len(false_positives)), threshold] / negatives,
    }
