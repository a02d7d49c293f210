"""`tta=flip`: variants of a predictor that average each image with its mirror image."""

from dataclasses import replace

from calib_lightning.base.hashing import digest
from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.training.job import Job


def mirrored(job: Job, fitted: Fitted) -> Fitted:
    predictor, redraw = fitted.predictor.mirroring(), fitted.redraw
    info = replace(fitted.info.augmented("flip", digest(fitted.info.digest, "flip")), passes=predictor.passes)
    return validated(job, info, predictor, redraw and (lambda: redraw().mirroring()))
