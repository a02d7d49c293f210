"""`method.calibrators`: variants of a predictor whose probabilities are corrected on the validation split."""

from dataclasses import replace

import torch

from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import CalibratorName
from calib_lightning.evaluation.evaluate import NamedPredictor
from calib_lightning.methods.fitted import Fitted, fitted_path, validation_nll
from calib_lightning.predictors.calibrators import Calibration, calibrator_from
from calib_lightning.store.checkpoints import cached
from calib_lightning.training.job import Job


def _stored(found: Calibration) -> dict:
    return {"state": found.state, "facts": found.metadata, "warnings": found.warnings}


def calibrate(job: Job, fitted: Fitted, kind: CalibratorName) -> NamedPredictor:
    name = f"{fitted.info.name}+{kind}"
    identity = digest(fitted.info.digest, kind, job.tuning.inputs)
    labels = torch.from_numpy(job.splits.validation.labels)
    found = cached(fitted_path(job, name, identity), lambda: _stored(Calibration.fit(kind, fitted.validation, labels)))
    calibrator = calibrator_from(found["state"])
    metadata = (
        fitted.info.metadata | found["facts"] | {"validation_nll": validation_nll(job, calibrator(fitted.validation))}
    )
    info = replace(fitted.info, name=name, digest=identity, metadata=metadata, warnings=found["warnings"])
    return NamedPredictor(info, fitted.predictor.calibrated(calibrator.to(job.trainers.device)))
