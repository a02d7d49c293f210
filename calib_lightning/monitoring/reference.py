"""What monitoring and adapting need to know of a predictor's own images. It holds no image, and no image's features."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.base import FittedScoreName, UserError, derive_seed
from calib_lightning.contracts import Score
from calib_lightning.data import Images, Splits
from calib_lightning.evaluation import InferenceSettings, network_inputs
from calib_lightning.metrics import pick_one_per_group
from calib_lightning.monitoring.accuracy import ValidationSummary
from calib_lightning.monitoring.batchnorm import ClassMoments, count_batchnorm_channels
from calib_lightning.monitoring.drift import Histograms
from calib_lightning.monitoring.novelty import FEWEST_IN_A_GROUP, ClassGaussians, FittedScores, group_classes
from calib_lightning.monitoring.sample import APPEARANCE, ObservedOutputs, Sample, observe_outputs, sample_size
from calib_lightning.predictors import LOGIT_SCORES, FeatureScore, Members, Predictor, fit_temperature

FEWEST_FOR_REFERENCE = FEWEST_IN_A_GROUP  # The images that a reference needs, in training and in validation.
# The remedy in any message about a bundle with no reference.
HOW_TO_GET_REFERENCE = (
    "task=evaluate run=RUN adds them to a run's bundles, and task=calibrate fits them on labelled images"
)

_MOST_HELD_OUT = 5000  # The images that are read of the validation split, and of the holdout.
_MOST_CACHED = 20_000  # The training images that are read where their features cost no pass.

# A reference's budget in bytes is a share of one network's weights, or a fixed size if that is more.
_BUDGET_SHARE_OF_WEIGHTS = 0.1
_LEAST_BUDGET = 10**6
_SHARE_FOR_DIRECTIONS = 0.25  # Of the budget, for the directions of the features' covariance.
_SHARE_FOR_GROUPS = 0.6  # Of the budget, for the means, moments and histograms of the groups of classes.
_HISTOGRAM_VALUES = 1000  # The most that a group's histograms hold.
_MOST_DIRECTIONS = 64
_MOST_GROUPS = 256
_TESTED_DIRECTIONS = 3  # The leading directions of the features, which are tested for drift.


@dataclass(frozen=True)
class Reference:
    """The statistics of a predictor's own images, which new images are compared with.

    The names of its fields, and of theirs, are the names of stored tensors.
    """

    groups: Tensor  # [K], each class's group. Classes share statistics where they are many, or have few images.
    scores: FittedScores
    moments: ClassMoments
    validated: ValidationSummary
    histograms: Histograms
    known: Tensor  # The held-out images' novelty, sorted.

    @classmethod
    def fit(
        cls, predictor: Predictor, training: Images, validation: Images, holdout: Images, inference: InferenceSettings
    ) -> Self:
        """Fit monitoring statistics on the uncalibrated predictor.

        The validation images stand in for `training` or `holdout` if that is empty.
        """
        predictor = predictor.calibrated(nn.Identity())
        class_count = len(validation.source.classes)
        groups, gaussians, moments = _fit_class_statistics(
            predictor, training if len(training) else validation, class_count, inference
        )

        splits = [_ObservedSplit.read(predictor, images, inference) for images in (validation, holdout) if len(images)]
        observed, labels = splits[0].observed, splits[0].labels
        temperature, _ = fit_temperature(observed.log_probs, labels)
        scores = FittedScores.fit(gaussians, observed, labels, temperature)
        validated = ValidationSummary.of(_tempered_probabilities(observed.log_probs, temperature), labels.numpy())

        if not len(training):  # The Gaussians were fitted on the validation images, which lie closer than new ones.
            splits = splits[-1:]
        splits = [split.independent() for split in splits]
        by_split = [_drift_scalars(scores, split.appearance, split.observed) for split in splits]
        scalars = np.concatenate([np.stack(list(by_name.values()), 1) for by_name in by_split])
        true_groups = groups[torch.cat([split.labels for split in splits])]
        predicted_groups = groups[torch.cat([split.observed.log_probs.argmax(1) for split in splits])]
        histograms = Histograms.of(scalars, true_groups.numpy(), predicted_groups.numpy(), int(groups.max()) + 1)

        held_out = splits[-1].observed
        held_out_novelty = scores.novelty(held_out.logits, held_out.features).sort().values
        return cls(groups, scores, moments, validated, histograms, held_out_novelty)

    def probabilities(self, log_probs: Tensor) -> np.ndarray:
        """Turn uncalibrated `log_probs` [N, K] into probabilities, with the reference's temperature."""
        return _tempered_probabilities(log_probs, self.scores.temperature)

    def scalars(self, sample: Sample, observed: ObservedOutputs) -> dict[str, np.ndarray]:
        """Return the scalars [N] of a sample that drift is tested on, by name."""
        return _drift_scalars(self.scores, sample.appearance, observed)

    def by_group(self, shares: np.ndarray) -> np.ndarray:
        """Add up class `shares` [K] into those of the groups of classes [G]."""
        return np.bincount(self.groups.numpy(), shares)

    def unknown_threshold(self, rate: float) -> float | None:
        """Return the novelty that an image like the held-out ones exceeds with a chance of at most `rate`.

        It is the conformal quantile: the ⌈(n + 1)(1 − rate)⌉-th smallest of their n values, or None if n is too small.
        """
        rank = math.ceil((len(self.known) + 1) * (1 - rate) - 1e-9)
        return float(self.known[rank - 1]) if rank <= len(self.known) else None

    def state(self) -> dict[str, Tensor]:
        """Return every field as a tensor, under a dotted name such as `scores.gaussians.means`."""
        return _to_tensors(self, "")

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        """Rebuild a reference from what `state` returned."""
        return _from_tensors(cls, state, "")


def count_reference_images(splits: Splits) -> tuple[int, int]:
    """Count the training images and the held-out ones that `Reference.fit` reads, where it has no cached features."""
    shape = splits.test.preprocessing.shape
    training = min(len(splits.train) or len(splits.validation), sample_size(shape))
    held_out = sum(min(len(split), sample_size(shape, _MOST_HELD_OUT)) for split in (splits.validation, splits.holdout))
    return training, held_out


def require_reference(reference: Reference | None, purpose: str) -> Reference:
    """Return a bundle's reference, or refuse the `purpose` that needs it if there is none."""
    if reference is None:
        raise UserError(
            f"this bundle lacks the statistics of its own images that {purpose} needs: {HOW_TO_GET_REFERENCE}"
        )
    return reference


def select_scores(names: Collection[str], reference: Reference | None) -> dict[str, Score | FeatureScore]:
    """Return the uncertainty scores among the `names` that no readout gives. Fitted ones need the `reference`."""
    scores: dict[str, Score | FeatureScore] = {name: score for name, score in LOGIT_SCORES.items() if name in names}
    for name in get_args(FittedScoreName):
        if name in names:
            scores[name] = require_reference(reference, f"the score {name}").scores.by_name()[name]
    return scores


@dataclass(frozen=True)
class _ObservedSplit:
    """Labelled images of one split: how they look, and what the predictor makes of them."""

    appearance: Tensor
    observed: ObservedOutputs
    labels: Tensor
    groups: np.ndarray | None  # Groups of images, such as a patient's, and not of classes.

    @classmethod
    def read(cls, predictor: Predictor, images: Images, inference: InferenceSettings) -> Self:
        """Run the predictor on as many of the first images as may be held in memory."""
        images = images.first(sample_size(images.preprocessing.shape, _MOST_HELD_OUT))
        sample = Sample.read(predictor, images, inference)
        observed = observe_outputs(predictor, sample.inputs, inference)
        return cls(sample.appearance, observed, torch.tensor(images.labels), images.groups)

    def independent(self) -> Self:
        """Keep one random image of each group."""
        if self.groups is None:
            return self
        rows = torch.from_numpy(pick_one_per_group(self.groups, derive_seed(0, "reference")))
        observed = self.observed.select(rows)
        return replace(self, appearance=self.appearance[rows], observed=observed, labels=self.labels[rows], groups=None)


def _fit_class_statistics(
    predictor: Predictor, images: Images, class_count: int, inference: InferenceSettings
) -> tuple[Tensor, ClassGaussians, ClassMoments]:
    """Return each class's group [K], and the groups' Gaussians and BatchNorm moments.

    There are as many groups and directions as the budget has room for. The features are those of the first network.
    """
    leaf, readout = next(predictor.leaves())
    channels = count_batchnorm_channels(predictor)
    first_network = Predictor(Members([leaf]), readout)
    frozen = None if channels else first_network.frozen_backbone
    images = images.first(_MOST_CACHED if frozen else sample_size(images.preprocessing.shape))
    inputs = network_inputs(frozen, images, inference).at_once()
    labels = torch.tensor(images.labels)
    features = observe_outputs(first_network, inputs, inference).features

    weight_bytes = sum(parameter.nbytes for parameter in leaf.parameters())
    if frozen:
        weight_bytes += sum(tensor.nbytes for tensor in frozen.tensors().values())
    budget = max(_LEAST_BUDGET, _BUDGET_SHARE_OF_WEIGHTS * weight_bytes) / 2  # In values, of two bytes each.
    width = features.shape[1]
    values_per_group = width + 2 * channels + _HISTOGRAM_VALUES
    most_groups = min(_MOST_GROUPS, int(_SHARE_FOR_GROUPS * budget / values_per_group))
    most_directions = min(_MOST_DIRECTIONS, int(_SHARE_FOR_DIRECTIONS * budget / width))

    groups = group_classes(nn.functional.normalize(features), labels, class_count, most_groups)
    gaussians = ClassGaussians.fit(features, groups[labels], most_directions)
    return groups, gaussians, ClassMoments.fit(predictor, inputs, groups[labels], inference)


def _tempered_probabilities(log_probs: Tensor, temperature: float) -> np.ndarray:
    return (log_probs.double() / temperature).softmax(1).numpy()


def _drift_scalars(scores: FittedScores, appearance: Tensor, observed: ObservedOutputs) -> dict[str, np.ndarray]:
    """Return the scalars [N] that drift is tested on, by name."""
    scalars = dict(zip(APPEARANCE, appearance.T, strict=True))
    top_two = observed.log_probs.topk(2).values
    scalars["confidence"] = top_two[:, 0] - top_two[:, 1]  # Unlike a probability, this margin never saturates.
    scalars["feature distance"] = scores.gaussians.distance(observed.features)
    projections = scores.gaussians.projections(observed.features).T[:_TESTED_DIRECTIONS]
    for number, projection in enumerate(projections, 1):
        scalars[f"feature direction {number}"] = projection
    return {name: values.numpy() for name, values in scalars.items()}


def _to_tensors(value: Any, name: str) -> dict[str, Tensor]:
    """Flatten a value, or nested dataclasses of values, into tensors whose dotted names start with `name`."""
    if not is_dataclass(value):
        return {name: torch.as_tensor(np.asarray(value)).contiguous()}
    tensors: dict[str, Tensor] = {}
    for field in fields(value):
        tensors |= _to_tensors(getattr(value, field.name), f"{name}.{field.name}".lstrip("."))
    return tensors


def _from_tensors(kind: Any, state: dict[str, Tensor], name: str) -> Any:
    """Rebuild the value of the type `kind` that `_to_tensors` has put into the `state` under this `name`."""
    if is_dataclass(kind):
        values = [_from_tensors(field.type, state, f"{name}.{field.name}".lstrip(".")) for field in fields(kind)]
        return kind(*values)  # type: ignore[operator]
    tensor = state[name].clone()
    if kind is Tensor:
        return tensor
    return tensor.numpy() if kind is np.ndarray else kind(tensor)
