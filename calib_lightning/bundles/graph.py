"""The computation that an exported file holds: a `Scorer` from pixels to scores, and `Rules` from those to outputs."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.base import PerSampleRNG, log
from calib_lightning.bundles.promises import Promise, promises_of
from calib_lightning.bundles.served import (
    ServedPredictor,
    choose_abstention_threshold,
    choose_novelty_threshold,
)
from calib_lightning.models import fingerprint_images
from calib_lightning.monitoring import select_scores
from calib_lightning.predictors import Prediction

SCORE_NAMES = ("log_probs", "score", "novelty")  # What a `Scorer` gives.
TOLERANCE = 1e-4  # The most by which a file's answers may differ from the bundle's.

_OUTPUT_NAMES = ("probabilities", "uncertainty", "abstain", "answer", "unknown", "set")
_METADATA_FORMAT = 2  # The version of the metadata in an exported file.
_NEVER_EXCEEDED = torch.finfo(torch.float32).max

Runner = Callable[[Tensor], Sequence[Tensor]]  # Takes pixels through a module or a file, to all its outputs.


class Scorer(nn.Module):
    """A module from pixels [N, C, H, W] to log-probabilities [N, K], an uncertainty [N] and a novelty [N]."""

    def __init__(self, predictor: ServedPredictor, with_novelty: bool) -> None:
        super().__init__()
        self.score = predictor.score
        self.predictor = predictor.scored_by(select_scores(["novelty"], predictor.reference) if with_novelty else {})
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        prediction = self.predictor.predict(pixels)
        uncertainty = prediction.uncertainties[self.score]
        novelty = prediction.uncertainties.get("novelty", torch.zeros_like(uncertainty))
        return prediction.log_probs, uncertainty, novelty


@dataclass(frozen=True)
class Rules:
    """A file's thresholds, and what they promise. Calling it takes a `Scorer`'s scores to the file's outputs."""

    predictor: ServedPredictor  # Its decision and its threshold for sets apply.
    outputs: Sequence[str]
    threshold: float | None
    is_threshold_given: bool  # By the user, in place of the bundle's.
    novelty_threshold: float | None
    unknown_rate: float
    promises: Mapping[str, Promise]

    @classmethod
    def of(cls, predictor: ServedPredictor, all_outputs: bool, threshold: float | None, unknown_rate: float) -> Self:
        """Return the bundle's own rules. A `threshold` takes the place of its own, and promises nothing."""
        outputs = _OUTPUT_NAMES if all_outputs else _OUTPUT_NAMES[: 4 if predictor.decision else 3]
        promises = {name: promise for name, promise in promises_of(predictor.manifest).items() if name in outputs}
        own_threshold = predictor.abstention.threshold if predictor.abstention else None
        is_given = threshold not in (None, own_threshold)
        if is_given:
            promises.pop("abstain", None)
        return cls(
            predictor,
            outputs,
            threshold=choose_abstention_threshold(predictor, threshold) if is_given else own_threshold,
            is_threshold_given=is_given,
            novelty_threshold=choose_novelty_threshold(predictor.reference, unknown_rate) if all_outputs else None,
            unknown_rate=unknown_rate,
            promises=promises,
        )

    @property
    def has_sets(self) -> bool:
        return self.predictor.abstention is not None and self.predictor.abstention.set_threshold is not None

    def __call__(self, log_probs: Tensor, score: Tensor, novelty: Tensor) -> tuple[Tensor, ...]:
        return self.all_outputs(log_probs, score, novelty)[: len(self.outputs)]

    def all_outputs(self, log_probs: Tensor, score: Tensor, novelty: Tensor) -> tuple[Tensor, ...]:
        """Return every output that a file can have, in order."""
        prediction = Prediction(log_probs, {})
        return (
            log_probs.exp(),
            score.clone(),
            score > _finite(self.threshold),
            self.predictor.answers(prediction),
            novelty > _finite(self.novelty_threshold),
            self.predictor.sets(prediction) if self.has_sets else log_probs < math.inf,
        )

    def announce(self) -> None:
        """Log what the file promises, and warn of what a user may expect of it in vain."""
        for name, promise in self.promises.items():
            rate, basis = promise.rate.replace("_", " "), promise.basis.replace("_", "-")
            log.info("Its output `%s` has a %s %s of %g.", name, basis, rate, promise.level)
        asked = self.predictor.decision and self.predictor.decision.settings.promise
        if asked and "answer" not in self.promises:
            log.warning("the file does not promise the %s of %g that was asked of the bundle", *asked)
        if not asked and self.threshold is None:
            choose_abstention_threshold(self.predictor, None)  # It warns that there is none.
        if "set" in self.outputs and not self.has_sets:
            log.warning("the bundle has no threshold for sets, so every set holds every class")

    def metadata(self, quantised: str | None = None) -> dict[str, str]:
        """Return what a user of the exported file needs to know, with each value as JSON."""
        preprocessing = self.predictor.preprocessing
        risk = self.promises.get("abstain")
        is_guaranteed = risk is not None and risk.basis == "guaranteed"
        values = {
            "format": _METADATA_FORMAT,
            "classes": self.predictor.classes,
            "resize": {"pixel_range": None} | preprocessing.stored() | {"resized": preprocessing.resized},
            "outputs": self.outputs,
            "score": self.predictor.score,
            "threshold": _finite(self.threshold),
            "guarantee": {"risk": risk.level, "confidence": risk.confidence} if risk and is_guaranteed else None,
            "decision": self._described_decision(),
            "promises": {name: asdict(promise) for name, promise in self.promises.items()},
            "unknown_rate": None if self.novelty_threshold is None else self.unknown_rate,
            "quantized": quantised,
        }
        return {name: json.dumps(value) for name, value in values.items()}

    def _described_decision(self) -> dict[str, object] | None:
        decision = self.predictor.decision
        if decision is None:
            return None
        classes = self.predictor.classes
        return {
            "positive": [classes[label] for label in decision.positive],
            "cut": decision.cut(len(classes)),
            "costs": decision.costs,
            "prior": decision.prior,
            "basis": "none" if decision.settings.promise and "answer" not in self.promises else decision.basis,
        }


class Decider(nn.Module):
    """A module from a `Scorer`'s scores to a file's outputs."""

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self.rules = rules
        self.eval()

    def forward(self, log_probs: Tensor, score: Tensor, novelty: Tensor) -> tuple[Tensor, ...]:
        return self.rules(log_probs, score, novelty)


class WholeModel(nn.Module):
    """A module from pixels to a file's outputs."""

    def __init__(self, scorer: Scorer, rules: Rules) -> None:
        super().__init__()
        self.scorer = scorer
        self.rules = rules
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.rules(*self.scorer(pixels))


def example_images(shape: tuple[int, int, int], count: int) -> Tensor:
    """Make `count` images to trace and check with, smooth and noisy ones in turn."""
    images = fingerprint_images(shape, torch.device("cpu")).roll(-1, 0)[torch.arange(count) % 3]
    noise = PerSampleRNG(1, torch.arange(count)).uniform(0, 1, *shape)
    return images.lerp(noise, 0.02 * count).contiguous()


@torch.no_grad()
def largest_gap(run: Runner, scorer: Runner, rules: Rules) -> float:
    """Return the largest difference between what a file gives, and what the `rules` make of the `scorer`'s scores.

    They are compared at two batch sizes that the file was not traced with. Another answer or flag counts as 1, unless
    moving the scores by the tolerance would change it too.
    """
    gaps = []
    for count in (1, 5):
        pixels = example_images(rules.predictor.preprocessing.shape, count)
        probs, uncertainty, *choices = run(pixels)
        scores = scorer(pixels)
        expected_probs, expected_uncertainty, *expected_choices = rules(*scores)
        if probs.shape != expected_probs.shape:
            return math.inf
        gaps.append((probs - expected_probs).abs().max())
        gaps.append(((uncertainty - expected_uncertainty).abs() / expected_uncertainty.abs().clamp(min=1)).max())
        lower, upper = (rules(*_nudged(rules, scores, step))[2:] for step in (-TOLERANCE, TOLERANCE))
        for choice, expected, below, above in zip(choices, expected_choices, lower, upper, strict=True):
            gaps.append(((choice != expected) & (below == above)).float().max())
    return torch.stack(gaps).nan_to_num(math.inf).max().item()


def _nudged(rules: Rules, scores: Sequence[Tensor], step: float) -> list[Tensor]:
    """Move every score by a relative `step`: the log-probabilities towards each image's answer, the others upwards."""
    log_probs, *others = scores
    is_answer = functional.one_hot(rules.predictor.answers(Prediction(log_probs, {})), log_probs.shape[1]).bool()
    moved_log_probs = log_probs + torch.where(is_answer, step, -step) * log_probs.abs().clamp(min=1)
    return [moved_log_probs, *(values + step * values.abs().clamp(min=1) for values in others)]


def _finite(threshold: float | None) -> float:
    """Return the threshold as a number that float32 can hold. None is one that no score exceeds."""
    return _NEVER_EXCEEDED if threshold is None else min(threshold, _NEVER_EXCEEDED)
