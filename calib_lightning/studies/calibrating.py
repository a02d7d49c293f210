"""`calibrate`: a model's probabilities, corrected on validation images."""

import warnings

import torch
from torch import nn

from calib_lightning.base import UserError, progress, seeded
from calib_lightning.contracts import Calibrator
from calib_lightning.data import Images, TorchData, to_unit
from calib_lightning.evaluation import InferenceSettings, predict_chunks
from calib_lightning.models import device_of
from calib_lightning.predictors import CALIBRATORS, Calibration, Predictor
from calib_lightning.studies.subjects import ChannelStatistic, as_predictor, inspect_predictor, read_images


def calibrate(
    model: nn.Module,
    data: TorchData,
    calibrator: str | Calibrator = "temperature",
    *,
    mean: ChannelStatistic | None = None,
    std: ChannelStatistic | None = None,
    limit: int | None = None,
    batch_size: int = 128,
) -> Predictor:
    """Fit a calibrator to a model's probabilities.

    Args:
        model: A module from pixels in [0, 1] to logits, or a `Predictor`, whose earlier calibrator is left out.
        data: A Dataset or a DataLoader of (image, label), which the model was not trained on and will not be tested on.
        calibrator: "temperature", "vector", "dirichlet", or an object with `fit(log_probs, labels) -> nn.Module`.
        mean: The channel means of the model's normalisation. It becomes part of the predictor.
        std: The standard deviations of that normalisation.
        limit: Fit on this many images: a seeded sample of a data set, or the first of a loader.
        batch_size: Images in a forward pass.

    Returns:
        A `Predictor` on the model's device. The model stays as it is.

    Example:
        ```python
        calibrated = calibrate(model, validation, "temperature")
        probabilities = calibrated(pixels).exp()
        ```
    """
    chosen = CALIBRATORS.get(calibrator) if isinstance(calibrator, str) else calibrator
    if not isinstance(chosen, Calibrator) or isinstance(chosen, type):
        names = ", ".join(CALIBRATORS)
        raise UserError(f"expected one of {names}, or an object with fit(log_probs, labels); got {calibrator!r:.80}")
    with seeded(0), torch.inference_mode(False):
        uncalibrated = as_predictor(model, mean, std, None).calibrated(nn.Identity())
        images = read_images(data, limit, device_of(uncalibrated), {"the model": uncalibrated})
        model_warnings = inspect_predictor(uncalibrated, images, is_attacked=False)
        fitted = fit_calibrator_on_images(uncalibrated, images, chosen, batch_size)
    for warning in (*model_warnings, *fitted.warnings):
        warnings.warn(warning, stacklevel=2)
    return uncalibrated.calibrated(fitted.module.to(images.device))


def fit_calibrator_on_images(
    predictor: Predictor, images: Images, calibrator: Calibrator, batch_size: int
) -> Calibration:
    """Fit the calibrator to the predictor's log-probabilities on these images."""
    with progress(None, "Validating", total=len(images) * predictor.passes, unit="pass", leave=False) as bar:
        (answers,) = predict_chunks(
            [predictor], map(to_unit, images.batches(batch_size)), InferenceSettings(batch_size), bar
        )
    if not answers.log_probs.isfinite().all():
        raise UserError("the model gave outputs that are not finite")
    return Calibration.fit(calibrator, answers.log_probs, torch.from_numpy(images.labels))
