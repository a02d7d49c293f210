"""The blur corruptions. Each takes float32 pixels [N, C, H, W] in [0, 255]."""

import math

import numpy as np
import torch
from torch import Tensor

from calib_lightning.base import PerSampleRNG
from calib_lightning.corruptions.filters import (
    blur_along_angle,
    blur_with_gaussian,
    correlate,
    floor_to_levels,
    zoom_and_crop,
    zoom_window,
)


def gaussian_blur(pixels: Tensor, _: PerSampleRNG, sigma: float) -> Tensor:
    return blur_with_gaussian(pixels, sigma)


def defocus_blur(pixels: Tensor, _: PerSampleRNG, radius: float, softening: float) -> Tensor:
    """Blur with a disc of this `radius`, whose rim is softened by a Gaussian of deviation `softening`.

    The benchmark softens it on a canvas that ends at the rim from radius 8 up. The mirrored edge then makes the kernel
    sum to a little over 1, so those severities are about 1% brighter. That is kept.
    """
    softening_radius = 1 if radius <= 8 else 2
    half_side = min(max(8, int(radius)), math.floor(radius) + softening_radius + 1)
    squares = torch.arange(-half_side, half_side + 1, device=pixels.device) ** 2
    disc = (squares[:, None] + squares <= radius**2).float()
    kernel = blur_with_gaussian(disc / disc.sum(), softening, "mirror", softening_radius)
    return correlate(pixels, kernel[None, None], half_side, half_side, "mirror")


def motion_blur(pixels: Tensor, rng: PerSampleRNG, radius: int, sigma: float) -> Tensor:
    """Smear each image along a random direction within 45° of the horizontal."""
    return blur_along_angle(pixels, radius, sigma, rng.uniform(-45, 45), (-45, 45))


def zoom_blur(pixels: Tensor, _: PerSampleRNG, stop: float, step: float) -> Tensor:
    """Average the image and its zooms by factors from 1 to `stop`.

    Rounding decides whether `stop` is among them, as in the benchmark.
    """
    factors = np.arange(1, stop, step).tolist()
    height, width = pixels.shape[-2:]
    # As the channels of one image, in channels-last order, the whole batch is resampled by vector instructions.
    planes = pixels.reshape(1, -1, height, width).contiguous(memory_format=torch.channels_last)
    total = planes * 2  # The image itself, and its zoom by 1.
    for factor in factors[1:]:
        total += zoom_and_crop(
            planes[..., zoom_window(height, factor), zoom_window(width, factor)], factor, height, width
        )
    return total.div_(len(factors) + 1).reshape(pixels.shape)


def glass_blur(pixels: Tensor, rng: PerSampleRNG, sigma: float, reach: int, rounds: int) -> Tensor:
    """Blur, let each pixel copy a random neighbour within `reach` for some `rounds`, and blur again."""
    height, width = pixels.shape[-2:]
    sources = None
    for _ in range(rounds):
        moves = glass_sources(rng.integers(2 * reach, 2, height, width) - reach, reach)
        sources = moves if sources is None else sources.gather(1, moves)
    assert sources is not None
    flat = floor_to_levels(blur_with_gaussian(pixels, sigma)).flatten(2)
    return blur_with_gaussian(flat.gather(2, sources[:, None].expand_as(flat)).view(pixels.shape), sigma)


def glass_sources(offsets: Tensor, reach: int) -> Tensor:
    """Return where each pixel's value comes from after one round, [N, H·W], given the `offsets` [N, 2, H, W].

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
