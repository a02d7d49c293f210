"""`method.calibrators`: variants of a predictor whose probabilities are corrected on the validation split."""

from dataclasses import replace

import torch

from calib_lightning._hashing import digest
from calib_lightning._settings import Calibrator
from calib_lightning.evaluation.evaluate import Entry
from calib_lightning.methods.fitted import Fitted, fitted_path, validation_nll
from calib_lightning.predictors.calibrators import Calibration, calibrator_from
from calib_lightning.store.checkpoints import remembered
from calib_lightning.training.job import Job


def calibrate(job: Job, fitted: Fitted, kind: Calibrator) -> Entry:
    name = f"{fitted.info.name}+{kind}"
    identity = digest(fitted.info.digest, kind, job.tuning.inputs)
    labels = torch.from_numpy(job.splits.validation.labels)
    found = remembered(fitted_path(job, name, identity), lambda: vars(Calibration.fit(kind, fitted.validation, labels)))
    calibrator = calibrator_from(found["state"])
    facts = fitted.info.facts | found["facts"] | {"validation_nll": validation_nll(job, calibrator(fitted.validation))}
    info = replace(fitted.info, name=name, digest=identity, facts=facts, warnings=found["warnings"])
    return Entry(info, fitted.predictor.calibrated(calibrator.to(job.trainers.device)))
