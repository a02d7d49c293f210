"""Every metric of one set of predictions, with its 95% bootstrap interval."""

from collections.abc import Callable, Iterator

import numpy as np

from calib_lightning.metrics import calibration
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.selective import RiskCoverage

_CALIBRATION_ERRORS = {"ece", "mce", "ece_equal_mass", "ece_classwise", "ece_smooth"}
_COUNTS_AT_ONCE = 1_000_000


def measure(outcomes: Outcomes, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric [B] on the resamples `counts` [B, N], in the order of the columns of results.csv."""
    top = outcomes.confidence, outcomes.correct, counts
    residuals = outcomes.residuals()
    equal_width = calibration.equal_width_ends(outcomes.confidence)
    selection = RiskCoverage.of(-outcomes.confidence, outcomes.correct, counts)
    return {
        "accuracy": counts @ outcomes.correct / len(outcomes),
        "nll": counts @ outcomes.nll / len(outcomes),
        "ece": calibration.ece(*top, equal_width),
        "mce": calibration.mce(*top, equal_width),
        "brier": counts @ np.square(residuals).sum(axis=1) / len(outcomes),
        "aurc": selection.aurc(),
        "augrc": selection.augrc(),
        "confidence": counts @ outcomes.confidence / len(outcomes),
        "ece_equal_mass": calibration.ece(*top, calibration.equal_mass_ends(outcomes.confidence, counts)),
        "ece_classwise": calibration.classwise_ece(outcomes.probs, residuals, counts),
        "ece_smooth": calibration.smooth_ece(*top),
    }


def resample(groups: list[int], resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Bootstrap counts [B, N], a few resamples at a time. Each group of rows is resampled within itself."""
    generator = np.random.default_rng(seed)
    rows = sum(groups)
    at_once = max(1, _COUNTS_AT_ONCE // rows)
    for done in range(0, resamples, at_once):
        batch = min(at_once, resamples - done)
        starts = np.cumsum([0, *groups[:-1]]) + np.arange(batch)[:, None] * rows
        picks = [generator.integers(size, size=(batch, size)) + starts[:, [i]] for i, size in enumerate(groups)]
        yield np.bincount(np.hstack(picks).ravel(), minlength=batch * rows).reshape(batch, rows).astype(np.float64)


def bootstrap(
    measure: Callable[[np.ndarray], dict[str, np.ndarray]], groups: list[int], resamples: int, seed: int = 0
) -> dict[str, float]:
    """The metrics, then `<metric>_low` and `<metric>_high`: the percentile interval, unless `resamples` is 0.

    Resampling adds noise to every bin, which inflates a calibration error: for a well-calibrated model, the plain
    interval can lie wholly above the estimate. Those intervals are moved so that their median is the estimate.
    """
    estimates = {name: float(value[0]) for name, value in measure(np.ones((1, sum(groups)))).items()}
    if resamples == 0:
        return estimates
    batches = [measure(counts) for counts in resample(groups, resamples, seed)]
    intervals: dict[str, float] = {}
    for name, estimate in estimates.items():
        bounds = np.quantile(np.concatenate([batch[name] for batch in batches]), [0.025, 0.5, 0.975])
        if name in _CALIBRATION_ERRORS:
            bounds = np.clip(bounds - bounds[1] + estimate, 0, 1)
        intervals |= {f"{name}_low": float(bounds[0]), f"{name}_high": float(bounds[2])}
    return estimates | intervals


def summarise(outcomes: Outcomes, resamples: int = 1000, seed: int = 0) -> dict[str, float]:
    # Drawn in the examples' own order, so that predictors of one test set see the same resamples.
    return bootstrap(lambda counts: measure(outcomes, counts.take(outcomes.rows, 1)), [len(outcomes)], resamples, seed)
