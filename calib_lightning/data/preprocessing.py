"""Bringing every image of a set to one shape."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop, functional

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.data.depth import SIXTEEN_BITS, is_deep, to_eight_bits
from calib_lightning.data.sources import Source
from calib_lightning.inputs import limits


class DamagedImage(UserError):
    """An image that cannot be read, or that is past a limit."""


@contextmanager
def opened(source: Source, row: int) -> Iterator[Image.Image]:
    try:
        with source.open(row) as image:
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > limits.ASPECT * min(image.size):
                raise ValueError(f"one side is more than {limits.ASPECT} times the other")
            yield image
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        reasons = {
            Image.DecompressionBombError: f"it has more than {limits.PIXELS:,} pixels",
            UnidentifiedImageError: "it is damaged, or in a format that Pillow does not know",
        }
        reason = reasons.get(type(error), one_line(error))
        raise DamagedImage(f"cannot read the image {source.name(row)}: {reason}") from error


@dataclass(frozen=True)
class Preprocessing:
    """The shape of a set's images, and how one of another size gets there: a resize, then a centre crop."""

    channels: int
    height: int
    width: int
    crop: float = 1.0
    interpolation: str = "bilinear"
    squash: bool = False  # Whether the resize gives up the aspect ratio.
    pixel_range: Sequence[float] | None = None  # Black and white, in an image of more than 8 bits.

    def stored(self) -> dict[str, Any]:
        """With no `pixel_range` where it is that of 16 bits, which is what its absence means."""
        is_usual = tuple(self.pixel_range or SIXTEEN_BITS) == SIXTEEN_BITS
        return {name: value for name, value in asdict(self).items() if name != "pixel_range" or not is_usual}

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def resized(self) -> list[int]:
        """The height and width before the crop."""
        return [math.floor(side / self.crop) for side in self.shape[1:]]

    def read(self, source: Source, row: int) -> Tensor:
        """One image, uint8 [C, H, W]."""
        with opened(source, row) as image:
            return self.fit(image)

    def fit(self, image: Image.Image) -> Tensor:
        image = self._plain(image)
        if image.size != (self.width, self.height):
            sides = self.resized
            image = functional.resize(
                image, sides if self.squash else max(sides), InterpolationMode(self.interpolation)
            )
            image = functional.center_crop(image, self.shape[1:])
        return functional.pil_to_tensor(image)

    def read_random_crop(self, source: Source, row: int, min_area: float, seed: int, squash: bool = False) -> Tensor:
        """ImageNet's usual training crop of one image, uint8 [C, H, W]. With `squash`, that is made square first."""
        crop = RandomResizedCrop(self.shape[1:], (min_area, 1), interpolation=InterpolationMode(self.interpolation))
        with opened(source, row) as image, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            image = self._plain(image)
            return functional.pil_to_tensor(crop(image.resize((max(image.size),) * 2) if squash else image))

    def _plain(self, image: Image.Image) -> Image.Image:
        """As a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
        image = ImageOps.exif_transpose(image)
        if is_deep(image):
            image = to_eight_bits(image, self.pixel_range)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("L" if self.channels == 1 else "RGB")
