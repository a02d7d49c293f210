"""Resizing inside a network, where an attack's gradient has to pass through it."""

import torch
from torch import Tensor
from torch.nn import functional


def resized(pixels: Tensor, size: int, interpolation: str) -> Tensor:
    """Resizes images [N, C, H, W] to [N, C, size, size], with antialiasing."""
    if not (pixels.requires_grad and torch.are_deterministic_algorithms_enabled()):
        return functional.interpolate(pixels, (size, size), mode=interpolation, antialias=True)
    # CUDA has no deterministic backward pass for that call. It is linear in each axis, so two products can stand in.
    with torch.autocast(pixels.device.type, enabled=False):
        rows, columns = (_resizing_matrix(side, size, interpolation).to(pixels) for side in pixels.shape[-2:])
        return rows @ pixels @ columns.T


def _resizing_matrix(side: int, size: int, interpolation: str) -> Tensor:
    """Returns the weights [size, side] that each new pixel of a row gives to the old ones."""
    return functional.interpolate(torch.eye(side)[None, None], (size, side), mode=interpolation, antialias=True)[0, 0]
