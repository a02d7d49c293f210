"""Images that are held in memory to be gone over several times, and measures of how they look."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import adaptive_avg_pool2d

from calib_lightning.base import UserError, derive_seed, progress
from calib_lightning.data import SIDE, Images, linked, to_bytes, to_unit, twin_clusters
from calib_lightning.evaluation import InferenceSettings, chunk_size, inputs_for
from calib_lightning.metrics import one_of_each
from calib_lightning.predictors import Predictor

APPEARANCE = ("brightness", "contrast", "saturation", "fine detail", "medium detail", "fine colour detail")
_FLOOR = 1e-3  # A quarter of a grey level. It keeps the logarithms of a flat image finite.

SAMPLE_SIZE = 2000  # More images would change no decision, and narrow no interval by much.
_SAMPLE_VALUES, _BATCH_VALUES, _BATCH = 2**29, 2**23, 256


def appearance(pixels: Tensor) -> Tensor:
    """Pixels [N, C, H, W] in [0, 1] → [N, 6].

    Detail is the change between neighbouring pixels, over that in the image at half the size. Photographs agree in this
    ratio far more than in either part of it, so a little blur, noise or compression shows.
    """
    grey, colour = pixels.mean(1, keepdim=True), pixels - pixels.roll(1, 1)
    sizes, colours = _changes(grey, 3), _changes(colour, 2)
    contrast, saturation = grey.flatten(1).std(1, correction=0), colour.abs().flatten(1).mean(1)
    details = sizes[0] - sizes[1], sizes[1] - sizes[2], colours[0] - colours[1]
    return torch.stack([grey.flatten(1).mean(1), contrast, saturation, *details], 1)


def _changes(pixels: Tensor, sizes: int) -> list[Tensor]:
    """The log of the mean absolute difference between neighbours, [N], at the full size and each half of the last."""
    found = []
    for _ in range(sizes):
        total = sum(pixels.diff(dim=axis).abs().sum((1, 2, 3)) for axis in (2, 3))
        found.append(torch.log(total / pixels[0].numel() + _FLOOR))  # type: ignore[arg-type]
        pixels = functional.avg_pool2d(pixels, 2, ceil_mode=True)
    return found


def sample_size(shape: tuple[int, ...], most: int = SAMPLE_SIZE) -> int:
    """How many images of this shape to hold: at most half a gigabyte of them."""
    return min(most, _SAMPLE_VALUES // math.prod(shape))


def random_order(count: int, seed: int = 0) -> np.ndarray:
    """Files often come sorted by class or by day, and a sample must not."""
    return np.random.default_rng(derive_seed(seed, "monitoring")).permutation(count)


def random_sample(count: int, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """The places, among `count` images of this shape, of those that drift is tested on and adaptation goes by."""
    return random_order(count, seed)[: sample_size(shape)]


@dataclass(frozen=True)
class Sample:
    appearance: Tensor  # [N, 6], on the CPU
    thumbnails: Tensor  # Grey uint8 [N, S, S], on the CPU, for telling copies.
    inputs: Tensor  # Pixels [N, C, H, W], as bytes or floats, or a frozen backbone's features [N, D].
    groups: np.ndarray | None = None  # [N] names, such as patients'.

    def __len__(self) -> int:
        return len(self.inputs)

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        predictor: Predictor,
        chunks: Iterable[Tensor],
        inference: InferenceSettings,
        groups: np.ndarray | None = None,
    ) -> Self:
        frozen, parts = predictor.frozen_backbone, []
        for pixels in chunks:
            inputs = inference.run(frozen, to_unit(pixels)) if frozen else pixels
            parts.append((*_appearance_and_thumbnails(pixels), inputs))
        looks, thumbnails, inputs = map(torch.cat, zip(*parts, strict=True))
        return cls(looks, thumbnails, inputs, groups)

    @classmethod
    def read(cls, predictor: Predictor, images: Images, inference: InferenceSettings) -> Self:
        """Reads stored images as they are, whose features may be in the cache."""
        chunks = images.batches(chunk_size(images))
        if (frozen := predictor.frozen_backbone) is None:
            return cls.of(predictor, chunks, inference, images.groups)
        looks, thumbnails = map(torch.cat, zip(*map(_appearance_and_thumbnails, chunks), strict=True))
        return cls(looks, thumbnails, inputs_for(frozen, images, inference).at_once(), images.groups)

    def independent_rows(self) -> np.ndarray:
        """Returns one random image of each group. Copies and near copies, such as a scene's frames, are one group."""
        rows = np.arange(len(self))
        clusterings = [twin_clusters(self.thumbnails.numpy()), *([] if self.groups is None else [self.groups])]
        leaders = []
        for clusters in clusterings:
            _, first_rows, codes = np.unique(clusters, return_index=True, return_inverse=True)
            leaders.append(np.stack([rows, first_rows[codes]]))
        return one_of_each(linked(len(self), np.hstack(leaders)), derive_seed(0, "monitoring"))


def _appearance_and_thumbnails(pixels: Tensor) -> tuple[Tensor, Tensor]:
    pixels = to_unit(pixels)
    return appearance(pixels).cpu(), to_bytes(adaptive_avg_pool2d(pixels.mean(1).cpu(), SIDE))


@dataclass(frozen=True)
class Observed:
    """What a predictor makes of N images, on the CPU."""

    log_probs: Tensor  # [N, K]
    logits: Tensor  # [M, N, K]
    features: Tensor  # [N, D]


def in_batches(inputs: Tensor) -> Iterable[Tensor]:
    """Of a size that depends on no setting, since adaptation's statistics grow batch by batch."""
    return map(to_unit, inputs.split(min(_BATCH, max(16, _BATCH_VALUES // inputs[0].numel()))))


@torch.no_grad()
def observe(predictor: Predictor, inputs: Tensor, inference: InferenceSettings) -> Observed:
    parts = []
    for batch in progress(in_batches(inputs), "Observing", unit="batch", leave=False):
        outputs, logits, features = predictor.run_members(batch, inference.run, with_features=True)
        assert features is not None
        parts.append([each.float().cpu() for each in (predictor.readout(outputs), logits, features)])
    log_probs, logits, features = (torch.cat(each, -2) for each in zip(*parts, strict=True))
    if not log_probs.isfinite().all():
        raise UserError("the model gave outputs that are not finite")
    return Observed(log_probs, logits, features)
