"""Every metric of one set of predictions, with its 95% bootstrap interval."""

import numpy as np

from calib_lightning.metrics import calibration
from calib_lightning.metrics.bootstrap import Measure, Rows, bootstrap_rows
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.selective import RiskCoverage


def measure(outcomes: Outcomes, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric [B] on the resamples `counts` [B, N], in the order of results.csv. One that is unknown is NaN."""
    total, unknown = counts[0].sum(), np.full(len(counts), np.nan)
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
    }


def summarise(outcomes: Outcomes, resamples: int = 1000, seed: int = 0) -> dict[str, float]:
    def on_rows(rows: Rows) -> Measure:
        # Counts come in the examples' own order, so that predictors of one test set see the same resamples.
        chosen = outcomes if isinstance(rows, slice) else outcomes.subset(rows)
        return lambda counts: measure(chosen, counts.take(chosen.rows, 1))

    return bootstrap_rows(on_rows, len(outcomes), resamples, seed)
