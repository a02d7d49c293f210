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

_MOVED_AT_ONCE = 2**21  # Pixels.


def draw_moves(count: int, height: int, width: int, flip: bool, shift: int, generator: torch.Generator) -> Tensor:
    """Mirror half of `count` images, and move each by up to `shift` pixels with reflected edges.

    Returns where each pixel comes from, [count, 1, H·W] on the generator's device.
    """
    device = generator.device

    def shifted(length: int) -> Tensor:
        offsets = torch.randint(-shift, shift + 1, (count, 1), generator=generator, device=device)
        places = (torch.arange(length, device=device) + offsets).abs()
        return torch.minimum(places, 2 * (length - 1) - places)

    rows, columns = shifted(height), shifted(width)
    if flip:
        mirrored = torch.rand(count, 1, generator=generator, device=device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    return (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)


def moved(pixels: Tensor, places: Tensor) -> Tensor:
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
        """Over all ranks."""
        return min(len(self.images), self.settings.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        settings, device = self.settings, self.images.device
        shuffle, crop, augment = (derive_seed(self.seed, use, self.epoch) for use in ("shuffle", "crop", "augment"))
        order = torch.randperm(len(self.images), generator=torch.Generator().manual_seed(shuffle))
        order = order[: len(self) * self.batch_size].view(len(self), -1)[:, self._shard]
        batches, labels = order.unbind(), torch.from_numpy(self.images.labels)[order].to(device)
        if settings.min_crop_area is None:
            stream = self.images.read(batches)
        else:
            stream = self.images.stream(batches, RandomCrop(settings.min_crop_area, crop, settings.resize == "squash"))
        moves = self._moves(torch.Generator(device).manual_seed(augment))
        for pixels, batch_labels in zip(stream, labels, strict=True):
            pixels = to_unit(moved(pixels, next(moves)) if settings.flip or settings.shift else pixels)
            yield pixels if self.transform is None else self.transform(pixels), batch_labels

    @property
    def _shard(self) -> slice:
        return distributed.shard(self.batch_size) if self.is_sharded else slice(None)

    def _moves(self, generator: torch.Generator) -> Iterator[Tensor]:
        """This rank's share for each batch. Many are drawn at once, which leaves a step one kernel to launch."""
        (_, height, width), size = self.images.preprocessing.shape, self.batch_size
        batches = max(1, min(len(self), _MOVED_AT_ONCE // (size * height * width)))
        while True:
            places = draw_moves(batches * size, height, width, self.settings.flip, self.settings.shift, generator)
            yield from places.unflatten(0, (batches, size))[:, self._shard]


@dataclass
class OrderedLoader:
    images: Images
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        labels = torch.from_numpy(self.images.labels).to(self.images.device).split(self.batch_size)
        yield from zip(map(to_unit, self.images.batches(self.batch_size)), labels, strict=True)
