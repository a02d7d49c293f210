"""A predictor with its outputs on the validation split, which are cached."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from calib_lightning.base.hashing import digest
from calib_lightning.evaluation.predict import predict
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.runtime.console import progress
from calib_lightning.store.checkpoints import cached
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.training.job import Job


@dataclass(frozen=True)
class Fitted:
    """A predictor before calibration, with its log-probabilities [N, K] on the validation split."""

    info: PredictorInfo
    predictor: Predictor
    validation: Tensor
    redraw: Callable[[], Predictor] | None = None


def fitted_path(job: Job, name: str, identity: str) -> Path:
    return job.run.checkpoints / "fitted" / f"{name}-{identity}.pt"


def tuned_path(job: Job, name: str, identity: str) -> Path:
    """For what depends on the validation images too."""
    return fitted_path(job, name, digest(identity, job.tuning.inputs))


def validated(
    job: Job, info: PredictorInfo, predictor: Predictor, redraw: Callable[[], Predictor] | None = None
) -> Fitted:
    """Its validation outputs are computed only once."""
    path = tuned_path(job, info.name, info.digest)
    stored = cached(path, lambda: {"validation": predict_validation(job, predictor)})
    return Fitted(info, predictor, stored["validation"], redraw)


def predict_validation(job: Job, predictor: Predictor) -> Tensor:
    if not len(images := job.splits.validation):
        return torch.empty(0, len(job.splits.classes))
    with progress(None, "Validating", total=len(images) * predictor.passes, unit="pass", leave=False) as bar:
        (prediction,) = predict([predictor], job.tuning_chunks(predictor.members.mirrors), job.inference, bar)
    return prediction.log_probs


def validation_nll(job: Job, log_probs: Tensor) -> float:
    return torch.nn.functional.nll_loss(log_probs.double(), torch.from_numpy(job.splits.validation.labels)).item()
