"""The predictor that a bundle holds, on pixels. `Bundle` adds what is done with whole sets of images."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from calib_lightning.base import UserError, log, quote_names
from calib_lightning.data import FileSource, Preprocessing, to_unit
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.models import are_features, device_of
from calib_lightning.monitoring import (
    HOW_TO_GET_REFERENCE,
    Reference,
    Sample,
    assess_shift,
    choose_sample_indices,
    require_reference,
    select_scores,
)
from calib_lightning.predictors import (
    Dirichlet,
    OneVsRest,
    Prediction,
    Predictor,
    PriorShift,
    SoftmaxMean,
    without_prior_shift,
)
from calib_lightning.runs import Manifest

# The readouts that a bundle can hold, by their names in its manifest.
READOUTS = {"softmax_mean": SoftmaxMean, "dirichlet": Dirichlet, "one_vs_rest": OneVsRest}


_IMPOSSIBLE = -1e30  # In place of a log-probability of −∞, which some runtimes turn into NaN.


class ServedPredictor(Predictor):
    """A predictor that also knows its classes, its preprocessing and its thresholds."""

    def __init__(
        self, predictor: Predictor, manifest: Manifest, reference: Reference | None, trained_on: np.ndarray
    ) -> None:
        decision = manifest.decision
        if decision and decision.prior_ratio:
            shift = PriorShift(without_prior_shift(predictor.readout.calibrator), decision.prior_ratio)
            predictor = predictor.calibrated(shift.to(device_of(predictor)))
        super().__init__(predictor.members, predictor.readout)
        self.decision = decision
        self.classes = manifest.classes
        self.abstention = manifest.abstention
        self.preprocessing = Preprocessing(**manifest.frame)
        self.manifest = manifest
        self.reference = reference
        self.trained_on = trained_on  # The digests of its training images.
        self.scores = select_scores([self.score], reference) | predictor.custom_scores

    @property
    def score(self) -> str:
        """The name of the uncertainty score that it abstains by."""
        return self.abstention.score if self.abstention else "one_minus_confidence"

    def read(self, *images: Image.Image | str | os.PathLike[str]) -> Tensor:
        """Read images, and resize and crop them as the study's test images were.

        Args:
            images: One or more paths or PIL images.

        Returns:
            Pixels [N, C, H, W] in [0, 1], on the bundle's device.

        Example:
            ```python
            pixels = bundle.read("cat.jpg", "dog.png")
            ```
        """

        def read_one(image: Image.Image | str | os.PathLike[str]) -> Tensor:
            if isinstance(image, Image.Image):
                return self.preprocessing.fit(image)
            return self.preprocessing.read(FileSource(np.zeros(1), [], Path(), [os.fspath(image)]), 0)

        return to_unit(torch.stack([read_one(image) for image in images]).to(device_of(self)))

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the log-probability of each class. Calling the bundle runs this.

        Args:
            pixels: Floats [N, C, H, W] in [0, 1], not normalised.

        Returns:
            Log-probabilities [N, K], with gradients.

        Example:
            ```python
            probabilities = bundle(bundle.read("cat.jpg")).exp()
            ```
        """
        return super().forward(self._check_pixels(pixels))

    def predict(self, pixels: Tensor) -> Prediction:
        """Compute the log-probability of each class, and the uncertainty scores.

        Args:
            pixels: Floats [N, C, H, W] in [0, 1], not normalised.

        Returns:
            An object with `log_probs` [N, K], and `uncertainties`, a dict of scores [N].

        Example:
            ```python
            prediction = bundle.predict(bundle.read("cat.jpg"))
            label = bundle.classes[bundle.answers(prediction)[0]]
            ```
        """
        return super().predict(self._check_pixels(pixels))

    def answers(self, prediction: Prediction) -> Tensor:
        """Choose each image's class: by the bundle's cut and costs, or else the most probable one.

        Args:
            prediction: What `predict` returned.

        Returns:
            The numbers [N] of the classes to answer with.

        Example:
            ```python
            labels = [bundle.classes[answer] for answer in bundle.answers(bundle.predict(pixels))]
            ```
        """
        log_probs = prediction.log_probs
        decision = self.decision
        gains = log_probs + log_probs.new_tensor(decision.costs).log() if decision and decision.costs else log_probs
        if decision is None or decision.log_odds_cut is None:
            return gains.argmax(1)
        is_positive = torch.tensor(decision.is_positive(np.arange(len(self.classes))).tolist(), device=gains.device)

        def among(is_kept: Tensor, values: Tensor) -> Tensor:
            return torch.where(is_kept, values, _IMPOSSIBLE)

        log_odds = among(is_positive, log_probs).logsumexp(1) - among(~is_positive, log_probs).logsumexp(1)
        is_flagged = log_odds >= min(max(decision.log_odds_cut, _IMPOSSIBLE), -_IMPOSSIBLE)
        return torch.where(is_flagged, among(is_positive, gains).argmax(1), among(~is_positive, gains).argmax(1))

    def abstains(self, prediction: Prediction) -> Tensor:
        """Tell which answers to defer, so that the others keep the guaranteed risk.

        Args:
            prediction: What `predict` returned.

        Returns:
            Booleans [N], true where the answer should be deferred.

        Raises:
            ValueError: If no threshold could be guaranteed.

        Example:
            ```python
            for_a_person = pixels[bundle.abstains(bundle.predict(pixels))]
            ```
        """
        if self.abstention is None or self.abstention.threshold is None:
            raise UserError("this bundle has no threshold: its report says why none could be guaranteed")
        uncertainty = prediction.uncertainties[self.abstention.score]
        return uncertainty > min(self.abstention.threshold, torch.finfo(uncertainty.dtype).max)

    def sets(self, prediction: Prediction) -> Tensor:
        """Tell which classes are in each image's conformal prediction set.

        Args:
            prediction: What `predict` returned.

        Returns:
            Booleans [N, K], true for the classes in each set.

        Raises:
            ValueError: If no threshold for sets could be guaranteed.

        Example:
            ```python
            in_set = bundle.sets(bundle.predict(pixels))
            candidates = [name for name, is_in in zip(bundle.classes, in_set[0]) if is_in]
            ```
        """
        if self.abstention is None or self.abstention.set_threshold is None:
            raise UserError("this bundle has no threshold for sets: its report says why none could be guaranteed")
        thresholds = torch.tensor(self.abstention.set_threshold, dtype=torch.float64)
        return prediction.log_probs >= thresholds.float().to(prediction.log_probs.device)

    @torch.no_grad()
    def unknown(self, pixels: Tensor, rate: float = 0.05) -> Tensor:
        """Tell which images seem to be of no class that the bundle knows.

        Args:
            pixels: Floats [N, C, H, W] in [0, 1], not normalised.
            rate: The share of ordinary images that may be marked unknown.

        Returns:
            Booleans [N], true for the images that seem unknown.

        Raises:
            ValueError: If the bundle has no statistics of its own images, or too few held-out ones for this rate.

        Example:
            ```python
            strange = pixels[bundle.unknown(pixels, rate=0.05)]
            ```
        """
        reference = require_reference(self.reference, "unknown")
        threshold = reference.unknown_threshold(rate) if 0 < rate < 1 else None
        if threshold is None:
            raise UserError(
                f"the rate must be under 1, and the held-out images allow none below 1/{len(reference.known) + 1}"
            )
        scored = self.scored_by(select_scores(["novelty"], reference))
        return scored.predict(self._check_pixels(pixels)).uncertainties["novelty"] > threshold

    def adapted(self, pixels: Tensor) -> Predictor:
        """Adapt BatchNorm, the class prior and the temperature to unlabelled images, as far as they show a shift.

        Args:
            pixels: At least 30 images, as floats [N, C, H, W] in [0, 1].

        Returns:
            A new `Predictor`, for which no guarantee holds, or the bundle itself if nothing was adapted.

        Raises:
            ValueError: If the images are too few, or the bundle has no statistics of its own images.

        Example:
            ```python
            probabilities = bundle.adapted(pixels)(pixels).exp()
            ```
        """
        reference = require_reference(self.reference, "adapting")
        inference = InferenceSettings()
        rows = choose_sample_indices(len(self._check_pixels(pixels)), self.preprocessing.shape)
        assessment = assess_shift(self, reference, Sample.of(self, [pixels[rows]], inference), inference)
        log.info("%s", assessment.sentence)
        return assessment.adapted() if assessment.changes else self

    def _check_pixels(self, pixels: Tensor) -> Tensor:
        """Return the pixels as float32, or refuse them unless they are floats [N, C, H, W] in [0, 1].

        A compiled or exported graph cannot branch on values, so there only the shape and type are checked.
        """
        if self.frozen_backbone and are_features(pixels):  # They come from a predictor that this is a member of.
            return pixels
        in_range = torch.compiler.is_compiling() or ((pixels > -1e-3) & (pixels < 1 + 1e-3)).all()
        if pixels.ndim != 4 or not pixels.is_floating_point() or not in_range:
            raise UserError("a predictor takes floats [N, C, H, W] in [0, 1], and normalises them itself")
        if pixels.shape[1] not in (1, 3):
            raise UserError(f"a predictor takes [N, C, H, W], not {list(pixels.shape)}: try pixels.permute(0, 3, 1, 2)")
        return pixels.float()


def make_test_pattern(preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """Return a test image [1, C, H, W] that needs neither data nor a random generator."""
    return (torch.arange(math.prod(preprocessing.shape), device=device) % 251 / 250).view(1, *preprocessing.shape)


@torch.no_grad()
def predict_test_pattern(predictor: Predictor, preprocessing: Preprocessing) -> Tensor:
    """Return the probabilities [K] for the test image, before any decision. A manifest stores them for a check."""
    if isinstance(predictor.readout.calibrator, PriorShift):
        predictor = predictor.calibrated(predictor.readout.calibrator.calibrator)
    return predictor(make_test_pattern(preprocessing, device_of(predictor)))[0].exp().cpu()


def choose_abstention_threshold(
    predictor: ServedPredictor, requested: float | None, is_adapted: bool = False
) -> float | None:
    """Return the uncertainty to abstain above: the `requested` one, else the bundle's own, else None for never."""
    guarantee, score = predictor.abstention, predictor.score
    has_cut = bool(predictor.decision and predictor.decision.settings.promise)
    if requested is not None:
        if requested < 0 and score not in predictor.scores:  # Those that a readout gives are never negative.
            raise UserError(f"threshold={requested:g} would defer every answer, since {score} is never negative")
        if has_cut:
            log.warning("a sensitivity holds only if deferred images count as flagged, and no other promise holds")
        return requested
    if has_cut:  # It answers every image.
        return None
    if guarantee and guarantee.threshold is not None:
        promise = f"for a risk of {guarantee.risk:g} on images like the holdout split's"
        if guarantee.cross_validated:
            promise = f"for a cross-validated risk of {guarantee.risk:g}"
        log.info("Abstaining by %s, %s.", score, "with no guarantee once adapted" if is_adapted else promise)
        return guarantee.threshold
    log.warning("the bundle has no guaranteed threshold, so it never abstains: threshold= sets one on %s", score)
    return None


def announce_decision(predictor: ServedPredictor, is_adapted: bool = False) -> None:
    """Log how the bundle decides, and warn if its cut keeps no promise."""
    decision = predictor.decision
    if decision is None:
        return
    if decision.settings.promise is None:
        log.info("Answering with the class of least expected cost.")
        return
    rate, level = decision.settings.promise
    if decision.basis == "none" or is_adapted:
        why = "once adapted" if is_adapted else "and its report says why"
        log.warning("the bundle does not promise the %s of %g that was asked of it, %s", rate, level, why)
        return
    positive = quote_names((predictor.classes[label] for label in decision.positive), 3)
    basis = decision.basis.replace("_", "-")
    cut = decision.cut(len(predictor.classes))
    log.info("Flagging %s from a probability of %.4g, for a %s %s of %g.", positive, cut, basis, rate, level)


def choose_novelty_threshold(reference: Reference | None, rate: float) -> float | None:
    """Return the novelty above which an image is unknown. If there can be none, log why and return None."""
    if reference is None:
        log.warning(
            "no image is marked unknown, since the bundle lacks the statistics of its own images: %s",
            HOW_TO_GET_REFERENCE,
        )
        return None
    threshold = reference.unknown_threshold(rate)
    if threshold is None:
        count = len(reference.known)
        log.warning(
            "no image is marked unknown, since %s held-out images allow no unknown_rate under %.3g",
            f"{count:,}",
            math.ceil(1000 / (count + 1)) / 1000,
        )
    return threshold
