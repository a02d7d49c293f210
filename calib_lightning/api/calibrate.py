"""`calibrate`: a model's probabilities, corrected on validation images."""

import warnings

import torch
from torch import nn

from calib_lightning.api.subjects import Statistics, as_predictor, look_at, read_images
from calib_lightning.base.errors import UserError
from calib_lightning.base.seeding import seeded
from calib_lightning.contracts import Calibrator
from calib_lightning.data.datasets import Data
from calib_lightning.data.images import Images, to_unit
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.evaluation.predict import predict
from calib_lightning.models.network import device_of
from calib_lightning.predictors.calibrators import CALIBRATORS, Calibration
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.runtime.console import progress


def calibrate(
    model: nn.Module,
    data: Data,
    calibrator: str | Calibrator = "temperature",
    *,
    mean: Statistics | None = None,
    std: Statistics | None = None,
    limit: int | None = None,
    batch_size: int = 128,
) -> Predictor:
    """Fits a calibrator to a model's probabilities.

    Args:
        model: A module from pixels in [0, 1] to logits, or a `Predictor`, whose earlier calibrator is left out.
        data: A Dataset or a DataLoader of (image, label), which the model was not trained on and will not be tested on.
        calibrator: "temperature", "vector", "dirichlet", or an object with `fit(log_probs, labels) -> nn.Module`.
        mean, std: The model's normalisation. It becomes part of the predictor.
        limit: Fit on this many images: a seeded sample of a data set, or the first of a loader.
        batch_size: Images in a forward pass.

    Returns:
        A `Predictor` on the model's device. The model stays as it is.
    """
    chosen = CALIBRATORS.get(calibrator) if isinstance(calibrator, str) else calibrator
    if not isinstance(chosen, Calibrator) or isinstance(chosen, type):
        known = ", ".join(CALIBRATORS)
        raise UserError(f"expected one of {known}, or an object with fit(log_probs, labels); got {calibrator!r:.80}")
    with seeded(0), torch.inference_mode(False):
        plain = as_predictor(model, mean, std, None).calibrated(nn.Identity())
        images = read_images(data, limit, device_of(plain), {"the model": plain})
        found = look_at(plain, images, is_attacked=False)
        fitted = fit_on(plain, images, chosen, batch_size)
    for warning in (*found, *fitted.warnings):
        warnings.warn(warning, stacklevel=2)
    return plain.calibrated(fitted.module.to(images.device))


def fit_on(predictor: Predictor, images: Images, calibrator: Calibrator, batch_size: int) -> Calibration:
    with progress(None, "Validating", total=len(images) * predictor.passes, unit="pass", leave=False) as bar:
        (answers,) = predict([predictor], map(to_unit, images.batches(batch_size)), InferenceSettings(batch_size), bar)
    if not answers.log_probs.isfinite().all():
        raise UserError("the model gave outputs that are not finite")
    return Calibration.fit(calibrator, answers.log_probs, torch.from_numpy(images.labels))
