"""Two-sample tests of new images against the reference ones, on a few scalars (Rabanser et al. 2019)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

PREDICTED_CLASSES = "predicted classes"  # The name of the test on how often each class is the answer.
_BINS = 64  # Of each scalar's histogram.
_PERMUTATIONS = 9999  # Of the χ² test.


@dataclass(frozen=True)
class Drift:
    """The results of the drift tests.

    Each p-value is multiplied by the number of tests (Bonferroni), so any one may raise the alarm.
    """

    p_values: dict[str, float]  # By scalar, and for the predicted classes.
    beyond_shares: dict[str, float]  # P-values by scalar, against reference images reweighted to the new class shares.
    above_median: dict[str, float]  # By scalar, the share of new images above the median of those reweighted ones.
    false_alarm_rate: float

    @property
    def p_value(self) -> float:
        """The p-value of all the tests together."""
        return min(self.p_values.values())

    @property
    def found(self) -> bool:
        """Whether any test raises the alarm."""
        return self.p_value <= self.false_alarm_rate

    @property
    def changed(self) -> list[str]:
        """The scalars whose drift label shift does not explain, the largest change first."""
        if not self.found:
            return []
        names = [name for name, p_value in self.beyond_shares.items() if p_value <= self.false_alarm_rate]
        return sorted(names, key=lambda name: -abs(self.above_median[name] - 0.5))


@dataclass(frozen=True)
class Histograms:
    """Cumulative histograms of S scalars of the reference images, in all and for each of G groups of classes.

    Their bins have equal mass. No image's values can be told from them.
    """

    edges: np.ndarray  # [S, B]
    below: np.ndarray  # [S, B], how many images are at or under each edge.
    below_in_group: np.ndarray  # [G, S, B], the same for each group of true classes.
    sizes: np.ndarray  # [G], the images in each group. A group of one image has 0, and is left out of the above.
    predicted: np.ndarray  # [G], how many answers fell into each group.

    @classmethod
    def of(cls, scalars: np.ndarray, true_groups: np.ndarray, predicted_groups: np.ndarray, group_count: int) -> Self:
        """Count the `scalars` [N, S] of images whose true and predicted classes are in these groups [N]."""
        edges = np.quantile(scalars, np.arange(1, _BINS) / _BINS, axis=0, method="midpoint").T.astype(np.float32)
        is_below = scalars[:, :, None] <= edges
        sizes = np.bincount(true_groups, minlength=group_count)
        sizes[sizes == 1] = 0  # Its histogram would give that image's values away.
        below_in_group = np.stack([is_below[true_groups == group].sum(axis=0) for group in range(len(sizes))])
        below_in_group[sizes == 0] = 0
        predicted = np.bincount(predicted_groups, minlength=group_count)
        return cls(edges, is_below.sum(axis=0), below_in_group.astype(np.int16), sizes, predicted)

    @property
    def count(self) -> int:
        """The number of reference images."""
        return int(self.predicted.sum())

    def test(
        self,
        scalars: dict[str, np.ndarray],
        predicted_groups: np.ndarray,
        group_shares: np.ndarray,
        false_alarm_rate: float,
    ) -> Drift:
        """Test new images for drift by their `scalars` [N], `predicted_groups` [N] and estimated `group_shares` [G]."""
        test_count = len(scalars) + 1
        new_cdf = (np.stack(list(scalars.values()), axis=1)[:, :, None] <= self.edges).mean(axis=0)  # [S, B]
        pooled_cdf = self.below / self.count
        sizes = np.maximum(self.sizes, 1)
        group_cdfs = np.where(self.sizes[:, None, None] > 0, self.below_in_group / sizes[:, None, None], pooled_cdf)
        reweighted_cdf = np.tensordot(group_shares, group_cdfs, 1)
        reweighted_count = 1 / (group_shares**2 / sizes).sum()  # Kish's effective sample size.

        def kolmogorov_smirnov(reference_cdf: np.ndarray, reference_count: float) -> dict[str, float]:
            """Return each scalar's p-value for D = max |F_new − F_reference|, at the sample size nm / (n + m).

            D is taken at the edges alone, so the test can only err on the safe side.
            """
            size = max(1, round(1 / (1 / reference_count + 1 / len(predicted_groups))))
            p_values = test_count * scipy.stats.kstwo.sf(np.abs(new_cdf - reference_cdf).max(axis=1), size)
            return dict(zip(scalars, p_values.clip(max=1).tolist(), strict=True))

        new_counts = np.bincount(predicted_groups, minlength=len(sizes))
        classes_p_value = min(1, test_count * _chi_squared_p_value(self.predicted, new_counts))
        median_edges = np.abs(reweighted_cdf - 0.5).argmin(axis=1)
        above_median = 0.5 + (reweighted_cdf - new_cdf)[np.arange(len(new_cdf)), median_edges]
        return Drift(
            p_values=kolmogorov_smirnov(pooled_cdf, self.count) | {PREDICTED_CLASSES: classes_p_value},
            beyond_shares=kolmogorov_smirnov(reweighted_cdf, reweighted_count),
            above_median=dict(zip(scalars, above_median.clip(0, 1).tolist(), strict=True)),
            false_alarm_rate=false_alarm_rate,
        )


def _chi_squared_p_value(reference_counts: np.ndarray, new_counts: np.ndarray) -> float:
    """Test whether two sets of counts [G] have one distribution, by χ² = Σ (new − expected)² / expected.

    The p-value comes from permutations, so it holds however few images a class has.
    """
    totals = reference_counts + new_counts
    size = int(new_counts.sum())
    permuted = np.random.default_rng(0).multivariate_hypergeometric(totals, size, _PERMUTATIONS)
    expected = totals * size / totals.sum()
    statistics = (np.square(np.vstack([new_counts, permuted]) - expected) / np.maximum(expected, 1e-9)).sum(axis=1)
    return float((statistics >= statistics[0] - 1e-9).mean())
