"""The noise corruptions. Each takes float32 pixels [N, C, H, W] in [0, 255], and may overwrite them."""

from functools import lru_cache

import torch
from torch import Tensor

from calib_lightning.base import PerSampleRNG

_QUANTILE_BITS = 12  # Shot noise draws one of 2¹² quantiles of a Poisson distribution.


def gaussian_noise(pixels: Tensor, rng: PerSampleRNG, std: float) -> Tensor:
    """Add noise: x′ = x + N(0, std²), for x in [0, 1]."""
    return pixels.add_(rng.normal(255 * std, *pixels.shape[1:]))


def speckle_noise(pixels: Tensor, rng: PerSampleRNG, std: float) -> Tensor:
    """Add noise in proportion to each value: x′ = x + x · N(0, std²)."""
    return pixels.addcmul_(pixels, rng.normal(std, *pixels.shape[1:]))


def impulse_noise(pixels: Tensor, rng: PerSampleRNG, share: float) -> Tensor:
    """Turn this `share` of the values black or white, each channel of each pixel on its own."""
    draws = rng.uniform(0, 1, *pixels.shape[1:])
    return pixels.masked_fill_(draws < share, 0).masked_fill_(draws < share / 2, 255)


def shot_noise(pixels: Tensor, rng: PerSampleRNG, photons: int) -> Tensor:
    """Draw photon counts: x′ = Poisson(x · photons) / photons, for x in [0, 1].

    There are only 256 rates, so a table of their quantiles does the sampling.
    """
    cells = rng.bits(_QUANTILE_BITS, *pixels.shape[1:]).add_(pixels.int(), alpha=2**_QUANTILE_BITS)
    return _shot_table(photons, pixels.device).index_select(0, cells.flatten()).view(pixels.shape).float()


@lru_cache(maxsize=10)
def _shot_table(photons: int, device: torch.device) -> Tensor:
    """Return the noisy level for each clean level and each quantile, as a flattened uint8 [256, quantiles]."""
    rates = torch.arange(256, dtype=torch.float64)[:, None] * photons / 255
    cumulative = torch.special.gammaincc(torch.arange(1, photons + 1, dtype=torch.float64), rates)  # P(count < k)
    quantiles = (torch.arange(2**_QUANTILE_BITS, dtype=torch.float64) + 0.5) / 2**_QUANTILE_BITS
    counts = torch.searchsorted(cumulative, quantiles.repeat(256, 1))
    return (counts * 255 // photons).flatten().to(device, torch.uint8)
