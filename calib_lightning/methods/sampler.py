"""From a Gaussian over weights to a predictor: fixed, seeded members, each with BatchNorm statistics of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, derive_seed, digest, progress, seeded
from calib_lightning.data import Images, TrainingLoader, to_unit
from calib_lightning.methods.fitted import FittedPredictor, predict_validation, tuned_cache_path, validation_nll
from calib_lightning.models import MethodNetwork
from calib_lightning.posteriors import LowRankGaussian, refresh_batchnorm
from calib_lightning.predictors import Offloader, PosteriorDraws, Predictor
from calib_lightning.runs import PredictorInfo, load_checkpoint, save_checkpoint
from calib_lightning.training import Job, mixup

# The bounds of the search for a scale.
_SMALLEST_SCALE = 2.0**-7
_LARGEST_SCALE = 2.0**6


@dataclass(frozen=True)
class BatchNormImages:
    """The images from which members get their BatchNorm statistics.

    Every member gets the same batches, which are no smaller than the training's.
    """

    job: Job
    images: Images
    network: nn.Module  # After adversarial training the statistics must be those of images attacked on this.
    frozen: list[str]  # The layers whose statistics did not move in training.
    augment: bool

    def refresh(self, member: nn.Module) -> dict[str, Tensor]:
        """Recompute the member's BatchNorm statistics on these images, and return them."""
        with self.job.inference.autocast(self.images.device):
            return refresh_batchnorm(member, self._pixels(), self.frozen)

    def _pixels(self) -> Iterator[Tensor]:
        if self.job.options.pgd_budget:
            yield from (pixels.to(self.images.device) for pixels in self._attacked_pixels)
        else:
            yield from (pixels for pixels, _ in self._batches())

    def _batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        has_pixels = self.job.network.frozen_backbone is None
        return self._augmented_batches() if self.augment and has_pixels else self._plain_batches()

    @property
    def _batch_count(self) -> int:
        return max(1, len(self.images) // self.job.data.batch_size)

    def _plain_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        positions = torch.arange(len(self.images)).tensor_split(self._batch_count)
        labels = torch.from_numpy(self.images.labels).to(self.images.device)
        return zip(map(to_unit, self.images.read(positions)), (labels[rows] for rows in positions), strict=True)

    def _augmented_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the batches with the training's augmentation, which is seeded to be the same at every call."""
        options = self.job.options
        seed = derive_seed(self.job.seed, "batchnorm augmentation")
        transform = options.make_transform(self.job.example_inputs())
        for index, (pixels, labels) in enumerate(TrainingLoader(self.images, self.job.data, seed, is_sharded=False)):
            # The user's transform runs outside autocast, as it does in training.
            with seeded(derive_seed(seed, index)), torch.autocast(pixels.device.type, enabled=False):
                views = options.views(pixels if transform is None else transform(pixels))
                if options.mixup_alpha:
                    views = mixup(views, labels, options.mixup_alpha)[0]
            yield views.flatten(0, 1), labels

    @cached_property
    def _attacked_pixels(self) -> list[Tensor]:
        """The batches, attacked once for all members and kept in main memory."""
        network = self.network.backbone if isinstance(self.network, MethodNetwork) else self.network
        batches = progress(self._batches(), "Attacking BatchNorm's images", total=self._batch_count)
        return [
            self.job.options.attacked(network, pixels, labels, derive_seed(self.job.seed, "batchnorm", index)).cpu()
            for index, (pixels, labels) in enumerate(batches)
        ]


def search_scale(nll: Callable[[float], float], start: float) -> float:
    """Double the scale while `nll` falls or, if the first doubling does not help, halve it while it falls."""
    best_scale = start
    best_nll = nll(start)
    for factor in (2, 0.5):
        while _SMALLEST_SCALE <= best_scale * factor <= _LARGEST_SCALE:
            candidate_nll = nll(best_scale * factor)
            if not candidate_nll < best_nll:  # Also if it is NaN.
                break
            best_scale *= factor
            best_nll = candidate_nll
        if best_scale != start:
            break
    return best_scale


@dataclass(frozen=True)
class PosteriorSampler:
    """The source of one predictor's members. Member i has the same noise at every scale, so scales compare fairly."""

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

    def at(self, scale: float, warnings: tuple[str, ...] = ()) -> FittedPredictor:
        """Draw the predictor at this scale of the posterior's covariance."""
        predictor, validation = self._draw(scale)
        if not validation.isfinite().all():
            raise UserError(f"{self.name}'s members overflow at scale {scale:g}: lower method.scale")
        metadata = {"members": self.members, "observations": self.posterior.count, "scale": scale}
        redraw = cache(lambda: replace(self, stream="fresh").at(scale).predictor) if self.members > 1 else None
        info = PredictorInfo(self.name, self._digest(scale), metadata, list(warnings))
        return FittedPredictor(replace(info, training_seconds=self.training_seconds), predictor, validation, redraw)

    def tuned(self, start: float) -> FittedPredictor:
        """Draw the predictor at the scale with the lowest validation NLL, searching from the scale `start`."""

        def nll(scale: float) -> float:
            path = self._cache_path(scale)
            log_probs = load_checkpoint(path)["validation"] if path.exists() else self._draw(scale)[1]
            return validation_nll(self.job, log_probs)

        scale = search_scale(nll, start)
        if scale in (_SMALLEST_SCALE, _LARGEST_SCALE):
            return self.at(scale, warnings=(f"the search for a scale ended at its bound of {scale:g}",))
        return self.at(scale)

    def _draw(self, scale: float) -> tuple[Predictor, Tensor]:
        """Return the predictor and its validation log-probabilities. Those and the BatchNorm statistics are cached."""
        path = self._cache_path(scale)
        stored = load_checkpoint(path) if path.exists() else None
        seeds = [derive_seed(self.job.seed, self.stream, index) for index in range(self.members)]
        members = PosteriorDraws(self.network, self.posterior, scale, self.diagonal_scale, seeds).members(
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
        """Return the digest of everything that the members at this scale depend on."""
        augmentation = ["augmented"] if self.batchnorm.augment else []
        return digest(
            self.origin,
            self.name,
            self.members,
            float(scale),
            self.diagonal_scale,
            len(self.batchnorm.images),
            self.stream,
            *self.batchnorm.frozen,
            *augmentation,
        )

    def _cache_path(self, scale: float) -> Path:
        return tuned_cache_path(self.job, self.name, self._digest(scale))
