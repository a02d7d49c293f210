"""The noise family. Every corruption takes float32 pixels [N, C, H, W] in [0, 255], and may overwrite them."""

from functools import lru_cache

import torch
from torch import Tensor

from calib_lightning.base import PerSampleRNG

_QUANTILE_BITS = 12


def gaussian_noise(pixels: Tensor, rng: PerSampleRNG, std: float) -> Tensor:
    return pixels.add_(rng.normal(255 * std, *pixels.shape[1:]))


def speckle_noise(pixels: Tensor, rng: PerSampleRNG, std: float) -> Tensor:
    return pixels.addcmul_(pixels, rng.normal(std, *pixels.shape[1:]))


def impulse_noise(pixels: Tensor, rng: PerSampleRNG, share: float) -> Tensor:
    """Each channel of each pixel turns black or white on its own."""
    draws = rng.uniform(0, 1, *pixels.shape[1:])
    return pixels.masked_fill_(draws < share, 0).masked_fill_(draws < share / 2, 255)


def shot_noise(pixels: Tensor, rng: PerSampleRNG, photons: int) -> Tensor:
    """Poisson(pixel · photons) / photons. There are only 256 rates, so a table of their quantiles does the sampling."""
    cells = rng.bits(_QUANTILE_BITS, *pixels.shape[1:]).add_(pixels.int(), alpha=2**_QUANTILE_BITS)
    return _shot_table(photons, pixels.device).index_select(0, cells.flatten()).view(pixels.shape).float()


@lru_cache(maxsize=10)
def _shot_table(photons: int, device: torch.device) -> Tensor:
    rates = torch.arange(256, dtype=torch.float64)[:, None] * photons / 255
    cumulative = torch.special.gammaincc(torch.arange(1, photons + 1, dtype=torch.float64), rates)  # P(count < k)
    quantiles = (torch.arange(2**_QUANTILE_BITS, dtype=torch.float64) + 0.5) / 2**_QUANTILE_BITS
    counts = torch.searchsorted(cumulative, quantiles.repeat(256, 1))
    return (counts * 255 // photons).flatten().to(device, torch.uint8)
