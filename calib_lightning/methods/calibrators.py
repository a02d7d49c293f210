"""`method.calibrators`: variants of a predictor whose probabilities are corrected on the validation split."""

from typing import Any

import torch

from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import CalibratorName
from calib_lightning.evaluation.plan import NamedPredictor
from calib_lightning.methods.fitted import Fitted, fitted_path, validation_nll
from calib_lightning.predictors.calibrators import CALIBRATORS, Calibration, calibrator_from
from calib_lightning.store.checkpoints import cached
from calib_lightning.training.job import Job


def calibrate(job: Job, fitted: Fitted, kind: CalibratorName) -> NamedPredictor:
    def fit() -> dict[str, Any]:
        labels = torch.from_numpy(job.splits.validation.labels)
        found = Calibration.fit(CALIBRATORS[kind], fitted.validation, labels)
        return {"state": found.module.state_dict(), "facts": found.metadata, "warnings": found.warnings}

    identity = digest(fitted.info.digest, kind, job.tuning.inputs)
    stored = cached(fitted_path(job, f"{fitted.info.key}+{kind}", identity), fit)
    calibrator = calibrator_from(stored["state"])
    nll = validation_nll(job, calibrator(fitted.validation))
    metadata = fitted.info.metadata | stored["facts"] | {"validation_nll": nll}
    info = fitted.info.calibrated(kind, identity, metadata, stored["warnings"])
    return NamedPredictor(info, fitted.predictor.calibrated(calibrator.to(job.trainers.device)))
