"""A few measures of how an image looks, which need no model. Each has a name that a report can show."""

import torch
from torch import Tensor
from torch.nn import functional

APPEARANCE = ("brightness", "contrast", "saturation", "fine detail", "medium detail", "fine colour detail")
_FLOOR = 1e-3  # A quarter of a grey level. It keeps the logarithms of a flat image finite.


def appearance(pixels: Tensor) -> Tensor:
    """Pixels [N, C, H, W] in [0, 1] → [N, 6].

    Detail is the change between neighbouring pixels, over that in the image at half the size. Photographs agree in this
    ratio far more than in either part of it, so a little blur, noise or compression shows.
    """
    grey, colour = pixels.mean(1, keepdim=True), pixels - pixels.roll(1, 1)
    sizes, colours = _changes(grey, 3), _changes(colour, 2)
    contrast, saturation = grey.flatten(1).std(1, correction=0), colour.abs().flatten(1).mean(1)
    details = sizes[0] - sizes[1], sizes[1] - sizes[2], colours[0] - colours[1]
    return torch.stack([grey.flatten(1).mean(1), contrast, saturation, *details], 1)


def _changes(pixels: Tensor, sizes: int) -> list[Tensor]:
    """The log of the mean absolute difference between neighbours, [N], at the full size and each half of the last."""
    found = []
    for _ in range(sizes):
        total = sum(pixels.diff(dim=axis).abs().sum((1, 2, 3)) for axis in (2, 3))
        found.append(torch.log(total / pixels[0].numel() + _FLOOR))  # type: ignore[arg-type]
        pixels = functional.avg_pool2d(pixels, 2, ceil_mode=True)
    return found
