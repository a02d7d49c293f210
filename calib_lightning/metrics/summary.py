"""Every metric of one set of predictions, with its 95% interval."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from calib_lightning.base import blocks
from calib_lightning.metrics import calibration
from calib_lightning.metrics.calibration import Z_95, effective_trials, rate_interval
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.ranking import RiskCoverage
from calib_lightning.metrics.resampling import Measure, Rows, bootstrap_rows

_SET_BY_MISTAKES = ("nll", "brier", "aurc", "augrc")
_FEWEST_MISTAKES = 10
_DRAWS = 1000
_RESOLUTION = 1e-3  # Of a chance level. With no mistake at all, it and the estimate differ only by rounding.


def mended(summary: dict[str, float], outcomes: Outcomes, groups: np.ndarray | None) -> dict[str, float]:
    """Returns the `summary` with its bootstrap intervals replaced or widened, and with `ece_chance`.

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
    chance = {name: level / np.sqrt(independent_share) for name, level in chance_levels(outcomes, summary).items()}
    widest_gap = np.abs(summary["confidence"] - np.array(intervals["accuracy"])).max()
    for name, level in chance.items():
        if f"{name}_low" in summary and np.isfinite(summary[name]):
            floor = widest_gap * (2 / outcomes.probs.shape[1] if name == "ece_classwise" else 1)
            low = min(summary[f"{name}_low"], max(0, summary[name] - level - _RESOLUTION))
            intervals[name] = low, max(summary[f"{name}_high"], floor)

    bounds = {
        f"{name}_{end}": float(bound)
        for name, both in intervals.items()
        for end, bound in zip(("low", "high"), both, strict=True)
    }
    return summary | bounds | {"ece_chance": float(chance["ece"])}


def _balanced_accuracy_interval(outcomes: Outcomes, groups: np.ndarray | None) -> tuple[float, float]:
    """Joins the classes' own intervals, as independent errors add up (Zou and Donner 2008)."""
    order = np.argsort(outcomes.labels, kind="stable")
    by_class = np.split(order, np.unique(outcomes.labels[order], return_index=True)[1][1:])
    rates = np.array([outcomes.correct[rows].mean() for rows in by_class])
    bounds = [rate_interval(outcomes.correct[rows], None if groups is None else groups[rows]) for rows in by_class]
    below, above = np.linalg.norm(np.array(bounds).T - rates, axis=1) / len(rates)
    return rates.mean() - below, rates.mean() + above


def chance_levels(outcomes: Outcomes, wanted: dict[str, float]) -> dict[str, float]:
    """Returns the level that each calibration error stays under 97.5% of the time, if the model is calibrated."""
    ones = np.ones((1, len(outcomes)))
    by_width = _calibrated_gaps(outcomes, calibration.equal_width_ends(outcomes.confidence))
    by_mass = _calibrated_gaps(outcomes, calibration.equal_mass_ends(outcomes.confidence, ones))
    draws = {
        "ece": calibration.ece(by_width[0], len(outcomes)),
        "mce": calibration.mce(*by_width),
        "ece_equal_mass": calibration.ece(by_mass[0], len(outcomes)),
    }
    levels = {name: float(np.quantile(each, 0.975)) for name, each in draws.items()}
    levels["ece_smooth"] = max(levels["ece"], levels["ece_equal_mass"])  # Smoothing averages more rows than a bin.
    if "ece_classwise" in wanted:
        levels["ece_classwise"] = _classwise_chance(outcomes.probs)
    return {name: level for name, level in levels.items() if name in wanted}


def _calibrated_gaps(outcomes: Outcomes, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Draws each bin's sum of confidence − correct [B, BINS] for a calibrated model, and returns its size too."""
    ones = np.ones((1, len(outcomes)))
    sizes, expected = (calibration.bin_sums(ones * values, ends) for values in (1, outcomes.confidence))
    rates = (expected / np.maximum(sizes, 1)).clip(0, 1)
    right = np.random.default_rng(0).binomial(sizes.astype(int), rates, (_DRAWS, calibration.BINS))
    return expected - right, sizes


def _classwise_chance(probs: np.ndarray) -> float:
    """There are too many cells to draw. The mean of a cell's gap is at most its standard deviation."""
    (rows, classes), variances = probs.shape, np.zeros(probs.shape[1] * calibration.BINS)
    for some in blocks(rows, classes):
        cells = calibration.equal_width_bins(probs[some]) + calibration.BINS * np.arange(classes)
        variances += np.bincount(cells.ravel(), (probs[some] * (1 - probs[some])).ravel(), len(variances))
    return (np.sqrt(variances).sum() + Z_95 * np.sqrt(variances.sum())) / (rows * classes)


def measure(outcomes: Outcomes, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric [B] on the resamples `counts` [B, N], in the order of results.csv. One that is unknown is NaN."""
    total, unknown = counts.sum(axis=1), np.full(len(counts), np.nan)
    is_whole = outcomes.has_every_class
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
        "brier": counts @ outcomes.brier() / total if is_whole else unknown,
        "aurc": selection.aurc(),
        "augrc": selection.augrc(),
        "confidence": counts @ outcomes.confidence / total,
        "ece_equal_mass": calibration.ece(calibration.bin_sums(excess, equal_mass), total),
        "ece_classwise": calibration.classwise_ece(outcomes.probs, outcomes.labels, counts) if is_whole else unknown,
        "ece_smooth": calibration.smooth_ece(outcomes.confidence, outcomes.correct, counts),
        "balanced_accuracy": _balanced_accuracy(outcomes, counts) if is_whole else unknown,
    }


def _balanced_accuracy(outcomes: Outcomes, counts: np.ndarray) -> np.ndarray:
    """The mean over the classes that a resample has, of each one's accuracy."""
    rows, classes = np.arange(len(outcomes)), np.unique(outcomes.labels, return_inverse=True)[1]
    sizes, right = (
        counts @ sparse.csr_array((each, (rows, classes))) for each in (np.ones(len(rows)), outcomes.correct)
    )
    return (right / np.maximum(sizes, 1)).sum(axis=1) / (sizes > 0).sum(axis=1)


def _measure_briefly(outcomes: Outcomes, counts: np.ndarray) -> dict[str, np.ndarray]:
    total, ends = counts.sum(axis=1), calibration.equal_width_ends(outcomes.confidence)
    return {
        "accuracy": counts @ outcomes.correct / total,
        "nll": counts @ np.where(np.isfinite(outcomes.nll), outcomes.nll, np.nan) / total,
        "ece": calibration.ece(calibration.bin_sums(counts * (outcomes.confidence - outcomes.correct), ends), total),
        "brier": counts @ outcomes.brier() / total,
        "confidence": counts @ outcomes.confidence / total,
    }


def summarise(
    outcomes: Outcomes, resamples: int = 1000, seed: int = 0, groups: np.ndarray | None = None
) -> dict[str, float]:
    """`groups` [N] are in the examples' own order, and are resampled whole."""
    summary = bootstrap_rows(partial(_on_rows, measure, outcomes), len(outcomes), resamples, seed, groups)
    return mended(summary, outcomes, None if groups is None else groups[outcomes.rows]) if resamples else summary


def summarise_part(outcomes: Outcomes, resamples: int, groups: np.ndarray | None) -> dict[str, float]:
    """Returns the main metrics of a class or a slice. Its accuracy has an interval even with no resamples."""
    is_alone = len(outcomes) == 1 or (groups is not None and groups.min() == groups.max())
    on_rows = partial(_on_rows, _measure_briefly, outcomes)
    summary = bootstrap_rows(on_rows, len(outcomes), 0 if is_alone else resamples, groups=groups)
    sorted_groups = None if groups is None else groups[outcomes.rows]
    if resamples and not is_alone:
        return mended(summary, outcomes, sorted_groups)
    low, high = rate_interval(outcomes.correct, sorted_groups)
    return summary | {"accuracy_low": float(low), "accuracy_high": float(high)}


def _on_rows(of_outcomes: Callable[..., dict[str, np.ndarray]], outcomes: Outcomes, rows: Rows) -> Measure:
    # Counts come in the examples' own order, so that predictors of one test set see the same resamples.
    chosen = outcomes if isinstance(rows, slice) else outcomes.subset(rows)
    return lambda counts: of_outcomes(chosen, counts.take(chosen.rows, 1))
