"""The resize and centre crop that bring a photograph to a model's size."""

import math
from collections.abc import Sequence

from PIL import Image
from torchvision.transforms import InterpolationMode, functional


def sides_before_crop(sides: Sequence[int], crop: float) -> list[int]:
    return [math.floor(side / crop) for side in sides]


def resize_and_crop(
    image: Image.Image, sides: Sequence[int], crop: float, interpolation: str, squash: bool
) -> Image.Image:
    """Returns an image of these `sides`, height and width, which are the share `crop` of the resized one's."""
    resized = sides_before_crop(sides, crop)
    image = functional.resize(image, resized if squash else max(resized), InterpolationMode(interpolation))
    return functional.center_crop(image, sides)
