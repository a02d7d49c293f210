"""From a Gaussian over weights to a predictor: fixed, seeded members, each with BatchNorm statistics of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import derive_seed, digest
from calib_lightning.data.images import Images, to_unit
from calib_lightning.methods.fitted import Fitted, predict_validation, tuned_path, validation_nll
from calib_lightning.models.method_network import MethodNetwork
from calib_lightning.posteriors.batchnorm import refresh_batchnorm
from calib_lightning.posteriors.gaussian import LowRankGaussian
from calib_lightning.predictors.drawn import Draws
from calib_lightning.predictors.members import Offloader
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.runtime.console import progress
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
class BatchNormImages:
    """Unaugmented training images, in batches no smaller than the training's."""

    job: Job
    images: Images
    network: nn.Module  # After adversarial training the statistics must be those of images attacked on this.
    frozen: list[str]  # The layers whose statistics did not move in training.

    def refresh(self, member: nn.Module) -> dict[str, Tensor]:
        with self.job.inference.autocast(self.images.device):
            return refresh_batchnorm(member, self._batches(), self.frozen)

    def _batches(self) -> Iterator[Tensor]:
        if self.job.options.pgd_budget:
            yield from (batch.to(self.images.device) for batch in self._attacked)
        else:
            yield from map(to_unit, self.images.read(self._positions))

    @property
    def _positions(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self.images)).tensor_split(max(1, len(self.images) // self.job.data.batch_size))

    @cached_property
    def _attacked(self) -> list[Tensor]:
        labels, attacked = torch.from_numpy(self.images.labels).to(self.images.device), []
        network = self.network.backbone if isinstance(self.network, MethodNetwork) else self.network
        batches = progress(
            self.images.read(self._positions), "Attacking BatchNorm's images", total=len(self._positions)
        )
        for index, (rows, pixels) in enumerate(zip(self._positions, batches, strict=True)):
            seed = derive_seed(self.job.seed, "batchnorm", index)
            attacked.append(self.job.options.inputs(network, to_unit(pixels), labels[rows], seed).cpu())
        return attacked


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
        )

    def _path(self, scale: float) -> Path:
        return tuned_path(self.job, self.name, self._digest(scale))
