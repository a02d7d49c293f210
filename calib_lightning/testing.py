"""Checks that a predictor can be evaluated soundly. The package's own predictors pass the same ones."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, seeded
from calib_lightning.models import device_of, weights_digest
from calib_lightning.predictors import Predictor
from calib_lightning.studies import as_predictor, count_classes

_USUAL_SHAPES = ((3, 32, 32), (1, 28, 28), (1, 32, 32), (3, 224, 224))  # [C, H, W], tried in this order.


class BrokenContract(UserError, AssertionError):
    """A predictor cannot be evaluated soundly."""


def check_predictor(predictor: nn.Module, pixels: Tensor | None = None) -> None:
    """Check that a predictor has the properties that evaluation and attacks rely on.

    Its answers are finite logits. They depend on the image alone, and not on chance, the batch or earlier calls. It
    changes neither its input nor itself, and a gradient reaches the pixels.

    Args:
        predictor: A `Predictor`, or any module from pixels in [0, 1] to logits, which is checked in evaluation mode.
        pixels: Two or more images [N, C, H, W] in [0, 1]. By default, noise of a bundle's shape or of a usual one.

    Raises:
        BrokenContract: With the first rule that it breaks. It is both an `AssertionError` and a `ValueError`.

    Example:
        ```python
        model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 10))
        check_predictor(model, torch.rand(4, 3, 16, 16))
        ```
    """
    with seeded(0), torch.inference_mode(False):
        if not isinstance(predictor, Predictor):
            predictor = Predictor([predictor])
        subject = as_predictor(predictor, None, None, None)
        if pixels is None:
            pixels = _noise_for(subject)
        pixels = pixels.detach().to(device_of(subject))
        if pixels.ndim != 4 or len(pixels) < 2 or not pixels.is_floating_point():
            raise UserError("pixels must be two or more images, as floats [N, C, H, W] in [0, 1]")
        digest_before = weights_digest(subject)
        try:
            count_classes("a predictor", subject, pixels.float())
        except UserError as error:
            raise BrokenContract(str(error)) from error
        _check_answers(subject, pixels.float())
        _check_gradient(subject, pixels.float())
        _require(weights_digest(subject) == digest_before, "must not change its weights or buffers as it predicts")


@torch.no_grad()
def _check_answers(predictor: Predictor, pixels: Tensor) -> None:
    """Check that the outputs are log-probabilities that depend on the image alone, and that the input is kept."""
    pixels_copy = pixels.clone()
    log_probs = predictor(pixels_copy)
    _require(torch.equal(pixels_copy, pixels), "must not change its input in place")
    _require(log_probs.isfinite().all(), "must give finite outputs")
    _require((log_probs.logsumexp(1).abs() < 1e-4).all(), "must give the logs of probabilities that add up to 1")
    _require(_agree(predictor(pixels), log_probs, 1e-5), "must give the same answer each time: fix what is random")
    one_by_one = torch.cat([predictor(image[None]) for image in pixels])
    _require(_agree(one_by_one, log_probs, 2e-3), "must answer for an image alike in any batch")
    prediction = predictor.predict(pixels)
    _require(_agree(prediction.log_probs, log_probs, 1e-5), "must give the same answer through `predict`")
    for name, values in prediction.uncertainties.items():
        _require(
            values.shape == (len(pixels),) and values.isfinite().all(), f"must give a finite {name} for each image"
        )


@torch.enable_grad()
def _check_gradient(predictor: Predictor, pixels: Tensor) -> None:
    """Check that every image gets a finite gradient that is not all zero."""
    rule = "must let a gradient reach the pixels, or attacks would take it for robust"
    pixels = pixels.clone().requires_grad_()
    log_probs = predictor(pixels)
    _require(log_probs.requires_grad, rule)
    (gradient,) = torch.autograd.grad(log_probs.amin(1).sum(), pixels, materialize_grads=True)
    _require(gradient.isfinite().all() and gradient.flatten(1).any(1).all(), rule)


@torch.no_grad()
def _noise_for(predictor: Predictor) -> Tensor:
    """Return four images of uniform noise, in a bundle's shape or the first usual one that the predictor takes."""
    if preprocessing := getattr(predictor, "preprocessing", None):
        return torch.rand(4, *preprocessing.shape)
    for shape in _USUAL_SHAPES:
        with suppress(RuntimeError, AssertionError, ValueError):
            next(predictor.leaves())[0](torch.rand(4, *shape).to(device_of(predictor)))
            return torch.rand(4, *shape)
    raise UserError(f"it takes none of the shapes {', '.join(map(str, _USUAL_SHAPES))}: pass pixels= of its own shape")


def _require(holds: bool | Tensor, rule: str) -> None:
    if not holds:
        raise BrokenContract(f"a predictor {rule}")


def _agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, atol=tolerance, rtol=tolerance)
