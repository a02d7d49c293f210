"""The blur family."""

import math

import numpy as np
import torch
from torch import Tensor

from calib_lightning.base import PerSampleRNG
from calib_lightning.corruptions.filters import correlate, enlarge, gaussian, streak, truncate, zoom_window


def gaussian_blur(pixels: Tensor, _: PerSampleRNG, sigma: float) -> Tensor:
    return gaussian(pixels, sigma)


def defocus_blur(pixels: Tensor, _: PerSampleRNG, radius: float, softening: float) -> Tensor:
    """A disc with a softened rim.

    The benchmark softens it on a canvas that ends at the rim from radius 8 up. The mirrored edge then makes the kernel
    sum to a little over 1, so those severities are about 1% brighter. That is kept.
    """
    soft = 1 if radius <= 8 else 2
    half = min(max(8, int(radius)), math.floor(radius) + soft + 1)
    squares = torch.arange(-half, half + 1, device=pixels.device) ** 2
    disc = (squares[:, None] + squares <= radius**2).float()
    kernel = gaussian(disc / disc.sum(), softening, "mirror", soft)
    return correlate(pixels, kernel[None, None], half, half, "mirror")


def motion_blur(pixels: Tensor, rng: PerSampleRNG, radius: int, sigma: float) -> Tensor:
    return streak(pixels, radius, sigma, rng.uniform(-45, 45), (-45, 45))


def zoom_blur(pixels: Tensor, _: PerSampleRNG, stop: float, step: float) -> Tensor:
    """The mean of the image and its zooms. Rounding decides if `stop` is among them, as in the benchmark."""
    factors = np.arange(1, stop, step).tolist()
    height, width = pixels.shape[-2:]
    # As the channels of one image, in channels-last order, the whole batch is resampled by vector instructions.
    planes = pixels.reshape(1, -1, height, width).contiguous(memory_format=torch.channels_last)
    total = planes * 2
    for factor in factors[1:]:
        total += enlarge(planes[..., zoom_window(height, factor), zoom_window(width, factor)], factor, height, width)
    return total.div_(len(factors) + 1).reshape(pixels.shape)


def glass_blur(pixels: Tensor, rng: PerSampleRNG, sigma: float, reach: int, rounds: int) -> Tensor:
    height, width = pixels.shape[-2:]
    sources = None
    for _ in range(rounds):
        moves = glass_sources(rng.integers(2 * reach, 2, height, width) - reach, reach)
        sources = moves if sources is None else sources.gather(1, moves)
    assert sources is not None
    flat = truncate(gaussian(pixels, sigma)).flatten(2)
    return gaussian(flat.gather(2, sources[:, None].expand_as(flat)).view(pixels.shape), sigma)


def glass_sources(offsets: Tensor, reach: int) -> Tensor:
    """Where each pixel's value comes from after one round, [N, H·W], given each pixel's `offsets` [N, 2, H, W].

    The benchmark walks backwards over the pixels, and each copies a neighbour: its "swap" of NumPy views is a copy. A
    neighbour that the walk has passed has already copied another, so copies form chains. Pointer doubling follows
    all chains at once.
    """
    height, width = offsets.shape[-2:]
    places = torch.arange(height * width, device=offsets.device)
    walked = offsets.new_zeros(height, width)
    walked[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = 1
    copied = ((offsets[:, 0] * width).add_(offsets[:, 1]).mul_(walked)).flatten(1).add_(places)
    if reach == 1:  # The offsets are −1 or 0, so no pixel looks back.
        return copied
    chain = torch.maximum(copied, places)
    for _ in range(5):  # Chains of up to 32. A chain goes on with probability under 0.43, so 2 in 10¹² are longer.
        chain = chain.gather(1, chain)
    return copied.gather(1, chain)
