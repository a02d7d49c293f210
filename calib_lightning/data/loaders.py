"""Batches of (pixels in [0, 1], labels) for a Trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calib_lightning.base import derive_seed, distributed
from calib_lightning.contracts import Transform
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.images import Images, RandomCrop, to_unit

_MOVED_AT_ONCE = 2**21  # Flips and shifts are drawn for about this many pixels at a time.


def draw_moves(count: int, height: int, width: int, flip: bool, shift: int, generator: torch.Generator) -> Tensor:
    """Draw flips and shifts: mirror half of `count` images, and move each by up to `shift` with reflected edges.

    The result says where each pixel comes from: [count, 1, H·W] on the generator's device.
    """
    device = generator.device

    def shifted(length: int) -> Tensor:
        """Return the place that each place along one axis is read from, [count, length]."""
        offsets = torch.randint(-shift, shift + 1, (count, 1), generator=generator, device=device)
        places = (torch.arange(length, device=device) + offsets).abs()
        return torch.minimum(places, 2 * (length - 1) - places)

    rows = shifted(height)
    columns = shifted(width)
    if flip:
        mirrored = torch.rand(count, 1, generator=generator, device=device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    return (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)


def apply_moves(pixels: Tensor, places: Tensor) -> Tensor:
    """Return `pixels` [N, C, H, W] with each one read from its place in `places` [N, 1, H·W]."""
    flat = pixels.flatten(2)
    return flat.gather(2, places.expand_as(flat)).view_as(pixels)


@dataclass
class TrainingLoader:
    """Shuffled, augmented batches that depend on the seed and on `epoch` alone, so a resumed run sees the same ones.

    A last short batch is left out: its noisy step would come just before the epoch's snapshot. Each rank gets
    its share of every batch, so the steps are the same with any number of them.
    """

    images: Images
    settings: DataSettings
    seed: int
    epoch: int = 0
    transform: Transform | None = None  # It draws on the global generators, which are seeded for each epoch.
    is_sharded: bool = True  # If not, every rank gets the whole of each batch.

    def __len__(self) -> int:
        return max(1, len(self.images) // self.settings.batch_size)

    @property
    def batch_size(self) -> int:
        """The size of a batch over all ranks together."""
        return min(len(self.images), self.settings.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        settings = self.settings
        device = self.images.device
        shuffle_seed = derive_seed(self.seed, "shuffle", self.epoch)
        crop_seed = derive_seed(self.seed, "crop", self.epoch)
        augment_seed = derive_seed(self.seed, "augment", self.epoch)
        order = torch.randperm(len(self.images), generator=torch.Generator().manual_seed(shuffle_seed))
        order = order[: len(self) * self.batch_size].view(len(self), -1)[:, self._shard]  # [steps, this rank's share]
        batches = order.unbind()
        labels = torch.from_numpy(self.images.labels)[order].to(device)
        if settings.min_crop_area is None:
            stream = self.images.read(batches)
        else:
            random_crop = RandomCrop(settings.min_crop_area, crop_seed, squash=settings.resize == "squash")
            stream = self.images.stream(batches, random_crop)
        moves = self._moves(torch.Generator(device).manual_seed(augment_seed))
        for pixels, batch_labels in zip(stream, labels, strict=True):
            if settings.flip or settings.shift:
                pixels = apply_moves(pixels, next(moves))
            pixels = to_unit(pixels)
            if self.transform is not None:
                pixels = self.transform(pixels)
            yield pixels, batch_labels

    @property
    def _shard(self) -> slice:
        """This rank's share of a batch."""
        return distributed.shard(self.batch_size) if self.is_sharded else slice(None)

    def _moves(self, generator: torch.Generator) -> Iterator[Tensor]:
        """Yield this rank's flips and shifts for each batch.

        Those of many batches are drawn at once, which leaves a step only one kernel to launch.
        """
        _, height, width = self.images.preprocessing.shape
        size = self.batch_size
        batches = max(1, min(len(self), _MOVED_AT_ONCE // (size * height * width)))
        while True:
            places = draw_moves(batches * size, height, width, self.settings.flip, self.settings.shift, generator)
            yield from places.unflatten(0, (batches, size))[:, self._shard]


@dataclass
class OrderedLoader:
    """Batches of all the images, in order and with no augmentation."""

    images: Images
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        labels = torch.from_numpy(self.images.labels).to(self.images.device).split(self.batch_size)
        yield from zip(map(to_unit, self.images.batches(self.batch_size)), labels, strict=True)
