"""From a Gaussian over weights to a predictor: fixed, seeded members, each with BatchNorm statistics of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from torch import Tensor, nn

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import derive_seed, digest
from calib_lightning.methods.batchnorm_images import BatchNormImages
from calib_lightning.methods.fitted import Fitted, predict_validation, tuned_path, validation_nll
from calib_lightning.posteriors.gaussian import LowRankGaussian
from calib_lightning.predictors.drawn import Draws
from calib_lightning.predictors.members import Offloader
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.checkpoints import load_checkpoint, save_checkpoint
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.training.job import Job

_SCALE_BOUNDS = (2.0**-7, 2.0**6)


def search_scale(nll: Callable[[float], float], start: float) -> float:
    """Double the scale while `nll` falls or, if the first doubling does not help, halve it while it falls."""
    best, lowest = start, nll(start)
    for factor in (2, 0.5):
        while _SCALE_BOUNDS[0] <= best * factor <= _SCALE_BOUNDS[1] and (candidate := nll(best * factor)) < lowest:
            best, lowest = best * factor, candidate
        if best != start:
            break
    return best


@dataclass(frozen=True)
class Sampler:
    """Draws one predictor's members. Member i has the same noise at every scale, so scales compare fairly."""

    job: Job
    name: str
    posterior: LowRankGaussian  # Its names start from the network's backbone.
    network: nn.Module  # It supplies the weights that the posterior does not cover.
    origin: str  # A digest of the two above.
    members: int
    diagonal_scale: float | None
    batchnorm: BatchNormImages
    offloader: Offloader
    training_seconds: float
    stream: str = "member"  # Another name gives other members.

    def at(self, scale: float, warnings: tuple[str, ...] = ()) -> Fitted:
        predictor, validation = self._draw(scale)
        if not validation.isfinite().all():
            raise UserError(f"{self.name}'s members overflow at scale {scale:g}: lower method.scale")
        metadata = {"members": self.members, "observations": self.posterior.count, "scale": scale}
        redraw = cache(lambda: replace(self, stream="fresh").at(scale).predictor) if self.members > 1 else None
        info = PredictorInfo(self.name, self._digest(scale), metadata, list(warnings))
        return Fitted(replace(info, training_seconds=self.training_seconds), predictor, validation, redraw)

    def tuned(self, start: float) -> Fitted:
        """At the scale with the lowest validation NLL."""

        def nll(scale: float) -> float:
            path = self._path(scale)
            return validation_nll(
                self.job, load_checkpoint(path)["validation"] if path.exists() else self._draw(scale)[1]
            )

        scale = search_scale(nll, start)
        at_bound = scale in _SCALE_BOUNDS
        return self.at(scale, (f"the search for a scale ended at its bound of {scale:g}",) if at_bound else ())

    def _draw(self, scale: float) -> tuple[Predictor, Tensor]:
        """The predictor and its validation outputs. Those and the BatchNorm statistics are computed only once."""
        path = self._path(scale)
        stored = load_checkpoint(path) if path.exists() else None
        seeds = [derive_seed(self.job.seed, self.stream, index) for index in range(self.members)]
        members = Draws(self.network, self.posterior, scale, self.diagonal_scale, seeds).members(
            self.offloader,
            f"Drawing {self.name} at scale {scale:g}",
            stored["batchnorm"] if stored else self.batchnorm.refresh,
        )
        predictor = Predictor(members)
        if stored is None:
            stored = {"batchnorm": members.batchnorm, "validation": predict_validation(self.job, predictor)}
            save_checkpoint(stored, path)
        return predictor, stored["validation"]

    def _digest(self, scale: float) -> str:
        return digest(
            self.origin,
            self.name,
            self.members,
            float(scale),
            self.diagonal_scale,
            len(self.batchnorm.images),
            self.stream,
            *self.batchnorm.frozen,
            *["augmented"] * self.batchnorm.augment,
        )

    def _path(self, scale: float) -> Path:
        return tuned_path(self.job, self.name, self._digest(scale))
