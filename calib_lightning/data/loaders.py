"""Batches of (pixels in [0, 1], labels) for a Trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from calib_lightning import _ranks
from calib_lightning._hashing import derive_seed
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.images import Images, to_unit


def flip_and_shift(
    pixels: Tensor, flip: bool, shift: int, generator: torch.Generator, whole_batch: int | None = None
) -> Tensor:
    """Mirror half of the images [N, C, H, W], and move each by up to `shift` pixels with reflected edges.

    It is one gather on the images' device, where `generator` must be too. If they are this rank's share of a
    `whole_batch`, each gets the move that it would get in that.
    """
    _, _, height, width = pixels.shape
    count, device = whole_batch or len(pixels), pixels.device

    def shifted(length: int) -> Tensor:
        offsets = torch.randint(-shift, shift + 1, (count, 1), generator=generator, device=device)
        places = (torch.arange(length, device=device) + offsets).abs()
        return torch.minimum(places, 2 * (length - 1) - places)

    rows, columns = shifted(height), shifted(width)
    if flip:
        mirrored = torch.rand(count, 1, generator=generator, device=device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    places = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    places, flat = places[_ranks.share(count)] if whole_batch else places, pixels.flatten(2)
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
        order = order[: len(self) * self.batch_size].view(len(self), -1)[:, _ranks.share(self.batch_size)]
        batches, labels = order.unbind(), torch.from_numpy(self.images.labels)[order].to(device)
        if settings.min_crop_area is None:
            stream = self.images.read(batches)
        else:
            stream = self.images.stream(batches, settings.min_crop_area, crop)
        generator = torch.Generator(device).manual_seed(augment)
        for pixels, batch_labels in zip(stream, labels, strict=True):
            if settings.flip or settings.shift:
                pixels = flip_and_shift(pixels, settings.flip, settings.shift, generator, self.batch_size)
            yield to_unit(pixels), batch_labels


@dataclass
class OrderedLoader:
    images: Images
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        labels = torch.from_numpy(self.images.labels).to(self.images.device).split(self.batch_size)
        yield from zip(map(to_unit, self.images.batches(self.batch_size)), labels, strict=True)
