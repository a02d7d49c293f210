"""Bringing every image of a set to one shape."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomResizedCrop, functional

from calib_lightning.base import resize_and_crop, sides_before_crop
from calib_lightning.data.decoding import SIXTEEN_BITS, as_shown, is_deep, opened, to_eight_bits
from calib_lightning.data.sources import Source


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
    page: int | None = None  # Of a file that has several. None refuses those.

    def stored(self) -> dict[str, Any]:
        """Returns its fields, without a `pixel_range` of 16 bits or a first page. Runs are identified by them."""
        fields = asdict(self)
        if tuple(self.pixel_range or SIXTEEN_BITS) == SIXTEEN_BITS:
            del fields["pixel_range"]
        if not self.page:
            del fields["page"]
        return fields

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def resized(self) -> list[int]:
        """The height and width before the crop."""
        return sides_before_crop(self.shape[1:], self.crop)

    def read(self, source: Source, row: int) -> Tensor:
        """One image, uint8 [C, H, W]."""
        with opened(source, row, self.page) as image:
            return self.fit(image)

    def fit(self, image: Image.Image) -> Tensor:
        image = self._plain(image)
        if image.size != (self.width, self.height):
            image = resize_and_crop(image, self.shape[1:], self.crop, self.interpolation, self.squash)
        return functional.pil_to_tensor(image)

    def read_random_crop(self, source: Source, row: int, min_area: float, seed: int, squash: bool = False) -> Tensor:
        """ImageNet's usual training crop of one image, uint8 [C, H, W]. With `squash`, that is made square first."""
        crop = RandomResizedCrop(self.shape[1:], (min_area, 1), interpolation=InterpolationMode(self.interpolation))
        with opened(source, row, self.page) as image, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            image = self._plain(image)
            return functional.pil_to_tensor(crop(image.resize((max(image.size),) * 2) if squash else image))

    def _plain(self, image: Image.Image) -> Image.Image:
        """Returns it as a viewer shows it, in 8 bits."""
        if is_deep(image := as_shown(image)):
            image = to_eight_bits(image, self.pixel_range)
        return image.convert("L" if self.channels == 1 else "RGB")
