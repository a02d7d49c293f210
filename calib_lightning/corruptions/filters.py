"""Linear filters over images [N, C, H, W], with the edge rules of the libraries that the benchmark was made with."""

import math
from functools import lru_cache
from typing import Literal

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn import functional

Edge = Literal["nearest", "mirror", "reflect"]  # As in SciPy: a a | a b c;  c b | a b c;  b a | a b c.
_BAND = 32


def truncate(pixels: Tensor) -> Tensor:
    """Clip to [0, 255] and round down, in place. The margin keeps a flat 200 that float32 made 199.9999 at 200."""
    return pixels.add_(1e-3).clamp_(0, 255).floor_()


def luma(pixels: Tensor) -> Tensor:
    """[N, 1 or 3, H, W] → [N, 1, H, W]."""
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.split(1, dim=1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def like(colours: Tensor, pixels: Tensor) -> Tensor:
    """RGB `colours` with as many channels as `pixels`."""
    return luma(colours) if pixels.shape[1] == 1 else colours


def _fold(places: Tensor, length: int, edge: Edge) -> Tensor:
    """The pixel that stands in for each place, however far outside the image."""
    if edge == "nearest":
        return places.clamp(0, length - 1)
    period = 2 * length - (2 if edge == "mirror" else 0)
    places = places % period
    return torch.minimum(places, period - places - (edge == "reflect") * 1)


@lru_cache(maxsize=32)
def _gaussian_matrix(length: int, sigma: float, radius: int, edge: Edge, device: torch.device) -> Tensor:
    offsets = torch.arange(-radius, radius + 1)
    weights = (-0.5 * (offsets.double() / sigma) ** 2).softmax(0)
    columns = _fold(torch.arange(length)[:, None] + offsets, length, edge)
    matrix = torch.zeros(length, length).double().scatter_add_(1, columns, weights.expand(length, -1))
    return matrix.where(matrix > 1e-12, 0).float().to(device)  # Denormal weights would slow the products tenfold.


def gaussian(pixels: Tensor, sigma: float, edge: Edge = "nearest", radius: int | None = None) -> Tensor:
    """A Gaussian blur as a matrix product for each axis."""
    radius = int(4 * sigma + 0.5) if radius is None else radius
    if radius == 0:
        return pixels.clone()
    rows, columns = (_gaussian_matrix(length, sigma, radius, edge, pixels.device) for length in pixels.shape[-2:])
    if not pixels.is_cpu or min(pixels.shape[-2:]) < 2 * (_BAND + 2 * radius):
        return rows @ (pixels @ columns.T)
    pixels = torch.cat([pixels[..., near] @ columns[own, near].T for own, near in _bands(len(columns), radius)], -1)
    return torch.cat([rows[own, near] @ pixels[..., near, :] for own, near in _bands(len(rows), radius)], -2)


def _bands(length: int, radius: int) -> list[tuple[slice, slice]]:
    """Runs of pixels, each with those that it is blurred from. The rest of the matrix is zeros."""
    return [(slice(at, at + _BAND), slice(max(0, at - radius), at + _BAND + radius)) for at in range(0, length, _BAND)]


def correlate(pixels: Tensor, kernels: Tensor, top: int, left: int, edge: Edge) -> Tensor:
    """out[y, x] = Σ kernels[i, j] · pixels[y + i − top, x + j − left], by FFT. `kernels` is [N or 1, 1, h, w]."""
    height, width = pixels.shape[-2:]
    size = [next_fast_len(a + b - 1, real=True) for a, b in zip((height, width), kernels.shape[-2:], strict=True)]
    rows = _fold(torch.arange(size[0], device=pixels.device) - top, height, edge)
    columns = _fold(torch.arange(size[1], device=pixels.device) - left, width, edge)
    places = (rows[:, None] * width + columns).flatten().expand(*pixels.shape[:2], -1)
    padded = pixels.flatten(2).gather(2, places).unflatten(2, size)
    spectrum = torch.fft.rfft2(padded).mul_(torch.fft.rfft2(kernels, size).conj())
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def streak(pixels: Tensor, radius: int, sigma: float, degrees: Tensor, span: tuple[int, int]) -> Tensor:
    """ImageMagick's motion blur: half a Gaussian of 2·radius + 1 taps along each image's angle, within `span`."""
    taps = min(2 * radius + 1, math.ceil(4.5 * sigma))  # The rest could add a hundredth of a grey level.
    steps = torch.arange(taps, device=pixels.device)
    weights = (-0.5 * (steps / sigma) ** 2).softmax(0)

    def offsets(degrees: Tensor, steps: Tensor) -> Tensor:
        radians = degrees.deg2rad()[:, None]
        return (torch.stack([radians.sin(), radians.cos()]) * steps - 0.5).ceil().long()

    # The kernels' extent comes from the span, not from the angles drawn, so it is the same in every batch.
    reach = offsets(torch.arange(span[0], span[1] + 1.0), torch.tensor([0, taps - 1])).flatten(1)
    (top, left), (height, width) = (-reach.amin(1)).tolist(), (reach.amax(1) - reach.amin(1) + 1).tolist()
    down, across = offsets(degrees, steps)
    kernels = pixels.new_zeros(len(pixels), height * width)
    kernels.scatter_add_(1, (down + top) * width + across + left, weights.expand(len(pixels), -1))
    return correlate(pixels, kernels.view(-1, 1, height, width), top, left, "nearest")


def zoom_window(length: int, factor: float) -> slice:
    """The middle part of an axis that a zoom shows."""
    kept = math.ceil(length / factor)
    return slice((length - kept) // 2, (length - kept) // 2 + kept)


def enlarge(window: Tensor, factor: float, height: int, width: int) -> Tensor:
    """Zoom `window` as SciPy does at order 1, and keep the middle `height` × `width`."""
    size = [round(length * factor) for length in window.shape[-2:]]
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    enlarged = functional.interpolate(window, size, mode="bilinear", align_corners=True)
    return enlarged[..., top : top + height, left : left + width]
