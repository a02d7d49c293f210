"""Every metric of one set of predictions, with its 95% interval."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy

from calib_lightning.base import block_slices
from calib_lightning.metrics import calibration
from calib_lightning.metrics.calibration import Z_95, effective_trials, rate_interval
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.ranking import RiskCoverage
from calib_lightning.metrics.resampling import Measure, Rows, bootstrap_rows

# The mistakes dominate these metrics, so with fewer than _FEWEST_MISTAKES of them they get no interval.
_SET_BY_MISTAKES = ("nll", "brier", "aurc", "augrc")
_FEWEST_MISTAKES = 10
_DRAWS = 1000  # Simulations of a calibrated model.
# The slack in a chance level. With no mistake at all, that level and the estimate differ only by rounding.
_RESOLUTION = 1e-3


def measure_resamples(outcomes: Outcomes, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return each metric [B] on the resamples `counts` [B, N], in the order of results.csv. An unknown one is NaN."""
    total = counts.sum(axis=1)
    unknown = np.full(len(counts), np.nan)
    has_every_class = outcomes.has_every_class
    equal_width = calibration.equal_width_ends(outcomes.confidence)
    equal_mass = calibration.equal_mass_ends(outcomes.confidence, counts)
    excess = counts * (outcomes.confidence - outcomes.correct)
    gaps = calibration.bin_sums(excess, equal_width)
    selection = RiskCoverage.of(-outcomes.confidence, outcomes.correct, counts)
    return {
        "accuracy": counts @ outcomes.correct / total,
        "nll": counts @ outcomes.nll / total if np.isfinite(outcomes.nll).all() else unknown,
        "ece": calibration.ece(gaps, total),
        "mce": calibration.mce(gaps, calibration.bin_sums(counts, equal_width)),
        "brier": counts @ outcomes.brier() / total if has_every_class else unknown,
        "aurc": selection.aurc(),
        "augrc": selection.augrc(),
        "confidence": counts @ outcomes.confidence / total,
        "ece_equal_mass": calibration.ece(calibration.bin_sums(excess, equal_mass), total),
        "ece_classwise": calibration.classwise_ece(outcomes.probs, outcomes.labels, counts)
        if has_every_class
        else unknown,
        "ece_smooth": calibration.smooth_ece(outcomes.confidence, outcomes.correct, counts),
        "balanced_accuracy": _balanced_accuracy(outcomes, counts) if has_every_class else unknown,
    }


def summarise_outcomes(
    outcomes: Outcomes, resamples: int = 1000, seed: int = 0, groups: np.ndarray | None = None
) -> dict[str, float]:
    """Return every metric, with its 95% interval unless `resamples` is 0.

    `groups` [N] are in the examples' own order, and are resampled whole.
    """
    summary = bootstrap_rows(
        partial(_measure_on_rows, measure_resamples, outcomes), len(outcomes), resamples, seed, groups
    )
    return (
        _mend_intervals(summary, outcomes, None if groups is None else groups[outcomes.rows]) if resamples else summary
    )


def summarise_part(outcomes: Outcomes, resamples: int, groups: np.ndarray | None) -> dict[str, float]:
    """Return the main metrics of a class or a slice. Its accuracy has an interval even with no resamples."""
    is_one_unit = len(outcomes) == 1 or (groups is not None and groups.min() == groups.max())
    on_rows = partial(_measure_on_rows, _measure_main_metrics, outcomes)
    summary = bootstrap_rows(on_rows, len(outcomes), 0 if is_one_unit else resamples, groups=groups)
    sorted_groups = None if groups is None else groups[outcomes.rows]
    if resamples and not is_one_unit:
        return _mend_intervals(summary, outcomes, sorted_groups)
    low, high = rate_interval(outcomes.correct, sorted_groups)
    return summary | {"accuracy_low": float(low), "accuracy_high": float(high)}


def _measure_on_rows(measure_outcomes: Callable[..., dict[str, np.ndarray]], outcomes: Outcomes, rows: Rows) -> Measure:
    """Return the function from bootstrap counts of these `rows` to their metrics."""
    # Counts come in the examples' own order, so that predictors of one test set see the same resamples.
    chosen = outcomes if isinstance(rows, slice) else outcomes.subset(rows)
    return lambda counts: measure_outcomes(chosen, counts.take(chosen.rows, 1))


def _measure_main_metrics(outcomes: Outcomes, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return the few metrics [B] that a class or a slice gets, on the resamples `counts` [B, N]."""
    total = counts.sum(axis=1)
    ends = calibration.equal_width_ends(outcomes.confidence)
    return {
        "accuracy": counts @ outcomes.correct / total,
        "nll": counts @ np.where(np.isfinite(outcomes.nll), outcomes.nll, np.nan) / total,
        "ece": calibration.ece(calibration.bin_sums(counts * (outcomes.confidence - outcomes.correct), ends), total),
        "brier": counts @ outcomes.brier() / total,
        "confidence": counts @ outcomes.confidence / total,
    }


def _balanced_accuracy(outcomes: Outcomes, counts: np.ndarray) -> np.ndarray:
    """Return the mean of the classes' accuracies [B], over the classes that each resample has."""
    rows = np.arange(len(outcomes))
    _, classes = np.unique(outcomes.labels, return_inverse=True)
    sizes = counts @ scipy.sparse.csr_array((np.ones(len(rows)), (rows, classes)))
    right = counts @ scipy.sparse.csr_array((outcomes.correct, (rows, classes)))
    return (right / np.maximum(sizes, 1)).sum(axis=1) / (sizes > 0).sum(axis=1)


def _mend_intervals(summary: dict[str, float], outcomes: Outcomes, groups: np.ndarray | None) -> dict[str, float]:
    """Return the `summary` with `ece_chance`, and with the bootstrap intervals that mislead replaced or widened.

    `groups` [N] are in the order of the `outcomes`.
    """
    intervals: dict[str, tuple[Any, Any]] = {"accuracy": rate_interval(outcomes.correct, groups)}
    if np.isfinite(summary.get("balanced_accuracy", np.nan)):
        intervals["balanced_accuracy"] = _balanced_accuracy_interval(outcomes, groups)

    independent_share = float(effective_trials(outcomes.correct, groups)) / len(outcomes)
    if (1 - outcomes.correct).sum() * independent_share < _FEWEST_MISTAKES:
        intervals |= {name: (np.nan, np.nan) for name in _SET_BY_MISTAKES if name in summary}

    # By the triangle inequality, the true error is at least the estimate less what noise alone gives. And it is at
    # least the gap between the mean confidence and the true accuracy, wherever in its interval that lies.
    chance = {name: level / np.sqrt(independent_share) for name, level in _chance_levels(outcomes, summary).items()}
    widest_gap = np.abs(summary["confidence"] - np.array(intervals["accuracy"])).max()
    for name, level in chance.items():
        if f"{name}_low" in summary and np.isfinite(summary[name]):
            floor = widest_gap * (2 / outcomes.probs.shape[1] if name == "ece_classwise" else 1)
            low = min(summary[f"{name}_low"], max(0, summary[name] - level - _RESOLUTION))
            intervals[name] = low, max(summary[f"{name}_high"], floor)

    bounds = {
        f"{name}_{end}": float(bound)
        for name, interval in intervals.items()
        for end, bound in zip(("low", "high"), interval, strict=True)
    }
    return summary | bounds | {"ece_chance": float(chance["ece"])}


def _balanced_accuracy_interval(outcomes: Outcomes, groups: np.ndarray | None) -> tuple[float, float]:
    """Return the interval of the mean of K classes' accuracies, from their own intervals (Zou and Donner 2008).

    Independent errors add up in squares, so each bound lies √Σₖ (boundₖ − accuracyₖ)² / K from the mean.
    """
    order = np.argsort(outcomes.labels, kind="stable")
    by_class = np.split(order, np.unique(outcomes.labels[order], return_index=True)[1][1:])
    rates = np.array([outcomes.correct[rows].mean() for rows in by_class])
    bounds = [rate_interval(outcomes.correct[rows], None if groups is None else groups[rows]) for rows in by_class]
    below, above = np.linalg.norm(np.array(bounds).T - rates, axis=1) / len(rates)
    return rates.mean() - below, rates.mean() + above


def _chance_levels(outcomes: Outcomes, wanted: dict[str, float]) -> dict[str, float]:
    """Return the level that each `wanted` calibration error stays under 97.5% of the time in a calibrated model."""
    ones = np.ones((1, len(outcomes)))
    gaps, sizes = _calibrated_gaps(outcomes, calibration.equal_width_ends(outcomes.confidence))
    equal_mass_gaps, _ = _calibrated_gaps(outcomes, calibration.equal_mass_ends(outcomes.confidence, ones))
    draws = {
        "ece": calibration.ece(gaps, len(outcomes)),
        "mce": calibration.mce(gaps, sizes),
        "ece_equal_mass": calibration.ece(equal_mass_gaps, len(outcomes)),
    }
    levels = {name: float(np.quantile(errors, 0.975)) for name, errors in draws.items()}
    levels["ece_smooth"] = max(levels["ece"], levels["ece_equal_mass"])  # Smoothing averages more rows than a bin.
    if "ece_classwise" in wanted:
        levels["ece_classwise"] = _classwise_chance(outcomes.probs)
    return {name: level for name, level in levels.items() if name in wanted}


def _calibrated_gaps(outcomes: Outcomes, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Draw each bin's sum of confidence − correct [B, BINS] for a calibrated model. Return them and the bins' sizes."""
    ones = np.ones((1, len(outcomes)))
    sizes, expected = (calibration.bin_sums(ones * values, ends) for values in (1, outcomes.confidence))
    rates = (expected / np.maximum(sizes, 1)).clip(0, 1)
    right = np.random.default_rng(0).binomial(sizes.astype(int), rates, (_DRAWS, calibration.ECE_BINS))
    return expected - right, sizes


def _classwise_chance(probs: np.ndarray) -> float:
    """Return a bound on the class-wise ECE that chance alone gives a calibrated model.

    There are too many cells of a class and a bin to draw. The mean of a cell's gap is at most its standard deviation σ,
    so the bound is (Σ σ + z √Σ σ²) / (N K).
    """
    rows, classes = probs.shape
    variances = np.zeros(classes * calibration.ECE_BINS)
    for block in block_slices(rows, classes):
        cells = calibration.equal_width_bins(probs[block]) + calibration.ECE_BINS * np.arange(classes)
        variances += np.bincount(cells.ravel(), (probs[block] * (1 - probs[block])).ravel(), len(variances))
    return (np.sqrt(variances).sum() + Z_95 * np.sqrt(variances.sum())) / (rows * classes)
