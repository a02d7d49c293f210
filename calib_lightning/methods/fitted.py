"""A predictor with its cached outputs on the validation split, and its calibrated and mirrored variants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calib_lightning.base import CalibratorName, Target, digest, progress, target_digest
from calib_lightning.evaluation import Fold, NamedPredictor, predict_chunks
from calib_lightning.predictors import (
    Calibration,
    CustomCalibrator,
    Members,
    Predictor,
    calibrator_from_state,
    calibrator_name,
)
from calib_lightning.runs import PredictorInfo, load_or_compute_checkpoint
from calib_lightning.training import Job


@dataclass(frozen=True)
class FittedPredictor:
    """A predictor before calibration, with its log-probabilities [N, K] on the validation split."""

    info: PredictorInfo
    predictor: Predictor
    validation: Tensor
    redraw: Callable[[], Predictor] | None = None  # Makes it again with other random members, if it draws them.
    folds: Sequence[Fold] = ()  # If it is the mean of their models. `validation` then has their out-of-fold answers.


def fitted_cache_path(job: Job, name: str, identity: str) -> Path:
    """Return the cache file of something that is fitted after training. `identity` is a digest of its inputs."""
    return job.run.checkpoints / "fitted" / f"{name}-{identity}.pt"


def tuned_cache_path(job: Job, name: str, identity: str) -> Path:
    """Return the cache file of something that depends on the validation images as well as on `identity`."""
    return fitted_cache_path(job, name, digest(identity, job.tuning.inputs))


def attach_validation_outputs(
    job: Job,
    info: PredictorInfo,
    predictor: Predictor,
    redraw: Callable[[], Predictor] | None = None,
    folds: Sequence[Fold] = (),
) -> FittedPredictor:
    """Pair a predictor with its log-probabilities on the validation split, which are cached in the run folder."""

    def predict() -> dict[str, Tensor]:
        return {"validation": _predict_out_of_fold(job, folds) if folds else predict_validation(job, predictor)}

    stored = load_or_compute_checkpoint(tuned_cache_path(job, info.name, info.digest), predict)
    return FittedPredictor(info, predictor, stored["validation"], redraw, folds)


def average_folds(job: Job, by_fold: Sequence[FittedPredictor]) -> FittedPredictor:
    """Return the mean of one predictor's models from all folds. Each has one vote, however many members it has."""
    infos = [fitted.info for fitted in by_fold]
    shared_facts = {
        key: value for key, value in infos[0].metadata.items() if all(info.metadata[key] == value for info in infos)
    }
    info = replace(
        infos[0],
        digest=digest([info.digest for info in infos]),
        metadata=shared_facts | {"folds": len(by_fold)},
        warnings=list(dict.fromkeys(warning for info in infos for warning in info.warnings)),
        training_seconds=sum(info.training_seconds or 0 for info in infos),
    )
    folds = [
        Fold(job.splits.of_fold(number).test, fitted.predictor, fitted.redraw) for number, fitted in enumerate(by_fold)
    ]
    redraws = [fold.redraw for fold in folds if fold.redraw]
    redraw = (lambda: Predictor(Members(draw() for draw in redraws))) if redraws else None
    return attach_validation_outputs(job, info, Predictor(Members(fold.predictor for fold in folds)), redraw, folds)


def predict_validation(job: Job, predictor: Predictor) -> Tensor:
    """Return the predictor's log-probabilities [N, K] on the validation images, as `method.tune_on` has them."""
    images = job.splits.validation
    if not len(images):
        return torch.empty(0, len(job.splits.classes))
    with progress(None, "Validating", total=len(images) * predictor.passes, unit="pass", leave=False) as bar:
        (prediction,) = predict_chunks([predictor], job.tuning_chunks(predictor.members.mirrors), job.inference, bar)
    return prediction.log_probs


def validation_nll(job: Job, log_probs: Tensor) -> float:
    """Return the mean NLL of the validation labels under these log-probabilities [N, K]."""
    return torch.nn.functional.nll_loss(log_probs.double(), torch.from_numpy(job.splits.validation.labels)).item()


def fit_calibrated_variant(job: Job, fitted: FittedPredictor, choice: CalibratorName | Target) -> NamedPredictor:
    """Return the predictor's variant with a calibrator, which is fitted on the validation split and cached.

    Under cross-validation, each fold's answers get a calibrator from the other folds, so that none is fitted on the
    image that it is judged by.
    """
    kind = calibrator_name(choice)
    config = choice.config if isinstance(choice, Target) else None

    def fit() -> dict[str, Any]:
        labels = torch.from_numpy(job.splits.validation.labels)
        calibration = Calibration.of(choice, fitted.validation, labels)
        facts = calibration.metadata
        if isinstance(calibration.module, CustomCalibrator):
            facts = {"validation_nll": calibration.module.cross_validated_nll()}
        return {
            "state": calibration.module.state_dict(),
            "facts": facts,
            "warnings": calibration.warnings,
            "folds": [
                Calibration.of(choice, fitted.validation[~inside], labels[~inside]).module.state_dict()
                for inside in _fold_masks(job, fitted.folds)
            ],
        }

    identity = digest(fitted.info.digest, target_digest(config) if config else kind, job.tuning.inputs)
    stored = load_or_compute_checkpoint(fitted_cache_path(job, f"{fitted.info.key}+{kind}", identity), fit)
    calibrator = calibrator_from_state(stored["state"], config)
    nll = validation_nll(job, calibrator(fitted.validation))
    metadata = fitted.info.metadata | {"validation_nll": nll} | stored["facts"]
    info = fitted.info.calibrated(kind, identity, metadata, stored["warnings"])
    if config:  # A comparison must not pool it with the same class under other arguments.
        info = replace(info, settings=info.settings | {f"calibrator.{key}": value for key, value in config.items()})
    device = job.trainers.device
    folds = [
        Fold(fold.held_out, fold.predictor.calibrated(calibrator_from_state(state, config).to(device)))
        for fold, state in zip(fitted.folds, stored.get("folds", ()), strict=True)
    ]
    return NamedPredictor(info, fitted.predictor.calibrated(calibrator.to(device)), folds=folds)


def make_mirrored_variant(job: Job, fitted: FittedPredictor) -> FittedPredictor:
    """Return the predictor's variant that averages over each image and its mirror image."""
    predictor = fitted.predictor.mirroring()
    info = replace(fitted.info.augmented("flip", digest(fitted.info.digest, "flip")), passes=predictor.passes)
    folds = [Fold(fold.held_out, fold.predictor.mirroring(), _mirroring(fold.redraw)) for fold in fitted.folds]
    return attach_validation_outputs(job, info, predictor, _mirroring(fitted.redraw), folds)


def _mirroring(redraw: Callable[[], Predictor] | None) -> Callable[[], Predictor] | None:
    return (lambda: redraw().mirroring()) if redraw else None


def _predict_out_of_fold(job: Job, folds: Sequence[Fold]) -> Tensor:
    """Return the log-probabilities [N, K] of all folds' images, each from the model that was trained without it."""
    log_probs = torch.empty(len(job.splits.validation), len(job.splits.classes))
    for fold, inside in zip(folds, _fold_masks(job, folds), strict=True):
        on_fold = replace(job, splits=replace(job.splits, validation=fold.held_out))
        log_probs[inside] = predict_validation(on_fold, fold.predictor)
    return log_probs


def _fold_masks(job: Job, folds: Sequence[Fold]) -> list[Tensor]:
    """Return, for each fold, which of the validation images [N] are in it."""
    return [torch.from_numpy(np.isin(job.splits.validation.rows, fold.held_out.rows)) for fold in folds]
