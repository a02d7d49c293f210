"""The numbers of a reliability diagram, apart from its drawing."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from calib_lightning.metrics.calibration import bin_sums, equal_mass_ends, equal_width_ends


@dataclass(frozen=True)
class Reliability:
    """One entry for each bin that is not empty. `low` and `high` bound its accuracy at 95% (Clopper–Pearson)."""

    count: np.ndarray
    confidence: np.ndarray
    accuracy: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @property
    def overconfidence(self) -> float:
        """Mean confidence minus accuracy, over all rows."""
        return float(np.average(self.confidence - self.accuracy, weights=self.count))


def reliability(confidence: np.ndarray, correct: np.ndarray, equal_mass: bool = False) -> Reliability:
    """Bin rows that come by rising `confidence` [N]."""
    ones = np.ones((1, len(confidence)))
    ends = equal_mass_ends(confidence, ones) if equal_mass else equal_width_ends(confidence)
    sums = np.concatenate([bin_sums(ones * values, ends) for values in (1, confidence, correct)])
    count, total_confidence, right = sums[:, sums[0] > 0]
    wrong = count - right
    return Reliability(
        count=count.astype(int),
        confidence=total_confidence / count,
        accuracy=right / count,
        low=np.where(right > 0, betaincinv(right, wrong + 1, 0.025), 0),
        high=np.where(wrong > 0, betaincinv(right + 1, wrong, 0.975), 1),
    )
