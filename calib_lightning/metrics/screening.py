"""Finding one class among the rest: ROC and precision–recall curves, and the rates at one cut, with 95% intervals."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from calib_lightning.metrics.calibration import Z_95, clopper_pearson, rate_interval
from calib_lightning.metrics.resampling import Measure, Rows, bootstrap_rows

SCREENING_METRICS = ["auroc", "average_precision", "sensitivity", "specificity", "precision_positive"]
_ENOUGH_FOR_BOOTSTRAP = 100  # With fewer independent images of either kind, a bootstrap alone covers too seldom.


@dataclass(frozen=True)
class Roc:
    """The images that each cut flags, in each of B resamples. The cuts fall, so the last one flags every image."""

    true_positives: np.ndarray  # [B, L]
    false_positives: np.ndarray  # [B, L]

    @classmethod
    def of(cls, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None) -> Self:
        """Return the curve of `scores` [N], higher for a likelier positive, with each image's `weights` [B, N]."""
        order = np.argsort(-scores)
        weights = np.ones((1, len(scores))) if weights is None else weights.take(order, 1)
        last_of_tie = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        flagged = weights.cumsum(axis=1).take(last_of_tie, 1)
        true_positives = np.where(is_positive[order], weights, 0).cumsum(axis=1).take(last_of_tie, 1)
        return cls(true_positives, flagged - true_positives)

    @property
    def sensitivity(self) -> np.ndarray:
        return _ratio(self.true_positives, self.true_positives[:, -1:])

    @property
    def false_positive_rate(self) -> np.ndarray:
        return _ratio(self.false_positives, self.false_positives[:, -1:])

    def precision(self, prevalence: float | None = None) -> np.ndarray:
        """Return each cut's precision [B, L], at this prevalence or else at the images' own."""
        if prevalence is None:
            return _ratio(self.true_positives, self.true_positives + self.false_positives)
        return precision_at(prevalence, self.sensitivity, self.false_positive_rate)

    def auroc(self) -> np.ndarray:
        """Return the area under the curve [B], by trapezoids. A tie counts as half a pair in the right order."""
        heights = self.sensitivity - np.diff(self.sensitivity, prepend=0) / 2
        return (heights * np.diff(self.false_positive_rate, prepend=0)).sum(axis=1)

    def average_precision(self, prevalence: float | None = None) -> np.ndarray:
        """Return Σₗ (sensitivityₗ − sensitivityₗ₋₁) precisionₗ over the cuts, [B]."""
        return (np.diff(self.sensitivity, prepend=0) * np.nan_to_num(self.precision(prevalence))).sum(axis=1)


def precision_at(prevalence: float, sensitivity: np.ndarray, false_positive_rate: np.ndarray) -> np.ndarray:
    """Return the precision at a prevalence q, by Bayes' rule: q TPR / (q TPR + (1 − q) FPR)."""
    true_positives = prevalence * sensitivity
    return _ratio(true_positives, true_positives + (1 - prevalence) * false_positive_rate)


def measure_screening(
    scores: np.ndarray, is_positive: np.ndarray, is_flagged: np.ndarray, weights: np.ndarray, prevalence: float | None
) -> dict[str, np.ndarray]:
    """Return each of the `SCREENING_METRICS` [B] under the images' `weights` [B, N]. An undefined one is NaN."""
    roc = Roc.of(scores, is_positive, weights)
    true_positives = weights @ (is_flagged & is_positive)
    false_positives = weights @ (is_flagged & ~is_positive)
    sensitivity = _ratio(true_positives, weights @ is_positive)
    false_positive_rate = _ratio(false_positives, weights @ ~is_positive)
    if prevalence is None:
        precision = _ratio(true_positives, true_positives + false_positives)
    else:
        precision = precision_at(prevalence, sensitivity, false_positive_rate)
    values = roc.auroc(), roc.average_precision(prevalence), sensitivity, 1 - false_positive_rate, precision
    return dict(zip(SCREENING_METRICS, values, strict=True))


def summarise_screening(
    scores: np.ndarray,
    is_positive: np.ndarray,
    is_flagged: np.ndarray,
    prevalence: float | None = None,
    resamples: int = 1000,
    groups: np.ndarray | None = None,
) -> dict[str, float]:
    """Return the `SCREENING_METRICS` of N images, each with `_low` and `_high`. The areas' intervals need `resamples`.

    Precision and average precision are those at the `prevalence`, if one is given. `groups` [N] are resampled whole.
    """
    measured = measure_screening(scores, is_positive, is_flagged, np.ones((1, len(scores))), prevalence)
    summary = {name: float(values[0]) for name, values in measured.items()}

    def interval_among(rows: np.ndarray, events: np.ndarray) -> np.ndarray:
        if not rows.any():
            return np.full(2, np.nan)
        return np.array(rate_interval(events[rows], None if groups is None else groups[rows]))

    intervals = {
        "sensitivity": interval_among(is_positive, is_flagged),
        "specificity": interval_among(~is_positive, ~is_flagged),
        "precision_positive": interval_among(is_flagged, is_positive),
    }
    if prevalence is not None:
        intervals["precision_positive"] = precision_at(
            prevalence, intervals["sensitivity"], 1 - intervals["specificity"]
        )
    if resamples and np.isfinite(summary["auroc"]):
        intervals |= _area_intervals(summary, scores, is_positive, prevalence, resamples, groups)
    for name, (low, high) in intervals.items():
        summary |= {f"{name}_low": float(low), f"{name}_high": float(high)}
    return summary


def _area_intervals(
    estimates: dict[str, float],
    scores: np.ndarray,
    is_positive: np.ndarray,
    prevalence: float | None,
    resamples: int,
    groups: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """Return the bootstrap intervals of AUROC and average precision.

    On few images each is widened to hold a formula's interval too, since a bootstrap of a perfect ranking has no width.
    That of average precision is a rate's, over the positives (Boyd et al. 2013). At a low prevalence one negative image
    weighs much, and no resample has one that ranks higher than any seen. So the lower end there supposes one on top.
    """
    average_precision = estimates["average_precision"]

    def on_rows(rows: Rows) -> Measure:
        def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
            roc = Roc.of(scores[rows], is_positive[rows], counts)
            areas = {"auroc": roc.auroc(), "average_precision": roc.average_precision(prevalence)}
            if prevalence is not None:
                areas["cautious"] = Roc(roc.true_positives, roc.false_positives + 1).average_precision(prevalence)
            # A resample that lacks one kind of image says nothing.
            return {
                name: np.nan_to_num(area, nan=estimates.get(name, average_precision)) for name, area in areas.items()
            }

        return measure

    resampled = bootstrap_rows(on_rows, len(scores), resamples, groups=groups)
    if "cautious_low" in resampled:
        resampled["average_precision_low"] = resampled["cautious_low"]
    units = np.arange(len(scores)) if groups is None else groups
    positives = len(np.unique(units[is_positive]))
    negatives = len(np.unique(units[~is_positive]))
    by_formula: dict[str, Any] = {
        "auroc": _auroc_score_interval(estimates["auroc"], positives, negatives),
        "average_precision": clopper_pearson(np.array(min(average_precision, 1) * positives), positives),
    }
    intervals = {}
    for name, formula_bounds in by_formula.items():
        bounds = [resampled[key] for key in (f"{name}_low", f"{name}_high") if key in resampled]
        if min(positives, negatives) < _ENOUGH_FOR_BOOTSTRAP:
            bounds += map(float, formula_bounds)
        intervals[name] = np.array([min(bounds), max(bounds)])
    return intervals


def _auroc_score_interval(auroc: float, positives: int, negatives: int) -> tuple[float, float]:
    """Return the areas θ from which the estimate lies within z standard errors (Newcombe 2006, method 5).

    Var = θ (1 − θ) [1 + k (1 − θ) / (2 − θ) + k θ / (1 + θ)] / (m n),   with k = (m + n) / 2 − 1
    """
    k = (positives + negatives) / 2 - 1

    def excess(area: float) -> float:
        variance = area * (1 - area) * (1 + k * (1 - area) / (2 - area) + k * area / (1 + area))
        return (area - auroc) ** 2 - Z_95**2 * variance / (positives * negatives)

    inside = float(np.clip(auroc, 1e-9, 1 - 1e-9))
    low = scipy.optimize.brentq(excess, 0, inside) if auroc > 1e-9 else 0
    high = scipy.optimize.brentq(excess, inside, 1) if auroc < 1 - 1e-9 else 1
    return low, high


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with NaN and no warning for 0 / 0."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return numerator / denominator
