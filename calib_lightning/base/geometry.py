"""The resize and centre crop that bring a photograph to a model's size. The data and the models must agree on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image


@dataclass(frozen=True)
class Resize:
    """How a model wants a photograph resized and cropped."""

    size: int | None = None  # None adapts to the data.
    crop: float = 1.0  # The share of the short side that the centre crop keeps.
    interpolation: str = "bilinear"
    squash: bool = False  # Whether the resize gives up the aspect ratio.


def sides_before_crop(sides: Sequence[int], crop: float) -> list[int]:
    """Return the sides to resize to, so that a centre crop of the share `crop` has these `sides`."""
    return [math.floor(side / crop) for side in sides]


def resize_and_crop(
    image: Image.Image, sides: Sequence[int], crop: float, interpolation: str, squash: bool
) -> Image.Image:
    """Resize an image, and crop its centre to `sides` (height, width), which are the share `crop` of its new size.

    It gives the pixels of torchvision's `resize` and `center_crop`, which take seconds to import.
    """
    height, width = sides_before_crop(sides, crop)
    if not squash:  # The short side gets the greater of the two.
        short_side = max(height, width)
        width, height = (int(short_side * side / min(image.size)) for side in image.size)
    image = image.resize((width, height), Image.Resampling[interpolation.upper().removesuffix("-EXACT")])
    top = _margin(height - sides[0])
    left = _margin(width - sides[1])
    return image.crop((left, top, left + sides[1], top + sides[0]))


def _margin(excess: int) -> int:
    """Return where a centre crop starts along a side that is `excess` pixels too long. One too short is padded."""
    return round(excess / 2) if excess >= 0 else math.ceil(excess / 2)
