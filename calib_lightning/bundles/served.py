"""The predictor that a bundle holds, on pixels. `Bundle` adds what is done with whole sets of images."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from calib_lightning.base import UserError, log
from calib_lightning.data import FileSource, Preprocessing, to_unit
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.models import device_of
from calib_lightning.monitoring import HOW_TO_GET, Reference, Sample, assess, random_sample, required, scores_named
from calib_lightning.predictors import Dirichlet, OneVsRest, Prediction, Predictor, SoftmaxMean
from calib_lightning.runs import Manifest

READOUTS = {"softmax_mean": SoftmaxMean, "dirichlet": Dirichlet, "one_vs_rest": OneVsRest}


def pattern(preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """One image that needs neither data nor a random generator, [1, C, H, W]."""
    return (torch.arange(math.prod(preprocessing.shape), device=device) % 251 / 250).view(1, *preprocessing.shape)


@torch.no_grad()
def answer_to_pattern(predictor: Predictor, preprocessing: Preprocessing) -> Tensor:
    return predictor(pattern(preprocessing, device_of(predictor)))[0].exp().cpu()


class ServedPredictor(Predictor):
    """A predictor that also knows its classes, its preprocessing and its thresholds."""

    def __init__(
        self, predictor: Predictor, manifest: Manifest, reference: Reference | None, trained_on: np.ndarray
    ) -> None:
        super().__init__(predictor.members, predictor.readout)
        self.classes, self.abstention = manifest.classes, manifest.abstention
        self.preprocessing = Preprocessing(**manifest.frame)
        self.manifest = manifest
        self.reference = reference
        self.trained_on = trained_on  # The digests of its training images.
        self.scores = scores_named([self.score], reference)

    @property
    def score(self) -> str:
        """The name of the uncertainty that it abstains by."""
        return self.abstention.score if self.abstention else "one_minus_confidence"

    def read(self, *images: Image.Image | str | os.PathLike[str]) -> Tensor:
        """Pixels [N, C, H, W] on its device, resized and cropped as the study's test images were."""

        def framed(image: Image.Image | str | os.PathLike[str]) -> Tensor:
            if isinstance(image, Image.Image):
                return self.preprocessing.fit(image)
            return self.preprocessing.read(FileSource(np.zeros(1), [], Path(), [os.fspath(image)]), 0)

        return to_unit(torch.stack(list(map(framed, images))).to(device_of(self)))

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(self._checked(pixels))

    def predict(self, pixels: Tensor) -> Prediction:
        return super().predict(self._checked(pixels))

    def abstains(self, prediction: Prediction) -> Tensor:
        """Which answers to defer, [N], so that the others keep the guaranteed risk."""
        if self.abstention is None or self.abstention.threshold is None:
            raise UserError("this bundle has no threshold: its report says why none could be guaranteed")
        scores = prediction.uncertainties[self.abstention.score]
        return scores > min(self.abstention.threshold, torch.finfo(scores.dtype).max)

    def sets(self, prediction: Prediction) -> Tensor:
        """Which classes are in each conformal prediction set, [N, K]."""
        if self.abstention is None or self.abstention.set_threshold is None:
            raise UserError("this bundle has no threshold for sets: its report says why none could be guaranteed")
        thresholds = torch.tensor(self.abstention.set_threshold, dtype=torch.float64)
        return prediction.log_probs >= thresholds.float().to(prediction.log_probs.device)

    @torch.no_grad()
    def unknown(self, pixels: Tensor, rate: float = 0.05) -> Tensor:
        """Which images seem to be of no class that it knows, [N]. Up to this `rate` of ordinary ones are among them."""
        reference = required(self.reference, "unknown")
        if not 0 < rate < 1 or (threshold := reference.unknown_threshold(rate)) is None:
            raise UserError(
                f"the rate must be under 1, and the held-out images allow none below 1/{len(reference.known) + 1}"
            )
        scored = self.scored_by(scores_named(["novelty"], reference))
        return scored.predict(self._checked(pixels)).uncertainties["novelty"] > threshold

    def adapted(self, pixels: Tensor) -> Predictor:
        """A predictor adapted to these unlabelled images, with no guarantee. If they show no shift, this one."""
        reference, inference = required(self.reference, "adapting"), InferenceSettings()
        rows = random_sample(len(self._checked(pixels)), self.preprocessing.shape)
        found = assess(self, reference, Sample.of(self, [pixels[rows]], inference), inference)
        log.info("%s", found.sentence)
        return found.adapted() if found.changes else self

    def _checked(self, pixels: Tensor) -> Tensor:
        """A compiled or exported graph cannot branch on values, so there only the shape and type are checked."""
        if self.frozen_backbone and pixels.ndim == 2:  # Features, from a predictor that this is a member of.
            return pixels
        in_range = torch.compiler.is_compiling() or ((pixels > -1e-3) & (pixels < 1 + 1e-3)).all()
        if pixels.ndim != 4 or not pixels.is_floating_point() or not in_range:
            raise UserError("a predictor takes floats [N, C, H, W] in [0, 1], and normalises them itself")
        if pixels.shape[1] not in (1, 3):
            raise UserError(f"a predictor takes [N, C, H, W], not {list(pixels.shape)}: try pixels.permute(0, 3, 1, 2)")
        return pixels.float()


def threshold_for(predictor: ServedPredictor, typed: float | None, is_adapted: bool = False) -> float | None:
    """The one that is typed, or else the bundle's own. None never abstains."""
    guarantee, score = predictor.abstention, predictor.score
    if typed is not None and typed < 0 and score not in predictor.scores:
        raise UserError(f"threshold={typed:g} would defer every answer, since {score} is never negative")
    if typed is None and guarantee and guarantee.threshold is not None:
        promise = f"for a risk of {guarantee.risk:g} on images like the holdout split's"
        log.info("Abstaining by %s, %s.", score, "with no guarantee once adapted" if is_adapted else promise)
        return guarantee.threshold
    if typed is None:
        log.warning("the bundle has no guaranteed threshold, so it never abstains: threshold= sets one on %s", score)
    return typed


def unknown_threshold(reference: Reference | None, rate: float) -> float | None:
    """Of the novelty. If there can be none, a warning says why."""
    if reference is None:
        log.warning(
            "no image is marked unknown, since the bundle lacks the statistics of its own images: %s", HOW_TO_GET
        )
        return None
    if (threshold := reference.unknown_threshold(rate)) is None:
        count = len(reference.known)
        log.warning(
            "no image is marked unknown, since %s held-out images allow no unknown_rate under %.3g",
            f"{count:,}",
            math.ceil(1000 / (count + 1)) / 1000,
        )
    return threshold
