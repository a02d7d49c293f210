"""Uncertainty scores that are fitted to a predictor, for telling unknown classes and strange images from known ones."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional

from calib_lightning.base import seeded
from calib_lightning.metrics import RiskCoverage
from calib_lightning.monitoring.sample import ObservedOutputs
from calib_lightning.predictors import FeatureScore, energy, entropy, max_logit_pnorm

FEWEST_IN_A_GROUP = 5  # Images. The mean of fewer would come close to being one image's features.

_NORMS = range(1, 11)  # The values of p that are tried for `max_logit_pnorm`.
_LEAST_SHRINKAGE = 0.05  # Of the covariance, towards its mean variance.


@dataclass(frozen=True)
class ClassGaussians:
    """A Gaussian for each group of classes over L2-normalised features (Lee et al. 2018; Müller and Hein 2025).

    Their shared covariance keeps its R largest directions, and has one variance for all the others. It is shrunk
    towards its mean variance by D / (D + N), so that few images give the Euclidean distance.
    """

    means: Tensor  # [G, D], float16
    directions: Tensor  # [D, R], float16
    squeeze: Tensor  # [R], 1 − σ_rest / σ: what whitening takes off each direction, beyond what it does to the rest.
    variance: float  # D σ²_rest, where σ²_rest is the variance of each remaining direction.

    @classmethod
    def fit(cls, features: Tensor, groups: Tensor, rank: int) -> Self:
        """Fit the Gaussians to the `features` [N, D] of images in these `groups` [N], with up to `rank` directions."""
        count, width = features.shape
        rank = min(rank, width - 1, count // 4)
        features = functional.normalize(features, dim=1)
        means = _group_means(groups, features, int(groups.max()) + 1)
        residuals = (features - means[groups]) / math.sqrt(count)
        with seeded(0):
            _, singular_values, directions = torch.svd_lowrank(residuals, min(2 * rank + 8, count, width), niter=4)

        total_variance = residuals.square().sum().clamp(min=1e-12)
        leading_variances = singular_values[:rank].square()
        rest_variance = (total_variance - leading_variances.sum()).clamp(min=0)[None] / (width - rank)
        shrinkage = max(_LEAST_SHRINKAGE, width / (width + count))
        variances = torch.cat([leading_variances, rest_variance]).lerp(total_variance / width, shrinkage)
        squeeze = 1 - (variances[-1] / variances[:-1]).sqrt()
        return cls(means.half(), directions[:, :rank].half().contiguous(), squeeze, float(width * variances[-1]))

    def projections(self, features: Tensor) -> Tensor:
        """Project `features` [N, D] onto the directions in which the images of a class vary most, giving [N, R]."""
        return functional.normalize(features, dim=1) @ self.directions.to(features)

    def distance(self, features: Tensor) -> Tensor:
        """Return the squared Mahalanobis distance [N] to the nearest mean, over D: min (x − μ)ᵀ Σ⁻¹ (x − μ) / D.

        It is about 1 for an image of a known class.
        """
        means = self.means.to(features)
        directions = self.directions.to(features)
        squeeze = self.squeeze.to(features)

        def whiten(vectors: Tensor) -> Tensor:
            centred = vectors - means.mean(0)
            return centred - (centred @ directions * squeeze) @ directions.T

        points = whiten(functional.normalize(features, dim=1))
        centres = whiten(means)
        # ‖x − μ‖² = ‖x‖² + (‖μ‖² − 2 x·μ), and only the bracket depends on the group.
        nearest = (centres.square().sum(1) - 2 * points @ centres.T).amin(1)
        return (points.square().sum(1) + nearest) / self.variance


@dataclass(frozen=True)
class FittedScores:
    """The uncertainty scores that have to be fitted: `max_logit_pnorm`, `mahalanobis` and `novelty`."""

    gaussians: ClassGaussians
    norm: int  # The p of `max_logit_pnorm`.
    temperature: float
    centres: Tensor  # [3], the mean of each term of the novelty, on the validation images.
    spreads: Tensor  # [3], their standard deviations.

    @classmethod
    def fit(cls, gaussians: ClassGaussians, validation: ObservedOutputs, labels: Tensor, temperature: float) -> Self:
        """Choose the norm with the lowest AURC on the validation images, and standardise the novelty on them."""
        is_correct = (validation.log_probs.argmax(1) == labels).numpy()

        def aurc_with(norm: int) -> float:
            return RiskCoverage.of(max_logit_pnorm(validation.logits, norm).numpy(), is_correct).aurc()[0]

        unscaled = cls(gaussians, min(_NORMS, key=aurc_with), temperature, torch.zeros(3), torch.ones(3))
        terms = unscaled._novelty_terms(validation.logits, validation.features)
        spreads, centres = torch.std_mean(terms, 0, correction=0)
        return replace(unscaled, centres=centres, spreads=spreads.clamp(min=1e-3))

    def novelty(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return the sum [N] of entropy, energy and Mahalanobis distance, each standardised on validation images."""
        return ((self._novelty_terms(logits, features) - self.centres.to(logits)) / self.spreads.to(logits)).sum(1)

    def by_name(self) -> dict[str, FeatureScore]:
        """Return the scores in the form that a predictor takes, by name."""
        return {
            "max_logit_pnorm": FeatureScore(lambda logits, _: max_logit_pnorm(logits, self.norm)),
            "mahalanobis": FeatureScore(lambda _, features: self.gaussians.distance(features)),
            "novelty": FeatureScore(self.novelty),
        }

    def _novelty_terms(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return entropy, energy and Mahalanobis distance [N, 3], from `logits` [M, N, K] and `features` [N, D]."""
        probs = (logits.log_softmax(-1).logsumexp(0) / self.temperature).softmax(-1)
        return torch.stack([entropy(probs), energy(logits), self.gaussians.distance(features)], 1)


def group_classes(features: Tensor, labels: Tensor, class_count: int, most_groups: int) -> Tensor:
    """Return each class's group [K], by Ward's clustering of their mean features. A tiny group joins the nearest."""
    class_means = _group_means(labels, features, class_count)
    present = labels.bincount(minlength=class_count).nonzero()[:, 0]
    most_groups = max(1, min(most_groups, len(labels) // FEWEST_IN_A_GROUP))
    groups = torch.arange(class_count)  # Until the end, a group has the number of its first class.
    if len(present) > most_groups:
        clusters = scipy.cluster.hierarchy.fcluster(
            scipy.cluster.hierarchy.linkage(class_means[present].numpy(), "ward"), most_groups, "maxclust"
        )
        _, first_in_cluster, cluster_numbers = np.unique(clusters, return_index=True, return_inverse=True)
        groups[present] = present[first_in_cluster][cluster_numbers]

    sizes = groups[labels].bincount(minlength=class_count)
    large_groups = (sizes >= FEWEST_IN_A_GROUP).nonzero()[:, 0]
    if not len(large_groups):
        return torch.zeros_like(groups)
    centres = _group_means(groups[labels], features, class_count)
    nearest_large = torch.cdist(centres[groups], centres[large_groups]).argmin(1)
    return torch.where(sizes[groups] >= FEWEST_IN_A_GROUP, torch.searchsorted(large_groups, groups), nearest_large)


def _group_means(groups: Tensor, values: Tensor, group_count: int) -> Tensor:
    """Return the mean [G, D] of the `values` [N, D] in each of their `groups` [N], or zero for an empty group."""
    sums = values.new_zeros(group_count, values.shape[1]).index_add_(0, groups, values)
    return sums / groups.bincount(minlength=group_count).clamp(min=1)[:, None]
