"""`method.calibrators`: variants of a predictor whose probabilities are corrected on the validation split."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from calib_lightning._errors import UserError
from calib_lightning._hashing import digest
from calib_lightning.evaluation.evaluate import Entry
from calib_lightning.methods.fitted import Fitted, fitted_path, validation_nll
from calib_lightning.predictors.affine import Affine, choose_precision, fit_affine
from calib_lightning.predictors.temperature import Temperature, fit_temperature
from calib_lightning.store.checkpoints import remembered
from calib_lightning.training.job import Job

Calibrator = Literal["temperature", "vector", "dirichlet"]

_DIRICHLET_CLASSES = 200


def check_calibrators(job: Job, calibrators: list[Calibrator]) -> None:
    if "dirichlet" in calibrators and (classes := len(job.splits.classes)) > _DIRICHLET_CLASSES:
        raise UserError(
            f"method.calibrators: dirichlet fits a weight for each pair of classes, so it takes up to "
            f"{_DIRICHLET_CLASSES} of them, not {classes}: use vector"
        )


def calibrate(job: Job, fitted: Fitted, kind: Calibrator) -> Entry:
    name = f"{fitted.info.name}+{kind}"
    identity = digest(fitted.info.digest, kind, job.splits.validation.fingerprint)
    labels = torch.from_numpy(job.splits.validation.labels)

    def affine() -> dict[str, Any]:
        precision = choose_precision(fitted.validation, labels, kind == "dirichlet")
        return {
            "precision": precision,
            **fit_affine(fitted.validation, labels, kind == "dirichlet", precision).state_dict(),
        }

    calibrator: nn.Module
    if kind == "temperature":
        temperature, warning = fit_temperature(fitted.validation, labels)
        calibrator, facts = Temperature(temperature), {"temperature": temperature}
    else:
        stored, warning = remembered(fitted_path(job, name, identity), affine), None
        calibrator, facts = Affine(stored["weight"], stored["bias"]), {"calibrator_precision": stored["precision"]}
    facts = fitted.info.facts | facts | {"validation_nll": validation_nll(job, calibrator(fitted.validation))}
    info = replace(fitted.info, name=name, digest=identity, facts=facts, warnings=[warning] if warning else [])
    return Entry(info, fitted.predictor.calibrated(calibrator.to(job.trainers.device)))
