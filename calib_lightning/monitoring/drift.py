"""Two-sample tests of new images against the reference ones, on a few scalars (Rabanser et al. 2019)."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import kstwo

PREDICTED_CLASSES = "predicted classes"
_BINS, _DRAWS = 64, 9999


@dataclass(frozen=True)
class Drift:
    """Each p-value is multiplied by the number of tests (Bonferroni), so any one may raise the alarm."""

    p_values: dict[str, float]  # By scalar, and for the predicted classes.
    beyond_shares: dict[str, float]  # By scalar, against reference images in the new class shares.
    above_median: dict[str, float]  # By scalar, the share of new images above the median of those.
    false_alarm_rate: float

    @property
    def p_value(self) -> float:
        return min(self.p_values.values())

    @property
    def found(self) -> bool:
        return self.p_value <= self.false_alarm_rate

    @property
    def changed(self) -> list[str]:
        """The scalars whose drift the class shares do not explain, the largest change first."""
        names = (name for name, p in self.beyond_shares.items() if self.found and p <= self.false_alarm_rate)
        return sorted(names, key=lambda name: -abs(self.above_median[name] - 0.5))


@dataclass(frozen=True)
class Histograms:
    """Of S scalars of the reference images, over bins of equal mass. No image's values can be told from them."""

    edges: np.ndarray  # [S, B]
    below: np.ndarray  # [S, B], how many images are at or under each edge
    below_in_group: np.ndarray  # [G, S, B], the same for each group of true classes
    sizes: np.ndarray  # [G], or 0 for a group of one image, which is left out of the above
    predicted: np.ndarray  # [G], how many answers fell into each group

    @classmethod
    def of(cls, scalars: np.ndarray, true: np.ndarray, predicted: np.ndarray, groups: int) -> Self:
        """From `scalars` [N, S], and each image's `true` and `predicted` group."""
        edges = np.quantile(scalars, np.arange(1, _BINS) / _BINS, axis=0, method="midpoint").T.astype(np.float32)
        is_below, sizes = scalars[:, :, None] <= edges, np.bincount(true, minlength=groups)
        sizes[sizes == 1] = 0
        in_group = np.stack([is_below[true == group].sum(axis=0) * bool(size) for group, size in enumerate(sizes)])
        return cls(
            edges, is_below.sum(axis=0), in_group.astype(np.int16), sizes, np.bincount(predicted, minlength=groups)
        )

    @property
    def count(self) -> int:
        return int(self.predicted.sum())

    def test(self, scalars: dict[str, np.ndarray], predicted: np.ndarray, shares: np.ndarray, rate: float) -> Drift:
        """Of new images, from each one's `scalars` and `predicted` group, and the groups' estimated `shares`."""
        new = (np.stack([*scalars.values()], axis=1)[:, :, None] <= self.edges).mean(axis=0)
        pooled, sizes, tests = self.below / self.count, np.maximum(self.sizes, 1), len(scalars) + 1
        by_group = np.where(self.sizes[:, None, None] > 0, self.below_in_group / sizes[:, None, None], pooled)
        mixed, mixed_count = np.tensordot(shares, by_group, 1), 1 / (shares**2 / sizes).sum()

        def against(reference: np.ndarray, count: float) -> dict[str, float]:
            """Kolmogorov and Smirnov's test. At the edges alone, it can only err on the safe side."""
            size = max(1, round(1 / (1 / count + 1 / len(predicted))))
            found = tests * kstwo.sf(np.abs(new - reference).max(axis=1), size)
            return dict(zip(scalars, found.clip(max=1).tolist(), strict=True))

        classes = min(1, tests * _same_counts(self.predicted, np.bincount(predicted, minlength=len(sizes))))
        median = np.abs(mixed - 0.5).argmin(axis=1)
        above = 0.5 + (mixed - new)[np.arange(len(new)), median]
        return Drift(
            against(pooled, self.count) | {PREDICTED_CLASSES: classes},
            against(mixed, mixed_count),
            dict(zip(scalars, above.clip(0, 1).tolist(), strict=True)),
            rate,
        )


def _same_counts(first: np.ndarray, second: np.ndarray) -> float:
    """The p-value of χ², by permutation, which holds however few images a class has."""
    totals, size = first + second, int(second.sum())
    drawn = np.random.default_rng(0).multivariate_hypergeometric(totals, size, _DRAWS)
    expected = totals * size / totals.sum()
    statistics = (np.square(np.vstack([second, drawn]) - expected) / np.maximum(expected, 1e-9)).sum(axis=1)
    return float((statistics >= statistics[0] - 1e-9).mean())
