"""Fitting a bundle's calibrator and thresholds again, on labelled images from where it is to be used."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import nn

from calib_lightning.analysis import (
    AbstentionSettings,
    Guarantee,
    HeldOut,
    announce_best_risk,
    describe_missing_cut,
    fit_cut,
    fit_guarantee,
    guarantee_warnings,
    measure_holdout,
    screening_columns,
)
from calib_lightning.base import FittedScoreName, Target, UserError, check_settings, digest, load_preset, log, progress
from calib_lightning.bundles.reading import LabelledReadingSettings, PathLike
from calib_lightning.bundles.served import ServedPredictor, predict_test_pattern
from calib_lightning.data import (
    SIXTEEN_BITS,
    Duplicates,
    Images,
    LabelledImages,
    SplitPool,
    TorchData,
    load_like,
    match_to_classes,
    missing_class_warnings,
    read_labelled,
    read_labelled_source,
    to_unit,
)
from calib_lightning.evaluation import InferenceSettings, concatenate_predictions, network_inputs
from calib_lightning.metrics import Outcomes, holdout_sizes, summarise_outcomes
from calib_lightning.monitoring import FEWEST_FOR_REFERENCE, Reference, select_scores
from calib_lightning.predictors import (
    CALIBRATORS,
    Calibration,
    MemberOutputs,
    Predictor,
    calibrator_name,
    without_prior_shift,
)
from calib_lightning.runs import CLEAN, Decision, DecisionSettings, Evidence, Manifest, Record

_MOST_HOLDOUT = 0.75  # The holdout gets half of the images, or up to this share if the promise needs them.
# If more than this share was trained on, the images are the run's own data set, and the rest was fitted on as well.
_MOST_TRAINED_ON = 0.75
_CALIBRATOR_FACTS = {"temperature", "calibrator_precision", "validation_nll"}  # They go when the calibrator does.


@dataclass(frozen=True)
class Recalibration:
    """A recalibrated predictor, and how it did on the holdout."""

    predictor: ServedPredictor
    held_out: pd.DataFrame  # The metrics of the held-out images, in the rows `before` and `after`.
    accepted: float | None  # The share of those that the new threshold accepts, if there is one.
    decision: str  # A sentence on its cut, if one was asked for.
    warnings: list[str]


def get_calibrator_kind(manifest: Manifest) -> str | Target | None:
    """Return the kind of calibrator that a bundle has, if any."""
    if config := manifest.predictor.custom_calibrator:
        return Target.model_validate(config)
    return next((kind for kind in CALIBRATORS if manifest.name.endswith(f"+{kind}")), None)


def merge_abstention_settings(manifest: Manifest, changes: Mapping[str, Any]) -> AbstentionSettings:
    """Return the `abstention.*` that the bundle's thresholds were made with, or the defaults, with these `changes`."""
    stored = manifest.abstention.model_dump(include=set(AbstentionSettings.model_fields)) if manifest.abstention else {}
    # Of a user's own scores, a bundle loads only the one that it abstains by.
    stored["custom_scores"] = [name for name in manifest.predictor.scores if name == stored.get("score")]
    return check_settings(AbstentionSettings, load_preset("abstention") | stored | dict(changes))


def merge_decision_settings(manifest: Manifest, changes: Mapping[str, Any]) -> DecisionSettings:
    """Return the bundle's `decision.*` with these `changes`. Refuse them if they do not fit its classes."""
    stored: dict[str, Any] = {}
    if decision := manifest.decision:  # The classes and costs that were implied stay, whatever the new shares are.
        positive = [manifest.classes[label] for label in decision.positive] or None
        stored = decision.settings.model_dump() | {"positive": positive, "costs": decision.costs}
    settings = check_settings(DecisionSettings, stored | dict(changes))
    Decision.of(settings, manifest.classes, np.full(len(manifest.classes), 1 / len(manifest.classes)))
    return settings


def read_labelled_images(
    images: PathLike | TorchData, classes: list[str], reading: LabelledReadingSettings, groups: ArrayLike | None = None
) -> LabelledImages:
    """Read class folders, a table, Parquet files or a data set, with the labels numbered as these `classes`."""
    if not isinstance(images, str | os.PathLike):
        labelled = match_to_classes(
            read_labelled_source(images, groups, classes), classes, reading.split_seed, "the data set"
        )
    elif groups is not None:
        raise UserError("groups= is for a Dataset: a table has group_column=")
    else:
        table = replace(reading.table(Path(images).expanduser().absolute()), classes=classes)
        splits = ("train", "validation", "holdout", "test")
        labelled = read_labelled(table, classes, splits, reading.split_seed, "input")
    if reading.group_column and labelled.source.groups is None:
        raise UserError("data.group_column is for a table or Parquet files, and input= has class folders")
    if reading.duplicates == "group":
        Duplicates().group(labelled.source)
    return labelled


def drop_training_images(labelled: LabelledImages, trained_on: np.ndarray) -> LabelledImages:
    """Leave out the bundle's training images, and their groups. On those a model looks better than it is."""
    source, rows = labelled.source, labelled.rows
    is_seen = np.isin(source.contents(rows), trained_on)
    if not is_seen.any():
        return labelled
    if source.groups is not None:
        is_seen = pd.Index(source.groups[rows]).isin(source.groups[rows[is_seen]])
    finding = f"{is_seen.sum():,} of the {len(rows):,} labelled images were trained on, or are grouped with such"
    if is_seen.mean() > _MOST_TRAINED_ON:
        raise UserError(f"{finding}: give labelled images that the model has never seen")
    return replace(labelled, rows=rows[~is_seen], warnings=[*labelled.warnings, f"{finding}, and are left out"])


def split_fitting_and_holdout(
    labelled: LabelledImages,
    manifest: Manifest,
    reading: LabelledReadingSettings,
    abstention: AbstentionSettings,
    decision: DecisionSettings,
    device: torch.device,
) -> tuple[Images, Images]:
    """Return the images that fit the calibrator and propose thresholds, and the holdout that certifies one."""
    source = labelled.source
    preprocessing = reading.preprocessing(manifest)
    template = Images(source, labelled.rows, preprocessing, device, 0, reading.workers)
    pixel_range = preprocessing.pixel_range or SIXTEEN_BITS
    images, warnings = load_like(template, source, labelled.rows, pixel_range, reading.skip_damaged)

    pool = SplitPool.of(source, images.rows, reading.split_seed)
    if len(pool) < 2:
        raise UserError("input= has too few images, or groups of them, to fit on some and hold out others")
    _, enough_for_risk = holdout_sizes(abstention.risk, abstention.confidence)
    wanted = len(pool) if decision.promise else enough_for_risk  # Only some of the images bear on a cut.
    holdout_size = max(len(pool) // 2, min(wanted, int(_MOST_HOLDOUT * len(pool))))
    rest, holdout_rows = pool.take_last(holdout_size)
    fitting = replace(images, rows=rest.rows)
    holdout = replace(images, rows=holdout_rows)

    log.info("Fitting on %s images, and holding out %s.", f"{len(fitting):,}", f"{len(holdout):,}")
    every_class = np.arange(len(manifest.classes))
    warnings += [
        *missing_class_warnings("fitting", fitting, every_class),
        *missing_class_warnings("holdout", holdout, every_class),
    ]
    for warning in (*labelled.warnings, *warnings):
        log.warning("%s", warning)
    if not decision.promise:
        announce_best_risk(holdout.independent, holdout.groups is not None, abstention, "label more images")
    return fitting, holdout


def recalibrate_predictor(
    old: ServedPredictor,
    fitting: Images,
    holdout: Images,
    calibrator: str | Target | None,
    abstention: AbstentionSettings,
    decision: DecisionSettings,
    inference: InferenceSettings,
    earlier: Evidence | None,
) -> Recalibration:
    """Return a predictor with the same members, and a calibrator, thresholds and statistics from these images.

    `earlier` is what was measured of the `old` one.
    """
    reference = _fit_reference(old, fitting, holdout, abstention, inference)
    scores = select_scores([abstention.score], reference)
    # The members' outputs are kept, so that one pass serves the old calibrator and the new.
    fitting_outputs = _member_outputs(old.scored_by(scores), fitting, inference)
    holdout_outputs = _member_outputs(old.scored_by(scores), holdout, inference)

    calibration = Calibration(nn.Identity(), {}, [])
    if calibrator:
        is_known = fitting.labels >= 0
        log_probs = _read_out_record(old.calibrated(nn.Identity()), fitting_outputs, fitting).log_probs[is_known]
        labels = fitting.labels[is_known]
        calibration = Calibration.of(calibrator, torch.from_numpy(log_probs), torch.from_numpy(labels))
    new = old.calibrated(calibration.module.to(holdout.device)).scored_by(scores)

    before = _read_out_record(old.calibrated(without_prior_shift(old.readout.calibrator)), holdout_outputs, holdout)
    after = _read_out_record(new, holdout_outputs, holdout)
    groups = holdout.group_numbers
    shares = _assumed_shares(old, calibrator, fitting)
    proposing = _read_out_record(new, fitting_outputs, fitting)
    rule = Decision.of(decision, old.classes, shares)
    rule, guarantee, unmet = certify(proposing, after, groups, rule, abstention, old.classes)
    if decision.promise and rule.basis == "none":  # Without its cut, a screen would miss far more than it was meant to.
        raise UserError(f"{unmet[-1]}, or promise less. decision.{decision.promise[0]}=null asks for no cut")

    base_name = old.manifest.name.removesuffix(_name_suffix(get_calibrator_kind(old.manifest)))
    custom_calibrator = calibrator.config if isinstance(calibrator, Target) else None
    facts = {key: value for key, value in old.manifest.facts.items() if key not in _CALIBRATOR_FACTS}
    manifest_changes = {
        "name": base_name + _name_suffix(calibrator),
        "predictor": old.manifest.predictor.model_copy(update={"custom_calibrator": custom_calibrator}),
        "digest": digest(old.manifest.digest, custom_calibrator or calibrator, fitting.fingerprint, fitting.contents),
        "facts": facts | calibration.metadata,
        "abstention": guarantee.stored(abstention),
        "decision": rule if rule.is_set else None,
        "class_shares": shares.tolist(),
        "check": predict_test_pattern(new, old.preprocessing).tolist(),
    }
    manifest = old.manifest.model_copy(update=manifest_changes)
    manifest = manifest.model_copy(update={"evidence": measure_holdout(manifest, rule, after, groups, earlier)})
    metrics = {
        moment: summarise_outcomes(Outcomes.from_logits(record.log_probs, record.labels), groups=groups)
        for moment, record in {"before": before, "after": after}.items()
    }
    threshold = guarantee.threshold
    uncertainties = guarantee.in_use(after).uncertainties[guarantee.score]
    return Recalibration(
        predictor=ServedPredictor(new, manifest, reference, old.trained_on),
        held_out=pd.DataFrame(metrics).T,
        accepted=None if threshold is None else float((uncertainties <= threshold).mean()),
        decision=_describe_decision(rule, after),
        warnings=[*calibration.warnings, *unmet],
    )


def certify(
    fitting: Record,
    holdout: Record,
    groups: np.ndarray | None,
    rule: Decision,
    abstention: AbstentionSettings,
    classes: list[str],
) -> tuple[Decision, Guarantee, list[str]]:
    """Return the rule with its cut, the thresholds, and a warning for each promise that the holdout cannot give."""
    held_out = HeldOut(fitting, holdout, groups)
    fitted = fit_cut(rule, held_out, abstention.confidence)
    guarantee = fit_guarantee(held_out, abstention, fitted.certified)
    unmet = guarantee_warnings({"": guarantee}, abstention, "the number in input=", classes)
    warnings = [sentence for _, sentence in unmet]
    if rule.settings.promise and fitted.certified.basis == "none":
        warnings.append(f"{describe_missing_cut(fitted)} Label more images")
    return fitted.certified, guarantee, warnings


def _name_suffix(calibrator: str | Target | None) -> str:
    return f"+{calibrator_name(calibrator)}" if calibrator else ""


def _assumed_shares(old: ServedPredictor, calibrator: str | Target | None, fitting: Images) -> np.ndarray:
    """Return the class prior [K] that the new probabilities assume. Only a calibrator with a bias learns a new one."""
    had_bias = get_calibrator_kind(old.manifest) not in (None, "temperature")
    if calibrator in (None, "temperature") and not had_bias and old.manifest.class_shares:
        return np.array(old.manifest.class_shares)
    counts = np.bincount(fitting.labels[fitting.labels >= 0], minlength=len(old.classes))
    return counts / counts.sum()


def _describe_decision(decision: Decision, holdout: Record) -> str:
    """Say what a decision with a positive class does on the holdout. Without one, say nothing."""
    if not (decision.is_set and decision.positive):
        return ""
    rates = screening_columns(decision, holdout, 0, None)
    return (
        f"On those it has a sensitivity of {rates['sensitivity']:.1%} and a specificity of {rates['specificity']:.1%}."
    )


def _fit_reference(
    predictor: Predictor, fitting: Images, holdout: Images, abstention: AbstentionSettings, inference: InferenceSettings
) -> Reference | None:
    """Fit the statistics for monitoring on the images of known classes, if those are enough."""
    fitting, holdout = (replace(images, rows=images.rows[images.labels >= 0]) for images in (fitting, holdout))
    if len(fitting) >= FEWEST_FOR_REFERENCE:
        return Reference.fit(predictor, fitting.first(0), fitting, holdout, inference)
    if abstention.score in get_args(FittedScoreName):
        raise UserError(
            f"abstention.score={abstention.score} needs {FEWEST_FOR_REFERENCE} images or more to be fitted on"
        )
    return None


@torch.no_grad()
def _member_outputs(predictor: Predictor, images: Images, inference: InferenceSettings) -> list[MemberOutputs]:
    """Run the members on the images, and return their outputs batch by batch, before any readout."""
    inputs = network_inputs(predictor.frozen_backbone, images, inference)
    size = inference.batch_for(predictor, images.preprocessing.shape, images.device)
    batches = progress(inputs.batches(size), "Predicting", total=math.ceil(len(images) / size), unit="batch")
    return [predictor.run_members(to_unit(batch), inference.run, predictor.needs_features) for batch in batches]


@torch.no_grad()
def _read_out_record(predictor: Predictor, outputs: list[MemberOutputs], images: Images) -> Record:
    """Read out the members' `outputs` for these images with the predictor's calibrator and scores, as a record."""
    prediction = concatenate_predictions([predictor.read_out(batch) for batch in outputs])
    scores = {name: values.cpu().numpy() for name, values in prediction.uncertainties.items()}
    return Record(CLEAN, "", images.rows, images.labels, prediction.log_probs.cpu().numpy(), scores, {})
