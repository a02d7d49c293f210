"""The digital corruptions. Each takes float32 pixels [N, C, H, W] in [0, 255], and may overwrite them."""

import io
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from calib_lightning.base import PerSampleRNG
from calib_lightning.corruptions.filters import blur_with_gaussian


def contrast(pixels: Tensor, _: PerSampleRNG, factor: float) -> Tensor:
    """Pull each channel towards its mean: x′ = mean + factor · (x − mean)."""
    means = pixels.mean((2, 3), keepdim=True)
    return pixels.mul_(factor).add_(means, alpha=1 - factor)


def saturate(pixels: Tensor, _: PerSampleRNG, factor: float, gain: float) -> Tensor:
    """Change the saturation of HSV: S′ = min(factor · S + gain, 1). An image of one channel stays as it is."""
    if pixels.shape[1] == 1:
        return pixels
    value = pixels.amax(1, keepdim=True)
    below_value = value - pixels
    chroma = below_value.amax(1, keepdim=True)
    below_value[:, 1:] += chroma == 0  # Grey has hue 0 by convention, so saturating it gives red.
    return value - below_value * torch.minimum(chroma * factor + value * gain, value) / chroma.clamp(min=1)


def jpeg_compression(pixels: Tensor, _: PerSampleRNG, quality: int) -> Tensor:
    """Encode and decode each image as a JPEG. Pillow's codec runs on the CPU, whatever the device."""
    images = pixels.byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    views = images[..., 0] if pixels.shape[1] == 1 else images  # Pillow wants grey images as [H, W].
    for image in views:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=quality)
        image[...] = Image.open(file, formats=["JPEG"])
    return torch.from_numpy(images).to(pixels.device).permute(0, 3, 1, 2).float()


def pixelate(pixels: Tensor, _: PerSampleRNG, share: float) -> Tensor:
    """Shrink each side to this `share` with Pillow's box filter, and enlarge it again.

    Like Pillow, it rounds after each axis, columns first.
    """
    height, width = pixels.shape[-2:]
    shrink_rows, source_rows = _box_filter(height, share, pixels.device)
    shrink_columns, source_columns = _box_filter(width, share, pixels.device)
    small = (pixels @ shrink_columns.T).add_(0.501).floor_()
    small = (shrink_rows @ small).add_(0.501).floor_()
    return small.gather(3, source_columns.expand(*small.shape[:3], -1)).index_select(2, source_rows)


@lru_cache(maxsize=32)
def _box_filter(length: int, share: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the matrix that shrinks an axis, and the small pixel that each large one then shows, both by Pillow."""

    def matrix(before: int, after: int) -> Tensor:
        identity = Image.fromarray(np.eye(before, dtype=np.float32))
        return torch.tensor(np.asarray(identity.resize((before, after), Image.Resampling.BOX)), device=device)

    small = max(1, int(length * share))
    return matrix(length, small), matrix(small, length).argmax(1)


def elastic_transform(pixels: Tensor, rng: PerSampleRNG, strength: float, smoothness: float, jitter: float) -> Tensor:
    """Warp by a random affine map, then by a smooth random displacement. The constants are shares of the short side."""
    height, width = pixels.shape[-2:]
    side = min(height, width)
    xs = torch.arange(width, device=pixels.device)
    ys = torch.arange(height, device=pixels.device)[:, None]

    # Three corners of a central square each move at random. An output pixel is read from the inverse of that map.
    centre = pixels.new_tensor([width // 2, height // 2])
    corners = pixels.new_tensor([[1, 1], [1, -1], [-1, -1]]) * (side // 3) + centre
    moved = corners + rng.uniform(-jitter * side, jitter * side, 3, 2)
    inverse = torch.linalg.solve_ex(functional.pad(moved, (0, 1), value=1.0), corners.expand_as(moved)).result
    per_x, per_y, origin = inverse[..., None, None].unbind(1)
    pixels = _sample_bilinear(pixels, (per_x * xs + origin) + per_y * ys, repeat_edge=False)
    if strength == 0:
        return pixels

    sigma = smoothness * side
    places = blur_with_gaussian(rng.uniform(-1, 1, 2, height, width), sigma, "reflect", int(3 * sigma + 0.5))
    places *= strength * side
    places[:, 0] += xs
    places[:, 1] += ys
    return _sample_bilinear(pixels, places, repeat_edge=True)


def _sample_bilinear(pixels: Tensor, places: Tensor, repeat_edge: bool) -> Tensor:
    """Return the values at `places` [N, (x, y), H, W], which it overwrites.

    Beyond its edge the image is reflected. With `repeat_edge`, the edge's own pixels count twice.
    """
    height, width = pixels.shape[-2:]
    lengths = pixels.new_tensor([width, height])[:, None, None]
    grid = places.add_(0.5).mul_(2 / lengths) if repeat_edge else places.mul_(2 / (lengths - 1))
    grid = grid.sub_(1).permute(0, 2, 3, 1)
    return functional.grid_sample(pixels, grid, padding_mode="reflection", align_corners=not repeat_edge)
