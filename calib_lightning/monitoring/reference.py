"""What monitoring and adapting need to know of a predictor's own images. It holds no image, and no image's features."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import chain
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from calib_lightning.base import FittedScoreName, UserError, derive_seed
from calib_lightning.contracts import Score
from calib_lightning.data import Images, Splits
from calib_lightning.evaluation import InferenceSettings, inputs_for
from calib_lightning.metrics import one_of_each
from calib_lightning.monitoring.accuracy import Validated
from calib_lightning.monitoring.batchnorm import ClassMoments, count_channels
from calib_lightning.monitoring.drift import Histograms
from calib_lightning.monitoring.novelty import FEWEST_IN_A_GROUP, ClassGaussians, FittedScores, group_classes
from calib_lightning.monitoring.sample import APPEARANCE, Observed, Sample, observe, sample_size
from calib_lightning.predictors import LOGIT_SCORES, FeatureScore, Members, Predictor, fit_temperature

FEWEST_TO_FIT = FEWEST_IN_A_GROUP  # Images, in training and in validation.
_MOST_HELD_OUT, _MOST_CACHED = 5000, 20_000  # Images: of a split, and of training where their features cost no pass.
_LEAST_BYTES, _SHARE_OF_THE_WEIGHTS = 10**6, 0.1
_FOR_DIRECTIONS, _FOR_GROUPS = 0.25, 0.6  # Shares of those bytes.
_HISTOGRAM_VALUES = 1000  # At most, for a group.
_MOST_DIRECTIONS, _MOST_GROUPS, _PROJECTIONS = 64, 256, 3

HOW_TO_GET = "task=evaluate run=RUN adds them to a run's bundles, and task=calibrate fits them on labelled images"


@dataclass(frozen=True)
class Reference:
    groups: Tensor  # [K], each class's group.
    scores: FittedScores
    moments: ClassMoments
    validated: Validated
    histograms: Histograms
    known: Tensor  # The held-out images' novelty, sorted.

    @classmethod
    def fit(
        cls, predictor: Predictor, training: Images, validation: Images, holdout: Images, inference: InferenceSettings
    ) -> Self:
        """Whatever its calibrator. The validation images stand in for `training` or `holdout` if that is empty."""
        predictor, classes = predictor.calibrated(nn.Identity()), len(validation.source.classes)
        groups, gaussians, moments = _fit_classes(
            predictor, training if len(training) else validation, classes, inference
        )
        parts = [_Labelled.read(predictor, each, inference) for each in (validation, holdout) if len(each)]
        seen, labels = parts[0].seen, parts[0].labels
        temperature = fit_temperature(seen.log_probs, labels)[0]
        scores = FittedScores.fit(gaussians, seen, labels, temperature)
        validated = Validated.of(_probabilities(seen.log_probs, temperature), labels.numpy())

        # Images that the Gaussians were fitted on lie closer to them than new ones would.
        parts = [each.independent() for each in (parts if len(training) else parts[-1:])]
        scalars = np.concatenate([np.stack([*_scalars(scores, each.looks, each.seen).values()], 1) for each in parts])
        true = torch.cat([each.labels for each in parts])
        predicted = torch.cat([each.seen.log_probs.argmax(1) for each in parts])
        histograms = Histograms.of(scalars, groups[true].numpy(), groups[predicted].numpy(), int(groups.max()) + 1)
        known = scores.novelty(parts[-1].seen.logits, parts[-1].seen.features).sort().values
        return cls(groups, scores, moments, validated, histograms, known)

    def probabilities(self, log_probs: Tensor) -> np.ndarray:
        """With its temperature, from those with no calibrator."""
        return _probabilities(log_probs, self.scores.temperature)

    def scalars(self, sample: Sample, seen: Observed) -> dict[str, np.ndarray]:
        return _scalars(self.scores, sample.appearance, seen)

    def by_group(self, shares: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups.numpy(), shares)

    def unknown_threshold(self, rate: float) -> float | None:
        """The novelty that an image like the held-out ones exceeds with at most this chance, if they are enough."""
        rank = math.ceil((len(self.known) + 1) * (1 - rate) - 1e-9)
        return float(self.known[rank - 1]) if rank <= len(self.known) else None

    def state(self) -> dict[str, Tensor]:
        return _flattened(self, "")

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        return _rebuilt(cls, state, "")


def images_to_fit(splits: Splits) -> tuple[int, int]:
    """Counts the training images and the held-out ones that `Reference.fit` reads, where it has no cached features."""
    shape = splits.test.preprocessing.shape
    training = min(len(splits.train) or len(splits.validation), sample_size(shape))
    held_out = sum(min(len(each), sample_size(shape, _MOST_HELD_OUT)) for each in (splits.validation, splits.holdout))
    return training, held_out


@dataclass(frozen=True)
class _Labelled:
    looks: Tensor
    seen: Observed
    labels: Tensor
    groups: np.ndarray | None  # Of images, such as a patient's.

    @classmethod
    def read(cls, predictor: Predictor, images: Images, inference: InferenceSettings) -> Self:
        images = images.first(sample_size(images.preprocessing.shape, _MOST_HELD_OUT))
        sample = Sample.read(predictor, images, inference)
        return cls(
            sample.appearance, observe(predictor, sample.inputs, inference), torch.tensor(images.labels), images.groups
        )

    def independent(self) -> Self:
        if self.groups is None:
            return self
        rows = torch.from_numpy(one_of_each(self.groups, derive_seed(0, "reference")))
        seen = Observed(*(each.index_select(-2, rows) for each in vars(self.seen).values()))
        return replace(self, looks=self.looks[rows], seen=seen, labels=self.labels[rows], groups=None)


def _fit_classes(
    predictor: Predictor, images: Images, classes: int, inference: InferenceSettings
) -> tuple[Tensor, ClassGaussians, ClassMoments]:
    """With as many groups and directions as there is room for, at two bytes a value."""
    (leaf, readout), channels = next(predictor.leaves()), count_channels(predictor)
    first = Predictor(Members([leaf]), readout)
    frozen = None if channels else first.frozen_backbone
    images = images.first(_MOST_CACHED if frozen else sample_size(images.preprocessing.shape))
    inputs, labels = inputs_for(frozen, images, inference).at_once(), torch.tensor(images.labels)
    features = observe(first, inputs, inference).features

    weights = sum(each.nbytes for each in chain(leaf.parameters(), frozen.tensors().values() if frozen else ()))
    values, width = max(_LEAST_BYTES, _SHARE_OF_THE_WEIGHTS * weights) / 2, features.shape[1]
    most = _FOR_GROUPS * values / (width + 2 * channels + _HISTOGRAM_VALUES)
    groups = group_classes(nn.functional.normalize(features), labels, classes, min(_MOST_GROUPS, int(most)))
    gaussians = ClassGaussians.fit(
        features, groups[labels], min(_MOST_DIRECTIONS, int(_FOR_DIRECTIONS * values / width))
    )
    return groups, gaussians, ClassMoments.fit(predictor, inputs, groups[labels], inference)


def _probabilities(log_probs: Tensor, temperature: float) -> np.ndarray:
    return (log_probs.double() / temperature).softmax(1).numpy()


def _scalars(scores: FittedScores, looks: Tensor, seen: Observed) -> dict[str, np.ndarray]:
    """Those that drift is tested on, by name. Confidence is the top class's lead, which never saturates."""
    top, gaussians = seen.log_probs.topk(2).values, scores.gaussians
    found = dict(zip(APPEARANCE, looks.T, strict=True))
    found |= {"confidence": top[:, 0] - top[:, 1], "feature distance": gaussians.distance(seen.features)}
    projections = gaussians.projections(seen.features).T[:_PROJECTIONS]
    found |= {f"feature direction {number}": values for number, values in enumerate(projections, 1)}
    return {name: values.numpy() for name, values in found.items()}


def _flattened(value: Any, name: str) -> dict[str, Tensor]:
    if not is_dataclass(value):
        return {name: torch.as_tensor(np.asarray(value)).contiguous()}
    parts = (_flattened(getattr(value, field.name), f"{name}.{field.name}".lstrip(".")) for field in fields(value))
    return {key: tensor for part in parts for key, tensor in part.items()}


def _rebuilt(kind: Any, state: dict[str, Tensor], name: str) -> Any:
    if is_dataclass(kind):
        return kind(*(_rebuilt(each.type, state, f"{name}.{each.name}".lstrip(".")) for each in fields(kind)))  # type: ignore[operator]
    tensor = state[name].clone()
    return tensor if kind is Tensor else tensor.numpy() if kind is np.ndarray else kind(tensor)


def required(reference: Reference | None, purpose: str) -> Reference:
    if reference is None:
        raise UserError(f"this bundle lacks the statistics of its own images that {purpose} needs: {HOW_TO_GET}")
    return reference


def scores_named(names: Collection[str], reference: Reference | None) -> dict[str, Score | FeatureScore]:
    """Those among the `names` that no readout gives."""
    scores: dict[str, Score | FeatureScore] = {name: score for name, score in LOGIT_SCORES.items() if name in names}
    for name in filter(names.__contains__, get_args(FittedScoreName)):
        scores[name] = required(reference, f"the score {name}").scores.by_name()[name]
    return scores
