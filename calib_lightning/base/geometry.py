"""The resize and centre crop that bring a photograph to a model's size. The data and the models must agree on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image
from torchvision.transforms import InterpolationMode, functional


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
    """Resize an image, and crop its centre to `sides` (height, width), which are the share `crop` of its new size."""
    resized_sides = sides_before_crop(sides, crop)
    image = functional.resize(image, resized_sides if squash else max(resized_sides), InterpolationMode(interpolation))
    return functional.center_crop(image, sides)
