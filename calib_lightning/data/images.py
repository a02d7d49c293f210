"""A split's images in batches, from memory or streamed through workers. Both ways give the same bytes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from calib_lightning.base import UserError, derive_seed, describe_value, digest, distributed, progress
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.sources import ArraySource, Source


def to_unit(pixels: Tensor) -> Tensor:
    """Convert uint8 pixels to float32 in [0, 1]. Floats stay as they are."""
    return pixels if pixels.is_floating_point() else pixels.float().div_(255)


def to_bytes(pixels: Tensor) -> Tensor:
    """Round pixels in [0, 1] to the nearest uint8. Bytes stay as they are."""
    return (255 * pixels).round_().clamp_(0, 255).byte() if pixels.is_floating_point() else pixels


def require_pixels(changed: object, pixels: Tensor) -> Tensor:
    """Return what a user's shift or transform made of `pixels` as float32, or refuse it if it is not pixels.

    Noise may overshoot [0, 1] a little, which is allowed. Normalising goes much further.
    """
    if not (isinstance(changed, Tensor) and changed.is_floating_point() and changed.shape[:-2] == pixels.shape[:2]):
        raise UserError(f"for {describe_value(pixels)} it gave {describe_value(changed)}")
    low, high = changed.aminmax()
    if not -0.5 <= low <= high <= 1.5:
        raise UserError(f"it gave values from {low:.3g} to {high:.3g}: clamp them, and leave normalising to the model")
    return changed.as_subclass(Tensor).float()


@dataclass(frozen=True)
class RandomCrop:
    """The settings of one epoch's random resized crops."""

    min_area: float  # The smallest share of the image that a crop keeps.
    seed: int
    squash: bool  # Whether it is cut from the image once that is square, so that it can reach all of it.


@dataclass(frozen=True, eq=False)
class Images:
    """Some rows of a source, and how to read them. Any prefix of a split is a stratified sample of it."""

    source: Source
    rows: np.ndarray  # [N]; they are also the example ids
    preprocessing: Preprocessing
    device: torch.device
    resident_bytes: float  # A set up to this size is decoded once and stays on the device.
    workers: int | None  # None is one less than the cores, up to 8.

    def __len__(self) -> int:
        return len(self.rows)

    def first(self, count: int | None) -> Self:
        """Return the first `count` images, or all of them for None."""
        return self if count is None or count >= len(self) else replace(self, rows=self.rows[:count])

    def among(self, others: "Images") -> Self:
        """Return those of the images that `others`, of the same source, has too."""
        is_kept = np.isin(self.rows, others.rows)
        return self if is_kept.all() else replace(self, rows=self.rows[is_kept])

    def shard(self, unit: int = 1) -> Self:
        """Return this rank's share of the images, in whole multiples of `unit`."""
        rows = self.rows[distributed.shard(len(self), unit)]
        if len(rows) == len(self):
            return self
        if unit not in self._shards:  # Kept, so that its pixels are decoded once.
            self._shards[unit] = replace(self, rows=rows)
        return self._shards[unit]

    @cached_property
    def _shards(self) -> dict[int, Self]:
        """The shards that have been made so far, by their unit."""
        return {}

    @property
    def labels(self) -> np.ndarray:
        return self.source.labels[self.rows]

    @property
    def groups(self) -> np.ndarray | None:
        return None if self.source.groups is None else self.source.groups[self.rows]

    @property
    def independent(self) -> int:
        """The number of independent units: groups if there are any, and otherwise images."""
        return len(self) if self.groups is None else len(set(self.groups))

    @property
    def group_numbers(self) -> np.ndarray | None:
        """The number [N] of each image's group, if they have groups."""
        return None if self.groups is None else np.unique(self.groups, return_inverse=True)[1]

    @property
    def preprocessing_identity(self) -> dict[str, Any]:
        """The fields of the preprocessing that bear on these images' pixels."""
        reduces = self.preprocessing.reduce_jpeg and self.source.has_jpeg
        return replace(self.preprocessing, reduce_jpeg=reduces).stored()

    @cached_property
    def fingerprint(self) -> str:
        """A quick digest of these images, their labels and their preprocessing."""
        return digest(self.source.fingerprint(self.rows), self.rows, self.labels, self.preprocessing_identity)

    @cached_property
    def contents(self) -> np.ndarray:
        """A digest of each image's bytes, int64 [N]. It is empty if the `fingerprint` covers them already."""
        return self.source.contents(self.rows)

    @property
    def _ready_pixels(self) -> np.ndarray | None:
        """The source's own pixels, if they need neither decoding nor resizing."""
        if isinstance(self.source, ArraySource) and self.source.pixels.shape[1:] == self.preprocessing.shape:
            return self.source.pixels
        return None

    @property
    def stays_on_device(self) -> bool:
        """Whether the images are few enough to be decoded once and kept on the device."""
        return len(self) * math.prod(self.preprocessing.shape) <= self.resident_bytes

    @cached_property
    def resident(self) -> Tensor | None:
        """All the pixels, uint8 [N, C, H, W] on the device, if they are few enough."""
        if not self.stays_on_device:
            return None
        if (ready := self._ready_pixels) is not None:
            return torch.from_numpy(ready[self.rows]).to(self.device)
        pixels = torch.empty(len(self), *self.preprocessing.shape, dtype=torch.uint8, device=self.device)
        batches = self._batch_positions(256)
        for batch, decoded in zip(progress(batches, "Reading images", unit="batch"), self.stream(batches), strict=True):
            pixels[batch] = decoded
        return pixels

    def batches(self, size: int) -> Iterator[Tensor]:
        """Yield all the images in order, as uint8 [≤ size, C, H, W] on the device."""
        return self.read(self._batch_positions(size))

    def at_once(self) -> Tensor:
        """Return all the images as one batch."""
        return next(self.batches(len(self)))

    def read(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield the images at each tensor of positions in `batches`, from the device's memory if they are there."""
        resident = self.resident
        ready = self._ready_pixels
        if resident is None and ready is not None and ready.dtype != np.uint8:  # Streaming decodes only bytes.
            return (torch.from_numpy(ready[self.rows[batch.numpy()]]).to(self.device) for batch in batches)
        if resident is None or not batches:
            return self.stream(batches)
        # The positions go to the device in one copy, since each copy waits for it.
        positions = torch.cat(list(batches)).to(self.device).split([len(batch) for batch in batches])
        return (resident.index_select(0, batch) for batch in positions)

    def stream(self, batches: Sequence[Tensor], crop: RandomCrop | None = None) -> Iterator[Tensor]:
        """Decode and yield the images at each tensor of positions, in worker processes if there are many batches."""
        if crop:  # Or each worker would import it again, in every epoch.
            import torchvision  # noqa: F401
        workers = min(8, cpu_count() - 1) if self.workers is None else self.workers
        decoded = self.source.decoded
        key = self.preprocessing.key
        rows = [self.rows[batch.numpy()] for batch in batches]
        is_decoded = crop is None and all(decoded.get(key, row) is not None for batch in rows for row in batch.tolist())
        loader = DataLoader(
            _Decoder(self.source, rows, self.preprocessing, crop),
            batch_size=None,
            num_workers=workers if len(batches) > 4 and not is_decoded else 0,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # Without its own, a loader moves the global one and so changes dropout.
        )
        for pixels, batch_rows in zip(loader, rows, strict=True):
            if isinstance(pixels, UserError):
                raise pixels
            if crop is None and not decoded.is_full and self._ready_pixels is None:
                for row, image in zip(batch_rows.tolist(), pixels.numpy(), strict=True):
                    decoded.keep(key, row, image)
            yield pixels.to(self.device, non_blocking=self.device.type == "cuda")  # Only on CUDA is that safe.

    def _batch_positions(self, size: int) -> Sequence[Tensor]:
        """Return the positions of all the images, in order and in batches of `size`."""
        return torch.arange(len(self)).split(size) if len(self) else ()


@dataclass
class _Decoder(Dataset):
    """A data set whose items are whole decoded batches, for a DataLoader's workers."""

    source: Source
    batches: list[np.ndarray]
    preprocessing: Preprocessing
    crop: RandomCrop | None

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Tensor | UserError:
        try:
            return torch.stack([self._read(row) for row in self.batches[index].tolist()])
        except UserError as error:
            return error  # Raised in a worker, its message would come back inside a traceback.

    def _read(self, row: int) -> Tensor:
        if (crop := self.crop) is None:
            return self.preprocessing.read(self.source, row)
        seed = derive_seed(crop.seed, row)
        return self.preprocessing.read_random_crop(self.source, row, crop.min_area, seed, crop.squash)
