"""Uncertainty scores that are fitted to a predictor, for telling unknown classes and strange images from known ones."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor
from torch.nn import functional

from calib_lightning.base import seeded
from calib_lightning.metrics import RiskCoverage
from calib_lightning.monitoring.sample import Observed
from calib_lightning.predictors import FeatureScore, energy, entropy, max_logit_pnorm

FEWEST_IN_A_GROUP = 5  # Images. The mean of fewer would come close to being one image's features.

_NORMS = range(1, 11)
_LEAST_SHRINKAGE = 0.05


def means_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """The mean of the `values` [N, D] in each of `count` groups, or zero in an empty one."""
    sums = values.new_zeros(count, values.shape[1]).index_add_(0, groups, values)
    return sums / groups.bincount(minlength=count).clamp(min=1)[:, None]


def group_classes(features: Tensor, labels: Tensor, classes: int, most: int) -> Tensor:
    """Each class's group, [K], by Ward's clustering of their mean features. A tiny group joins the nearest."""
    sizes, means = labels.bincount(minlength=classes), means_by(labels, features, classes)
    present, groups = sizes.nonzero()[:, 0], torch.arange(classes)
    if len(present) > (most := max(1, min(most, len(labels) // FEWEST_IN_A_GROUP))):
        clusters = fcluster(linkage(means[present].numpy(), "ward"), most, "maxclust")
        groups[present] = present[np.unique(clusters, return_index=True)[1]][
            np.unique(clusters, return_inverse=True)[1]
        ]
    sizes, centres = groups[labels].bincount(minlength=classes), means_by(groups[labels], features, classes)
    if not len(large := (sizes >= FEWEST_IN_A_GROUP).nonzero()[:, 0]):
        return torch.zeros_like(groups)
    nearest = torch.cdist(centres[groups], centres[large]).argmin(1)
    return torch.where(sizes[groups] >= FEWEST_IN_A_GROUP, torch.searchsorted(large, groups), nearest)


@dataclass(frozen=True)
class ClassGaussians:
    """A Gaussian for each group of classes over L2-normalised features (Lee et al. 2018; Müller and Hein 2025).

    Their shared covariance keeps its R largest directions, and has one variance for all the others. It is shrunk
    towards its mean variance by D / (D + N), so that few images give the Euclidean distance.
    """

    means: Tensor  # [G, D], float16
    directions: Tensor  # [D, R], float16
    squeeze: Tensor  # [R]: what whitening takes off each direction, beyond what it does to all the others.
    variance: float  # Of those others, times D.

    @classmethod
    def fit(cls, features: Tensor, groups: Tensor, rank: int) -> Self:
        features, (count, width) = functional.normalize(features, dim=1), features.shape
        means = means_by(groups, features, int(groups.max()) + 1)
        residuals, rank = (features - means[groups]) / math.sqrt(count), min(rank, width - 1, count // 4)
        with seeded(0):
            _, values, directions = torch.svd_lowrank(residuals, min(2 * rank + 8, count, width), niter=4)
        variances, total = values[:rank].square(), residuals.square().sum().clamp(min=1e-12)
        variances = torch.cat([variances, (total - variances.sum()).clamp(min=0)[None] / (width - rank)])
        variances = variances.lerp(total / width, max(_LEAST_SHRINKAGE, width / (width + count)))
        squeeze = 1 - (variances[-1] / variances[:-1]).sqrt()
        return cls(means.half(), directions[:, :rank].half().contiguous(), squeeze, float(width * variances[-1]))

    def projections(self, features: Tensor) -> Tensor:
        """Onto the directions in which the images of a class vary most, [N, R]."""
        return functional.normalize(features, dim=1) @ self.directions.to(features)

    def distance(self, features: Tensor) -> Tensor:
        """The squared Mahalanobis distance to the nearest mean, over D: about 1 for a known image, [N]."""
        means, directions, squeeze = (each.to(features) for each in (self.means, self.directions, self.squeeze))
        centred = (each - means.mean(0) for each in (functional.normalize(features, dim=1), means))
        points, means = (each - (each @ directions * squeeze) @ directions.T for each in centred)
        nearest = (means.square().sum(1) - 2 * points @ means.T).amin(1)
        return (points.square().sum(1) + nearest) / self.variance


@dataclass(frozen=True)
class FittedScores:
    """`novelty` adds up entropy, energy and the Mahalanobis distance, each standardised on the validation images."""

    gaussians: ClassGaussians
    norm: int  # The p of `max_logit_pnorm`.
    temperature: float
    centres: Tensor  # [3]
    spreads: Tensor  # [3]

    @classmethod
    def fit(cls, gaussians: ClassGaussians, validation: Observed, labels: Tensor, temperature: float) -> Self:
        correct = (validation.log_probs.argmax(1) == labels).numpy()
        norm = min(
            _NORMS, key=lambda p: RiskCoverage.of(max_logit_pnorm(validation.logits, p).numpy(), correct).aurc()[0]
        )
        unscaled = cls(gaussians, norm, temperature, torch.zeros(3), torch.ones(3))
        spreads, centres = torch.std_mean(unscaled._parts(validation.logits, validation.features), 0, correction=0)
        return replace(unscaled, centres=centres, spreads=spreads.clamp(min=1e-3))

    def novelty(self, logits: Tensor, features: Tensor) -> Tensor:
        return ((self._parts(logits, features) - self.centres.to(logits)) / self.spreads.to(logits)).sum(1)

    def by_name(self) -> dict[str, FeatureScore]:
        return {
            "max_logit_pnorm": FeatureScore(lambda logits, _: max_logit_pnorm(logits, self.norm)),
            "mahalanobis": FeatureScore(lambda _, features: self.gaussians.distance(features)),
            "novelty": FeatureScore(self.novelty),
        }

    def _parts(self, logits: Tensor, features: Tensor) -> Tensor:
        probs = (logits.log_softmax(-1).logsumexp(0) / self.temperature).softmax(-1)
        return torch.stack([entropy(probs), energy(logits), self.gaussians.distance(features)], 1)
