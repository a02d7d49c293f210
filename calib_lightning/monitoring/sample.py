"""Images that are held in memory to be gone over several times, and measures of how they look."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from calib_lightning.base import UserError, block_slices, derive_seed, progress
from calib_lightning.data import TWIN_THUMBNAIL_SIDE, Images, cluster_linked_pairs, to_bytes, to_unit, twin_clusters
from calib_lightning.evaluation import InferenceSettings, chunk_size, network_inputs
from calib_lightning.metrics import pick_one_per_group
from calib_lightning.predictors import Predictor

# The names of the columns that `measure_appearance` returns.
APPEARANCE = ("brightness", "contrast", "saturation", "fine detail", "medium detail", "fine colour detail")

_MOST_IMAGES = 2000  # In a sample. More would change no decision, and narrow no interval by much.
_MOST_SAMPLE_VALUES = 2**29  # Half a gigabyte, as bytes.
_MOST_BATCH_VALUES = 2**23
_LARGEST_BATCH = 256
_SMALLEST_BATCH = 16
_DETAIL_FLOOR = 1e-3  # A quarter of a grey level. It keeps the logarithms of a flat image finite.


@dataclass(frozen=True)
class Sample:
    """N images that are held in memory, as a predictor takes them, with measures of how they look."""

    appearance: Tensor  # [N, 6], on the CPU
    thumbnails: Tensor  # Grey uint8 [N, S, S], on the CPU, for recognising copies.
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
        """Gather `chunks` of pixels. If the predictor has a frozen backbone, only its features are kept."""
        frozen = predictor.frozen_backbone
        by_chunk = []
        for pixels in chunks:
            inputs = inference.run(frozen, to_unit(pixels)) if frozen else pixels
            by_chunk.append((*_appearance_and_thumbnails(pixels), inputs))
        appearances, thumbnails, inputs = (torch.cat(parts) for parts in zip(*by_chunk, strict=True))
        return cls(appearances, thumbnails, inputs, groups)

    @classmethod
    def read(cls, predictor: Predictor, images: Images, inference: InferenceSettings) -> Self:
        """Read stored images as they are. A frozen backbone's features of them may come from the cache."""
        chunks = images.batches(chunk_size(images))
        frozen = predictor.frozen_backbone
        if frozen is None:
            return cls.of(predictor, chunks, inference, images.groups)
        by_chunk = [_appearance_and_thumbnails(pixels) for pixels in chunks]
        appearances, thumbnails = (torch.cat(parts) for parts in zip(*by_chunk, strict=True))
        return cls(appearances, thumbnails, network_inputs(frozen, images, inference).at_once(), images.groups)

    def independent_rows(self) -> np.ndarray:
        """Return one random row of each group. Copies and near copies, such as a scene's frames, are one group."""
        rows = np.arange(len(self))
        clusterings = [twin_clusters(self.thumbnails.numpy())]
        if self.groups is not None:
            clusterings.append(self.groups)
        links = []  # Each [2, N], from every image to the first of its cluster.
        for clusters in clusterings:
            _, first_rows, cluster_numbers = np.unique(clusters, return_index=True, return_inverse=True)
            links.append(np.stack([rows, first_rows[cluster_numbers]]))
        return pick_one_per_group(cluster_linked_pairs(len(self), np.hstack(links)), derive_seed(0, "monitoring"))


@dataclass(frozen=True)
class ObservedOutputs:
    """What a predictor makes of N images, on the CPU."""

    log_probs: Tensor  # [N, K]
    logits: Tensor  # [M, N, K]
    features: Tensor  # [N, D]

    def select(self, rows: Tensor) -> "ObservedOutputs":
        """Return the outputs for the images in these `rows` alone."""
        return ObservedOutputs(
            *(tensor.index_select(-2, rows) for tensor in (self.log_probs, self.logits, self.features))
        )


@torch.no_grad()
def observe_outputs(predictor: Predictor, inputs: Tensor, inference: InferenceSettings) -> ObservedOutputs:
    """Run the predictor on a sample's `inputs`, and refuse outputs that are not finite."""
    by_batch = []
    for batch in progress(split_into_batches(inputs), "Observing", unit="batch", leave=False):
        outputs, logits, features = predictor.run_members(batch, inference.run, with_features=True)
        assert features is not None
        by_batch.append([tensor.float().cpu() for tensor in (predictor.readout(outputs), logits, features)])
    log_probs, logits, features = (torch.cat(parts, -2) for parts in zip(*by_batch, strict=True))
    if not log_probs.isfinite().all():
        raise UserError("the model gave outputs that are not finite")
    return ObservedOutputs(log_probs, logits, features)


def split_into_batches(inputs: Tensor) -> Iterable[Tensor]:
    """Split a sample's `inputs` into batches of floats.

    Their size depends on no setting, since adaptation's statistics grow batch by batch.
    """
    size = min(_LARGEST_BATCH, max(_SMALLEST_BATCH, _MOST_BATCH_VALUES // inputs[0].numel()))
    return map(to_unit, inputs.split(size))


def sample_size(shape: tuple[int, ...], most: int = _MOST_IMAGES) -> int:
    """Return how many images of this shape to hold: `most`, or fewer if they would take over half a gigabyte."""
    return min(most, _MOST_SAMPLE_VALUES // math.prod(shape))


def random_order(count: int, seed: int = 0) -> np.ndarray:
    """Return a permutation of `count` images. Files often come sorted by class or by day, and a sample must not."""
    return np.random.default_rng(derive_seed(seed, "monitoring")).permutation(count)


def choose_sample_indices(count: int, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Choose the indices, among `count` images of this shape, of those to test for drift and to adapt to."""
    return random_order(count, seed)[: sample_size(shape)]


def measure_appearance(pixels: Tensor) -> Tensor:
    """Measure how pixels [N, C, H, W] in [0, 1] look, in the columns [N, 6] that `APPEARANCE` names.

    Detail is the change between neighbouring pixels, over that in the image at half the size. Photographs agree in this
    ratio far more than in either part of it, so a little blur, noise or compression shows.
    """
    grey = pixels.mean(1, keepdim=True)
    colour = pixels - pixels.roll(1, 1)  # The differences between channels.
    brightness = grey.flatten(1).mean(1)
    contrast = grey.flatten(1).std(1, correction=0)
    saturation = colour.abs().flatten(1).mean(1)
    grey_full, grey_half, grey_quarter = _log_gradients(grey, scales=3)
    colour_full, colour_half = _log_gradients(colour, scales=2)
    details = grey_full - grey_half, grey_half - grey_quarter, colour_full - colour_half
    return torch.stack([brightness, contrast, saturation, *details], 1)


def _log_gradients(pixels: Tensor, scales: int) -> list[Tensor]:
    """Return the log of the mean absolute difference between neighbours [N], at full size, half size, and so on."""
    by_scale = []
    for _ in range(scales):
        total = sum(pixels.diff(dim=axis).abs().sum((1, 2, 3)) for axis in (2, 3))
        by_scale.append(torch.log(total / pixels[0].numel() + _DETAIL_FLOOR))  # type: ignore[arg-type]
        pixels = functional.avg_pool2d(pixels, 2, ceil_mode=True)
    return by_scale


def _appearance_and_thumbnails(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the images' appearance [N, 6] and their grey uint8 thumbnails [N, S, S], on the CPU."""
    appearances = []
    thumbnails = []
    for rows in block_slices(len(pixels), math.prod(pixels.shape[1:])):  # A block stays in the processor's cache.
        block = to_unit(pixels[rows])
        appearances.append(measure_appearance(block).cpu())
        thumbnails.append(to_bytes(functional.adaptive_avg_pool2d(block.mean(1).cpu(), TWIN_THUMBNAIL_SIDE)))
    return torch.cat(appearances), torch.cat(thumbnails)
