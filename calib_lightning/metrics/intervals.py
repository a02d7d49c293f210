"""95% intervals for metrics whose bootstrap intervals do not cover, since it cannot draw what it has not seen."""

from typing import Any

import numpy as np

from calib_lightning.inputs.blocks import blocks
from calib_lightning.metrics import calibration
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.reliability import Z_95, effective_trials, rate_interval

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
        intervals["balanced_accuracy"] = _balanced_accuracy(outcomes, groups)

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


def _balanced_accuracy(outcomes: Outcomes, groups: np.ndarray | None) -> tuple[float, float]:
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
