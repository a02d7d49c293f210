"""The weather corruptions, but for frost and spatter, which have files of their own.

Each takes float32 pixels [N, C, H, W] in [0, 255], and may overwrite them.
"""

import torch
from torch import Tensor

from calib_lightning.base import PerSampleRNG
from calib_lightning.corruptions.filters import blur_along_angle, floor_to_levels, luma, zoom_and_crop, zoom_window


def brightness(pixels: Tensor, _: PerSampleRNG, gain: float) -> Tensor:
    """Raise the value of HSV, which scales all channels alike: V′ = min(V + gain, 1)."""
    value = pixels.amax(1, keepdim=True)
    black = value == 0  # It has no hue, and turns grey.
    return pixels.add_(black).mul_((value + 255 * gain).clamp_(max=255).div_(value.add_(black)))


def fog(pixels: Tensor, rng: PerSampleRNG, density: float, decay: float) -> Tensor:
    """Add a fractal haze in [0, 1]: x′ = (x + density · haze) · max x / (max x + density), for x in [0, 1]."""
    height, width = pixels.shape[-2:]
    haze = plasma_fractal(rng, (max(height, width) - 1).bit_length(), decay)[:, None, :height, :width]
    peak = pixels.amax((1, 2, 3), keepdim=True)
    return pixels.add_(haze, alpha=255 * density).mul_(peak / (peak + 255 * density))


def plasma_fractal(rng: PerSampleRNG, levels: int, decay: float) -> Tensor:
    """Return diamond-square height maps that wrap around, [N, 2^levels, 2^levels] in [0, 1].

    The higher the `decay`, the smoother they are.
    """
    corners = torch.zeros(len(rng.ids), 1, 1, device=rng.ids.device)
    for level in range(levels):
        side = 2**level
        roughness = decay ** (-2 * level)
        centres, across, down = rng.uniform(-roughness, roughness, 3, side, side).unbind(1)
        beside = corners + corners.roll(-1, 2)
        below = corners + corners.roll(-1, 1)
        centres += (beside + beside.roll(-1, 1)) / 4
        across += (beside + centres + centres.roll(1, 1)) / 4
        down += (below + centres + centres.roll(1, 2)) / 4
        finer = corners.new_empty(len(corners), 2 * side, 2 * side)
        finer[:, ::2, ::2] = corners
        finer[:, ::2, 1::2] = across
        finer[:, 1::2, ::2] = down
        finer[:, 1::2, 1::2] = centres
        corners = finer
    corners -= corners.amin((1, 2), keepdim=True)
    return corners.div_(corners.amax((1, 2), keepdim=True))


def snow(
    pixels: Tensor,
    rng: PerSampleRNG,
    mean: float,
    std: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    clearness: float,
) -> Tensor:
    """Lay flakes twice over a whitened image. They are enlarged noise above a threshold, streaked as if falling."""
    height, width = pixels.shape[-2:]
    rows, columns = zoom_window(height, zoom), zoom_window(width, zoom)
    noise = rng.normal(std, 1, rows.stop - rows.start, columns.stop - columns.start).add_(mean)
    flakes = floor_to_levels(torch.threshold(zoom_and_crop(noise, zoom, height, width), threshold, 0).mul_(255))
    flakes = floor_to_levels(blur_along_angle(flakes, radius, sigma, rng.uniform(-135, -45), (-135, -45)))
    whitened = torch.maximum(pixels, luma(pixels) * 1.5 + 127.5)
    return whitened.lerp_(pixels, clearness).add_(flakes + flakes.flip(2, 3))
