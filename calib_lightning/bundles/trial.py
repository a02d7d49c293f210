"""Trying an int8 model on a user's images: which answers it changes, and which promises its own outputs keep."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from calib_lightning.analysis import measure_holdout
from calib_lightning.base import UserError, log, progress
from calib_lightning.bundles.graph import Rules, Runner
from calib_lightning.bundles.promises import promises_of
from calib_lightning.bundles.reading import LabelledReadingSettings, NewImages, ReadingSettings, read_unlabelled
from calib_lightning.bundles.recalibrating import (
    certify,
    drop_training_images,
    merge_abstention_settings,
    read_labelled_images,
    split_fitting_and_holdout,
)
from calib_lightning.bundles.served import ServedPredictor, choose_novelty_threshold
from calib_lightning.data import Images, LabelledImages, to_unit
from calib_lightning.runs import CLEAN, Decision, DecisionSettings, Manifest, Record

_BATCH_SIZE = 8  # A CPU gains nothing from more.

Scores = Sequence[Tensor]  # What a `Scorer` gives, for a whole set of images.


class _Choices(NamedTuple):
    """What is done with each of N images."""

    answers: np.ndarray
    defers: np.ndarray


@dataclass(frozen=True)
class TrialImages:
    """The images that an int8 model is tried on."""

    parts: Sequence[Images]  # Unlabelled images, or the labelled ones that propose thresholds and their holdout.

    @classmethod
    def of_labelled(cls, labelled: LabelledImages, bundle: ServedPredictor, reading: LabelledReadingSettings) -> Self:
        """Leave out the bundle's training images and divide the others, as `task=calibrate` does."""
        manifest = bundle.manifest
        unseen = drop_training_images(labelled, bundle.trained_on)
        abstention = merge_abstention_settings(manifest, {})
        decision = _rule_without_cut(manifest).settings
        return cls(split_fitting_and_holdout(unseen, manifest, reading, abstention, decision, torch.device("cpu")))

    @classmethod
    def of_unlabelled(cls, images: NewImages, bundle: ServedPredictor, reading: LabelledReadingSettings) -> Self:
        """Read images as `task=predict` does."""
        without_labels = ReadingSettings(**{key: getattr(reading, key) for key in ReadingSettings.model_fields})
        return cls([read_unlabelled(images, bundle.manifest, without_labels, torch.device("cpu"))])

    @classmethod
    def at(cls, path: Path, bundle: ServedPredictor, reading: LabelledReadingSettings) -> Self:
        """Read the images at `path` with their labels or, if they have none of the bundle's classes, without."""
        try:
            labelled = read_labelled_images(path, bundle.classes, reading)
        except UserError as error:
            if reading.label_column:
                raise
            images = cls.of_unlabelled(path, bundle, reading)
            log.warning("input= is taken as unlabelled, so the file will carry no promise (%s)", error)
            return images
        return cls.of_labelled(labelled, bundle, reading)

    @property
    def are_labelled(self) -> bool:
        return len(self.parts) > 1


def run_trial(rules: Rules, exact: Runner, quantised: Runner, images: TrialImages) -> tuple[Rules, list[str]]:
    """Return the rules for the `quantised` scorer, and sentences on how it differs from the `exact` one."""
    total = 2 * sum(math.ceil(len(part) / _BATCH_SIZE) for part in images.parts)
    with progress(None, "Comparing int8 with float32", total=total, unit="batch") as bar:

        def score(run: Runner, part: Images) -> Scores:
            batches = []
            for pixels in part.batches(_BATCH_SIZE):
                batches.append(run(to_unit(pixels).contiguous()))
                bar.update()
            return _concatenated(batches)

        exact_scores = _concatenated([score(exact, part) for part in images.parts])
        by_part = [score(quantised, part) for part in images.parts]
    scores = _concatenated(by_part)

    expected = _choices(rules, exact_scores)
    gap = (scores[0].exp() - exact_scores[0].exp()).abs().max()
    sentences = [
        f"On {len(scores[0]):,} images, int8 moves a probability by up to {gap:.3f}. With the bundle's thresholds it "
        f"{_describe_changes(rules, expected, _choices(rules, scores))}."
    ]
    if not images.are_labelled:
        sentences.append("It carries no promise, since its own outputs were not certified: that takes labelled images.")
        return replace(rules, promises={}), sentences
    certified = _certified(rules, images.parts, by_part)
    sentences.append(
        f"Its thresholds were then set on its own outputs, with {len(images.parts[1]):,} of those images held out. "
        f"With these it {_describe_changes(certified, expected, _choices(certified, scores))}."
    )
    sentences += _on_lost_promises(rules, certified)
    return certified, sentences


def _certified(rules: Rules, parts: Sequence[Images], scores: Sequence[Scores]) -> Rules:
    """Return the rules with thresholds that the holdout certifies. Where it certifies none, the bundle's stays.

    Such a threshold promises nothing. But a screen that lost its cut would miss far more than one that keeps it.
    """
    bundle = rules.predictor
    manifest = bundle.manifest
    rule = _rule_without_cut(manifest)
    settings = merge_abstention_settings(manifest, {})
    fitting, holdout = (_as_record(bundle, rule, *pair) for pair in zip(parts, scores, strict=True))
    groups = parts[1].group_numbers
    decision, guarantee, warnings = certify(fitting, holdout, groups, rule, settings, bundle.classes)
    abstention = guarantee.stored(settings)
    promises = promises_of(manifest.model_copy(update={"abstention": abstention, "decision": decision}))
    if rules.promises.keys() - promises.keys():
        for warning in warnings:
            log.warning("%s", warning)

    if manifest.decision and "answer" not in promises:
        decision = decision.model_copy(update={"log_odds_cut": manifest.decision.log_odds_cut})
    if manifest.abstention:
        lacking = [name for name in ("threshold", "set_threshold") if getattr(abstention, name) is None]
        abstention = abstention.model_copy(update={name: getattr(manifest.abstention, name) for name in lacking})
    manifest = manifest.model_copy(update={"abstention": abstention, "decision": manifest.decision and decision})
    evidence = measure_holdout(manifest, decision, holdout, groups, manifest.evidence)
    manifest = manifest.model_copy(update={"evidence": evidence})

    if rules.is_threshold_given:
        promises.pop("abstain", None)
    novelty_threshold = rules.novelty_threshold
    if bundle.reference and novelty_threshold is not None:
        _, _, novelty = scores[1]
        known = novelty[torch.from_numpy(holdout.labels >= 0)].sort().values
        novelty_threshold = choose_novelty_threshold(replace(bundle.reference, known=known), rules.unknown_rate)
    return replace(
        rules,
        predictor=ServedPredictor(bundle, manifest, bundle.reference, bundle.trained_on),
        threshold=rules.threshold if rules.is_threshold_given else abstention.threshold,
        novelty_threshold=novelty_threshold,
        promises={name: promise for name, promise in promises.items() if name in rules.outputs},
    )


def _rule_without_cut(manifest: Manifest) -> Decision:
    """Return the bundle's decision as it was before a cut was fitted."""
    decision = manifest.decision
    if decision is None:
        shares = np.array(manifest.class_shares or np.ones(len(manifest.classes)))
        return Decision.of(DecisionSettings(), manifest.classes, shares)
    if decision.settings.promise is None:
        return decision
    return decision.model_copy(update={"log_odds_cut": None, "basis": "none", "confidence": None})


def _as_record(bundle: ServedPredictor, rule: Decision, images: Images, scores: Scores) -> Record:
    """Return a scorer's scores as a record. That has the probabilities from before they moved to a prior in use."""
    log_probs, uncertainty, _ = scores
    if rule.prior_ratio:
        log_probs = (log_probs.double() - torch.tensor(rule.prior_ratio, dtype=torch.float64).log()).log_softmax(1)
    return Record(CLEAN, "", images.rows, images.labels, log_probs.numpy(), {bundle.score: uncertainty.numpy()}, {})


def _concatenated(parts: Sequence[Scores]) -> Scores:
    return [torch.cat(values) for values in zip(*parts, strict=True)]


def _choices(rules: Rules, scores: Scores) -> _Choices:
    _, _, abstains, answers, *_ = rules.all_outputs(*scores)
    return _Choices(answers.numpy(), abstains.numpy())


def _describe_changes(rules: Rules, before: _Choices, after: _Choices) -> str:
    """Say how the choices differ from the bundle's, as in "changes 3 of the bundle's answers (1.5%)"."""
    is_changed = before.answers != after.answers
    words = f"changes {is_changed.sum():,} of the bundle's answers ({is_changed.mean():.1%})"
    decision = rules.predictor.decision
    if decision and decision.positive:
        was_flagged = decision.is_positive(before.answers)
        is_flagged = decision.is_positive(after.answers)
        words += f": {np.sum(is_flagged & ~was_flagged):,} flags are new"
        words += f", and {np.sum(was_flagged & ~is_flagged):,} are lost"
    if before.defers.any() or after.defers.any():
        words += f". It defers {after.defers.sum():,}, where the bundle defers {before.defers.sum():,}"
    return words


def _on_lost_promises(before: Rules, after: Rules) -> Iterator[str]:
    """Yield a sentence for each promise of the bundle's that the file does not carry."""
    for name, promise in before.promises.items():
        if name not in after.promises:
            rate = promise.rate.replace("_", " ")
            yield f"They certify no {rate} of {promise.level:g}, so it keeps the bundle's threshold with no promise."
