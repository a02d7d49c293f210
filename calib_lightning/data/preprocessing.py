"""Bringing every image of a set to one shape."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from calib_lightning.base import resize_and_crop, sides_before_crop
from calib_lightning.data.decoding import (
    SIXTEEN_BITS,
    decode_as_shown,
    has_over_eight_bits,
    open_checked_image,
    to_eight_bits,
)
from calib_lightning.data.sources import Source


@dataclass(frozen=True)
class Preprocessing:
    """The shape of a set's images, and how one of another size gets there: a resize, then a centre crop."""

    channels: int
    height: int
    width: int
    crop: float = 1.0  # The share of each resized side that the centre crop keeps.
    interpolation: str = "bilinear"
    squash: bool = False  # Whether the resize gives up the aspect ratio.
    pixel_range: Sequence[float] | None = None  # Black and white, in an image of more than 8 bits.
    page: int | None = None  # Which page to read from a file that has several. None refuses such files.
    reduce_jpeg: bool = (
        False  # Whether a JPEG is decoded at a half, a quarter or an eighth of its size, if that is ample.
    )

    def stored(self) -> dict[str, Any]:
        """Return the fields that identify a run: all but those that mean what a release without them did."""
        fields = asdict(self)
        if tuple(self.pixel_range or SIXTEEN_BITS) == SIXTEEN_BITS:
            del fields["pixel_range"]
        if not self.page:
            del fields["page"]
        if not self.reduce_jpeg:
            del fields["reduce_jpeg"]
        return fields

    @cached_property
    def key(self) -> str:
        """What `DecodedPixels` knows it by."""
        return repr(self)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def resized(self) -> list[int]:
        """The height and width before the crop."""
        return sides_before_crop(self.shape[1:], self.crop)

    def read(self, source: Source, row: int) -> Tensor:
        """Read one image of the source, as uint8 [C, H, W]."""
        if (kept := source.decoded.get(self.key, row)) is not None:
            return torch.from_numpy(kept.copy())
        with open_checked_image(source, row, self.page) as image:
            self.draft(image)
            return self.fit(image)

    def draft(self, image: Image.Image, kept_share: float = 1) -> None:
        """Under `reduce_jpeg`, let a JPEG that is not yet decoded shrink, but to no less than twice the resized sides.

        The resize then still does the antialiasing. `kept_share` is the least share of a side that a crop will keep.
        """
        if self.reduce_jpeg:
            side = math.ceil(2 * max(self.resized) / kept_share)
            image.draft(None, (side, side))

    def fit(self, image: Image.Image) -> Tensor:
        """Convert, resize and crop an image to this shape, as uint8 [C, H, W]."""
        image = self._converted(image)
        if image.size != (self.width, self.height):
            image = resize_and_crop(image, self.shape[1:], self.crop, self.interpolation, self.squash)
        return _as_tensor(image)

    def read_random_crop(self, source: Source, row: int, min_area: float, seed: int, squash: bool = False) -> Tensor:
        """Read ImageNet's usual training crop of one image, as uint8 [C, H, W]. `squash` makes it square first."""
        from torchvision.transforms import InterpolationMode, RandomResizedCrop  # They take seconds to import.

        crop = RandomResizedCrop(self.shape[1:], (min_area, 1), interpolation=InterpolationMode(self.interpolation))
        with open_checked_image(source, row, self.page) as image, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.draft(image, math.sqrt(min_area))
            image = self._converted(image)
            if squash:
                long_side = max(image.size)
                image = image.resize((long_side, long_side))
            return _as_tensor(crop(image))

    def _converted(self, image: Image.Image) -> Image.Image:
        """Return the image as a viewer shows it, in 8 bits and with this many channels."""
        image = decode_as_shown(image)
        if has_over_eight_bits(image):
            image = to_eight_bits(image, self.pixel_range)
        return image.convert("L" if self.channels == 1 else "RGB")


def _as_tensor(image: Image.Image) -> Tensor:
    """Return the pixels of a grey or colour image, as uint8 [C, H, W]."""
    return torch.from_numpy(np.array(image)).view(image.height, image.width, -1).permute(2, 0, 1)
