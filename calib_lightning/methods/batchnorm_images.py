"""The training images from which averaged or drawn weights get their BatchNorm statistics."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from calib_lightning.base.hashing import derive_seed
from calib_lightning.base.seeding import seeded
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.loaders import TrainingLoader
from calib_lightning.models.method_network import MethodNetwork
from calib_lightning.posteriors.batchnorm import refresh_batchnorm
from calib_lightning.runtime.console import progress
from calib_lightning.training.augmentation import mixup
from calib_lightning.training.classifier import Batch
from calib_lightning.training.job import Job


@dataclass(frozen=True)
class BatchNormImages:
    """Every member gets the same batches, which are no smaller than the training's."""

    job: Job
    images: Images
    network: nn.Module  # After adversarial training the statistics must be those of images attacked on this.
    frozen: list[str]  # The layers whose statistics did not move in training.
    augment: bool

    def refresh(self, member: nn.Module) -> dict[str, Tensor]:
        with self.job.inference.autocast(self.images.device):
            return refresh_batchnorm(member, self._pixels(), self.frozen)

    def _pixels(self) -> Iterator[Tensor]:
        if self.job.options.pgd_budget:
            yield from (pixels.to(self.images.device) for pixels in self._attacked)
        else:
            yield from (pixels for pixels, _ in self._batches())

    def _batches(self) -> Iterator[Batch]:
        has_pixels = self.job.network.frozen_backbone is None
        return self._augmented() if self.augment and has_pixels else self._plain()

    @property
    def _count(self) -> int:
        return max(1, len(self.images) // self.job.data.batch_size)

    def _plain(self) -> Iterator[Batch]:
        positions = torch.arange(len(self.images)).tensor_split(self._count)
        labels = torch.from_numpy(self.images.labels).to(self.images.device)
        return zip(map(to_unit, self.images.read(positions)), (labels[rows] for rows in positions), strict=True)

    def _augmented(self) -> Iterator[Batch]:
        options, seed = self.job.options, derive_seed(self.job.seed, "batchnorm augmentation")
        transform = options.make_transform(self.job.example_inputs())
        for index, (pixels, labels) in enumerate(TrainingLoader(self.images, self.job.data, seed, is_sharded=False)):
            # The user's transform runs outside autocast, as it does in training.
            with seeded(derive_seed(seed, index)), torch.autocast(pixels.device.type, enabled=False):
                views = options.views(pixels if transform is None else transform(pixels))
                if options.mixup_alpha:
                    views = mixup(views, labels, options.mixup_alpha)[0]
            yield views.flatten(0, 1), labels

    @cached_property
    def _attacked(self) -> list[Tensor]:
        network = self.network.backbone if isinstance(self.network, MethodNetwork) else self.network
        batches = progress(self._batches(), "Attacking BatchNorm's images", total=self._count)
        return [
            self.job.options.attacked(network, pixels, labels, derive_seed(self.job.seed, "batchnorm", index)).cpu()
            for index, (pixels, labels) in enumerate(batches)
        ]
