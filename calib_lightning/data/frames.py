"""Bringing every image of a set to one shape."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop, functional

from calib_lightning._console import progress
from calib_lightning._errors import UserError, one_line
from calib_lightning.data.sources import ArraySource, Source

_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B"}


@contextmanager
def _opened(source: Source, row: int) -> Iterator[Image.Image]:
    try:
        with source.open(row) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {source.name(row)}: {one_line(error)}") from error


def survey(source: Source, rows: Iterable[int]) -> tuple[int, tuple[int, int] | None]:
    """The channels that these images need, and their height and width if all agree. It reads headers only."""
    if isinstance(source, ArraySource):
        return source.pixels.shape[1], source.pixels.shape[2:]
    modes, sizes = set(), set()
    for row in progress(rows, "Checking images", unit="image"):
        with _opened(source, row) as image:
            modes.add(image.mode)
            sizes.add((image.height, image.width))
    return 1 if modes <= _GREY_MODES else 3, sizes.pop() if len(sizes) == 1 else None


@dataclass(frozen=True)
class Frame:
    """The shape of a set's images, and how one of another size gets there: a resize, then a centre crop."""

    channels: int
    height: int
    width: int
    crop: float = 1.0
    interpolation: str = "bilinear"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def read(self, source: Source, row: int) -> Tensor:
        """One image, uint8 [C, H, W]."""
        image = self._decode(source, row)
        if image.size != (self.width, self.height):
            short_side = math.floor(max(self.height, self.width) / self.crop)
            image = functional.resize(image, short_side, InterpolationMode(self.interpolation))
            image = functional.center_crop(image, self.shape[1:])
        return functional.pil_to_tensor(image)

    def read_random_crop(self, source: Source, row: int, min_area: float, seed: int) -> Tensor:
        """ImageNet's usual training crop of one image, uint8 [C, H, W]."""
        image = self._decode(source, row)
        crop = RandomResizedCrop(self.shape[1:], (min_area, 1), interpolation=InterpolationMode(self.interpolation))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return functional.pil_to_tensor(crop(image))

    def _decode(self, source: Source, row: int) -> Image.Image:
        with _opened(source, row) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("L" if self.channels == 1 else "RGB")
