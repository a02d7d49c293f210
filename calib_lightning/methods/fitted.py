"""A predictor with its cached outputs on the validation split, and its calibrated and mirrored variants."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from calib_lightning.base import CalibratorName, digest, progress
from calib_lightning.evaluation import NamedPredictor, predict_chunks
from calib_lightning.predictors import CALIBRATORS, Calibration, Predictor, calibrator_from_state
from calib_lightning.runs import PredictorInfo, load_or_compute_checkpoint
from calib_lightning.training import Job


@dataclass(frozen=True)
class FittedPredictor:
    """A predictor before calibration, with its log-probabilities [N, K] on the validation split."""

    info: PredictorInfo
    predictor: Predictor
    validation: Tensor
    redraw: Callable[[], Predictor] | None = None  # Makes it again with other random members, if it draws them.


def fitted_cache_path(job: Job, name: str, identity: str) -> Path:
    """Return the cache file of something that is fitted after training. `identity` is a digest of its inputs."""
    return job.run.checkpoints / "fitted" / f"{name}-{identity}.pt"


def tuned_cache_path(job: Job, name: str, identity: str) -> Path:
    """Return the cache file of something that depends on the validation images as well as on `identity`."""
    return fitted_cache_path(job, name, digest(identity, job.tuning.inputs))


def attach_validation_outputs(
    job: Job, info: PredictorInfo, predictor: Predictor, redraw: Callable[[], Predictor] | None = None
) -> FittedPredictor:
    """Pair a predictor with its log-probabilities on the validation split, which are cached in the run folder."""
    path = tuned_cache_path(job, info.name, info.digest)
    stored = load_or_compute_checkpoint(path, lambda: {"validation": predict_validation(job, predictor)})
    return FittedPredictor(info, predictor, stored["validation"], redraw)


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


def fit_calibrated_variant(job: Job, fitted: FittedPredictor, kind: CalibratorName) -> NamedPredictor:
    """Return the predictor's variant with a calibrator, which is fitted on the validation split and cached."""

    def fit() -> dict[str, Any]:
        labels = torch.from_numpy(job.splits.validation.labels)
        calibration = Calibration.fit(CALIBRATORS[kind], fitted.validation, labels)
        return {
            "state": calibration.module.state_dict(),
            "facts": calibration.metadata,
            "warnings": calibration.warnings,
        }

    identity = digest(fitted.info.digest, kind, job.tuning.inputs)
    stored = load_or_compute_checkpoint(fitted_cache_path(job, f"{fitted.info.key}+{kind}", identity), fit)
    calibrator = calibrator_from_state(stored["state"])
    nll = validation_nll(job, calibrator(fitted.validation))
    metadata = fitted.info.metadata | stored["facts"] | {"validation_nll": nll}
    info = fitted.info.calibrated(kind, identity, metadata, stored["warnings"])
    return NamedPredictor(info, fitted.predictor.calibrated(calibrator.to(job.trainers.device)))


def make_mirrored_variant(job: Job, fitted: FittedPredictor) -> FittedPredictor:
    """Return the predictor's variant that averages over each image and its mirror image."""
    predictor = fitted.predictor.mirroring()
    redraw = fitted.redraw
    info = replace(fitted.info.augmented("flip", digest(fitted.info.digest, "flip")), passes=predictor.passes)
    return attach_validation_outputs(job, info, predictor, (lambda: redraw().mirroring()) if redraw else None)
