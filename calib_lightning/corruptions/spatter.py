"""Spatter: drops of water at severities 1 to 3, and of mud at 4 and 5."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from calib_lightning.base import PerSampleRNG
from calib_lightning.corruptions.filters import blur_with_gaussian, match_channels

_WATER_RGB = (175, 238, 238)
_MUD_RGB = (63, 42, 20)
_FARTHEST = 20  # Pixels from a drop's rim beyond which its shading no longer changes.
# Kernels of 3 × 3.
_SOBEL = [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]
_EMBOSS = [[-2, -1, 0], [-1, 1, 1], [0, 1, 2]]
_BOX = [[1, 1, 1]] * 3


def spatter(pixels: Tensor, rng: PerSampleRNG, muddy: bool, *constants: float) -> Tensor:
    """Spatter the images with mud or with water. `constants` are the further arguments of that one's function."""
    return mud(pixels, rng, *constants) if muddy else water(pixels, rng, *constants)


def water(
    pixels: Tensor, rng: PerSampleRNG, mean: float, std: float, sigma: float, threshold: float, shine: float
) -> Tensor:
    """Add glinting drops of water, which are shaded by embossing the distance to their rims."""
    # The benchmark's cast to uint8 wraps around where a drop is deeper than 1.
    liquid = (_liquid(pixels, rng, mean, std, sigma, threshold) * 255).floor() % 256
    depth = (_correlate_3x3(distance_to(canny(liquid, 50, 150)), _BOX) / 9 + 1e-4).floor()
    shading = (_correlate_3x3(_correlate_3x3(equalise(depth), _EMBOSS).clamp(0, 255), _BOX) / 9).round()
    glint = liquid * shading
    return pixels + glint * (shine / glint.amax((2, 3), keepdim=True).clamp(min=1)) * _colour(_WATER_RGB, pixels)


def mud(
    pixels: Tensor, rng: PerSampleRNG, mean: float, std: float, sigma: float, threshold: float, blur: float
) -> Tensor:
    """Cover the images with drops of mud, whose rims are softened by `blur`."""
    cover = blur_with_gaussian((_liquid(pixels, rng, mean, std, sigma, threshold) > 0).float(), blur)
    return pixels.lerp_(_colour(_MUD_RGB, pixels), torch.threshold(cover, 0.8, 0))


def _liquid(pixels: Tensor, rng: PerSampleRNG, mean: float, std: float, sigma: float, threshold: float) -> Tensor:
    """Return the depth of liquid [N, 1, H, W]: blurred Gaussian noise where it is above `threshold`, and else 0."""
    return torch.threshold(blur_with_gaussian(rng.normal(std, 1, *pixels.shape[-2:]), sigma) + mean, threshold, 0)


def _colour(rgb: tuple[int, int, int], pixels: Tensor) -> Tensor:
    """Return the colour as [1, C, 1, 1], which is grey if the `pixels` are."""
    return match_channels(pixels.new_tensor(rgb).view(1, 3, 1, 1), pixels)


def _neighbours(planes: Tensor, mode: str) -> dict[tuple[int, int], Tensor]:
    """Return the planes as seen from each offset (down, across) of a 3 × 3 window. `mode` pads their edges."""
    height, width = planes.shape[-2:]
    padded = functional.pad(planes, (1, 1, 1, 1), mode=mode)
    return {(y - 1, x - 1): padded[..., y : y + height, x : x + width] for y in range(3) for x in range(3)}


def _correlate_3x3(planes: Tensor, kernel: list[list[int]], mode: str = "reflect") -> Tensor:
    # Not conv2d: a GPU may run that in TF32, and these sums are compared and rounded as whole numbers.
    total = torch.zeros_like(planes)
    for (y, x), shifted in _neighbours(planes, mode).items():
        total.add_(shifted, alpha=kernel[y + 1][x + 1])
    return total


def canny(planes: Tensor, low: float, high: float) -> Tensor:
    """Return the Canny edges of [N, 1, H, W] as OpenCV finds them.

    They are the ridges of the L1 Sobel gradient that are above `low`, and that join one above `high`.
    """
    across = _correlate_3x3(planes, _SOBEL, "replicate")
    down = _correlate_3x3(planes.mT, _SOBEL, "replicate").mT
    strength = across.abs() + down.abs()
    # Non-maximum suppression: a ridge is stronger than its two neighbours along the gradient.
    near = _neighbours(strength, "constant")
    diagonal = torch.where(across * down < 0, near[-1, 1].maximum(near[1, -1]), near[-1, -1].maximum(near[1, 1]))
    ridge = strength > diagonal
    for along, other, (y, x) in ((across, down, (0, 1)), (down, across, (1, 0))):
        straight = other.abs() < math.tan(math.pi / 8) * along.abs()
        ridge = torch.where(straight, (strength > near[-y, -x]) & (strength >= near[y, x]), ridge)
    # Hysteresis: strong edges grow along the weak ones that they touch.
    weak = ridge & (strength > low)
    edges = ridge & (strength > high)
    while True:
        grown = torch.zeros_like(edges)
        for shifted in _neighbours(edges, "constant").values():
            grown |= shifted
        grown &= weak
        if torch.equal(grown, edges):
            return edges
        edges = grown


def distance_to(marked: Tensor) -> Tensor:
    """Return the Euclidean distance to the nearest marked pixel, up to `_FARTHEST`, found one axis at a time."""
    squares = torch.where(marked, 0, _FARTHEST**2).short()
    for axis in (2, 3):
        before = squares.clone()
        length = squares.shape[axis]
        for step in range(1, min(_FARTHEST, length)):
            for here, there in ((0, step), (step, 0)):
                squares.narrow(axis, here, length - step).clamp_(
                    max=before.narrow(axis, there, length - step) + step**2
                )
    return squares.float().sqrt()


def equalise(levels: Tensor) -> Tensor:
    """Equalise the histogram of each plane of whole numbers, as OpenCV does: the lowest level becomes 0."""
    flat = levels.flatten(1).long()
    counts = levels.new_zeros(len(flat), _FARTHEST + 1).scatter_add_(1, flat, torch.ones_like(levels).flatten(1))
    lowest = counts.gather(1, flat.amin(1, keepdim=True))
    table = ((counts.cumsum(1) - lowest) * 255 / (flat.shape[1] - lowest).clamp(min=1)).round()
    return table.gather(1, flat).view_as(levels)
