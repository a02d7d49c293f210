"""Linear filters over images [N, C, H, W], with the edge rules of the libraries that the benchmark was made with."""

import math
from functools import lru_cache
from typing import Literal

import scipy
import torch
from torch import Tensor
from torch.nn import functional

Edge = Literal["nearest", "mirror", "reflect"]  # As in SciPy: a a | a b c;  c b | a b c;  b a | a b c.
_BAND = 32  # On a CPU, a large image is blurred this many rows or columns at a time.


def floor_to_levels(pixels: Tensor) -> Tensor:
    """Clip to [0, 255] and round down, in place. The margin keeps a flat 200 that float32 made 199.9999 at 200."""
    return pixels.add_(1e-3).clamp_(0, 255).floor_()


def luma(pixels: Tensor) -> Tensor:
    """Return the grey level [N, 1, H, W] of pixels [N, 1 or 3, H, W], by the weights of ITU-R BT.601."""
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.split(1, dim=1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def match_channels(colours: Tensor, pixels: Tensor) -> Tensor:
    """Return RGB `colours` with as many channels as `pixels`, which means in grey for one channel."""
    return luma(colours) if pixels.shape[1] == 1 else colours


def _fold(places: Tensor, length: int, edge: Edge) -> Tensor:
    """Return the pixel of an axis that stands in for each place, however far outside the image that is."""
    if edge == "nearest":
        return places.clamp(0, length - 1)
    if edge == "mirror":
        period = 2 * length - 2
        places = places % period
        return torch.minimum(places, period - places)
    period = 2 * length
    places = places % period
    return torch.minimum(places, period - places - 1)


@lru_cache(maxsize=32)
def _gaussian_matrix(length: int, sigma: float, radius: int, edge: Edge, device: torch.device) -> Tensor:
    """Return the matrix [length, length] that blurs one axis, with the edge rule folded into it."""
    offsets = torch.arange(-radius, radius + 1)
    weights = (-0.5 * (offsets.double() / sigma) ** 2).softmax(0)
    columns = _fold(torch.arange(length)[:, None] + offsets, length, edge)
    matrix = torch.zeros(length, length).double().scatter_add_(1, columns, weights.expand(length, -1))
    return matrix.where(matrix > 1e-12, 0).float().to(device)  # Denormal weights would slow the products tenfold.


def blur_with_gaussian(pixels: Tensor, sigma: float, edge: Edge = "nearest", radius: int | None = None) -> Tensor:
    """Blur with a Gaussian, as a matrix product for each axis. By default the kernel reaches 4σ, as SciPy's does."""
    radius = int(4 * sigma + 0.5) if radius is None else radius
    if radius == 0:
        return pixels.clone()
    rows, columns = (_gaussian_matrix(length, sigma, radius, edge, pixels.device) for length in pixels.shape[-2:])
    if not pixels.is_cpu or min(pixels.shape[-2:]) < 2 * (_BAND + 2 * radius):
        return rows @ (pixels @ columns.T)
    pixels = torch.cat([pixels[..., near] @ columns[band, near].T for band, near in _bands(len(columns), radius)], -1)
    return torch.cat([rows[band, near] @ pixels[..., near, :] for band, near in _bands(len(rows), radius)], -2)


def _bands(length: int, radius: int) -> list[tuple[slice, slice]]:
    """Return runs of pixels along an axis, each with the pixels that it is blurred from. Other weights are zero."""
    return [
        (slice(start, start + _BAND), slice(max(0, start - radius), start + _BAND + radius))
        for start in range(0, length, _BAND)
    ]


def correlate(pixels: Tensor, kernels: Tensor, top: int, left: int, edge: Edge) -> Tensor:
    """Cross-correlate the images with `kernels` [N or 1, 1, h, w], by FFT.

    out[y, x] = Σᵢⱼ kernels[i, j] · pixels[y + i − top, x + j − left]
    """
    height, width = pixels.shape[-2:]
    kernel_height, kernel_width = kernels.shape[-2:]
    size = [
        scipy.fft.next_fast_len(height + kernel_height - 1, real=True),
        scipy.fft.next_fast_len(width + kernel_width - 1, real=True),
    ]
    rows = _fold(torch.arange(size[0], device=pixels.device) - top, height, edge)
    columns = _fold(torch.arange(size[1], device=pixels.device) - left, width, edge)
    places = (rows[:, None] * width + columns).flatten().expand(*pixels.shape[:2], -1)
    padded = pixels.flatten(2).gather(2, places).unflatten(2, size)
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(kernels, size).conj())
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def blur_along_angle(pixels: Tensor, radius: int, sigma: float, degrees: Tensor, span: tuple[int, int]) -> Tensor:
    """Apply ImageMagick's motion blur: half a Gaussian of 2·radius + 1 taps along each image's angle.

    The angles, `degrees` [N], lie within `span`.
    """
    taps = min(2 * radius + 1, math.ceil(4.5 * sigma))  # The rest could add a hundredth of a grey level.
    steps = torch.arange(taps, device=pixels.device)
    weights = (-0.5 * (steps / sigma) ** 2).softmax(0)

    def offsets(degrees: Tensor, steps: Tensor) -> Tensor:
        """Return the whole pixels (down, across) that each step takes at each angle, [2, angles, steps]."""
        radians = degrees.deg2rad()[:, None]
        return (torch.stack([radians.sin(), radians.cos()]) * steps - 0.5).ceil().long()

    # The kernels' extent comes from the span, not from the angles drawn, so it is the same in every batch.
    reach = offsets(torch.arange(span[0], span[1] + 1.0), torch.tensor([0, taps - 1])).flatten(1)
    top, left = (-reach.amin(1)).tolist()
    height, width = (reach.amax(1) - reach.amin(1) + 1).tolist()
    down, across = offsets(degrees, steps)
    kernels = pixels.new_zeros(len(pixels), height * width)
    kernels.scatter_add_(1, (down + top) * width + across + left, weights.expand(len(pixels), -1))
    return correlate(pixels, kernels.view(-1, 1, height, width), top, left, "nearest")


def zoom_window(length: int, factor: float) -> slice:
    """Return the middle part of an axis that a zoom by `factor` shows."""
    kept = math.ceil(length / factor)
    return slice((length - kept) // 2, (length - kept) // 2 + kept)


def zoom_and_crop(window: Tensor, factor: float, height: int, width: int) -> Tensor:
    """Zoom `window` as SciPy does at order 1, and keep the middle `height` × `width`."""
    size = [round(length * factor) for length in window.shape[-2:]]
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    enlarged = functional.interpolate(window, size, mode="bilinear", align_corners=True)
    return enlarged[..., top : top + height, left : left + width]
