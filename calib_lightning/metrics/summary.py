"""Every metric of one set of predictions, with its 95% interval."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from calib_lightning.metrics import calibration
from calib_lightning.metrics.bootstrap import Measure, Rows, bootstrap_rows
from calib_lightning.metrics.intervals import mended
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.reliability import rate_interval
from calib_lightning.metrics.selective import RiskCoverage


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
