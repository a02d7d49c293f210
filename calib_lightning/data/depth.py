"""Images of more than 8 bits: one range of values for the whole set becomes black to white."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from PIL import Image
from pydantic import AfterValidator

SIXTEEN_BITS = (0.0, 65535.0)
UNKNOWN_RANGE = "its pixels are floats, whose range is unknown: set data.pixel_range, such as to [0,1]"
_FEWEST_LEVELS = 16
OUTLYING = 0.001  # The share of the values at either end that is no part of their bulk.


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give the value of black and then the higher one of white, such as [0,4095]")
    return bounds


PixelRange = Annotated[tuple[float, float], AfterValidator(_rising)]


def is_deep(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


@dataclass(frozen=True)
class Values:
    """Those that a set's deep images hold."""

    low: float
    high: float
    are_floats: bool
    bulk: tuple[float, float] | None = None  # The range of all but the outlying ones, if it has been measured.

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        if not np.isfinite(pixels := np.asarray(image)).all():
            raise ValueError("some of its pixels are NaN or infinite")
        return cls(float(pixels.min()), float(pixels.max()), image.mode == "F")

    def __or__(self, other: "Values | None") -> "Values":
        other = other or self
        ends = [end for each in (self, other) for end in each.bulk or ()]
        bulk = (min(ends), max(ends)) if ends else None
        return Values(min(self.low, other.low), max(self.high, other.high), self.are_floats or other.are_floats, bulk)

    def telling_range(self) -> tuple[float, float]:
        """Returns the `usual_range`, unless that would leave the bulk of the values only a few grey levels.

        That happens with hot pixels, or a faint signal on a high offset. The bulk then gets at least half of them.
        """
        usual = self.usual_range()
        low, high = self.bulk or usual
        if not 0 < 256 * (high - low) < _FEWEST_LEVELS * (usual[1] - usual[0]):
            return usual
        return max(self.low, low - (high - low) / 4), min(self.high, high + 3 * (high - low) / 4)

    def usual_range(self) -> tuple[float, float]:
        """The narrowest of the usual ones that holds them, or else their own."""
        usual = (1, 255) if self.are_floats else (255, 1023, 4095, 65535)
        fitting = [(0.0, float(high)) for high in usual if self.low >= 0 and self.high <= high]
        return fitting[0] if fitting else (self.low, max(self.high, self.low + 1))

    def misfit(self, bounds: Sequence[float]) -> str | None:
        """What goes wrong if they are read within these `bounds`."""
        values, read = f"values from {self.low:g} to {self.high:g}", f"data.pixel_range=[{bounds[0]:g},{bounds[1]:g}]"
        if self.low < bounds[0] or self.high > bounds[1]:
            return f"{values} are clipped to {read}"
        return f"{values} use little of {read}" if 0 < 32 * (self.high - self.low) < bounds[1] - bounds[0] else None


def to_eight_bits(image: Image.Image, bounds: Sequence[float] | None) -> Image.Image:
    """Pillow's own conversion would clip them to white."""
    if bounds is None and image.mode == "F":
        raise ValueError(UNKNOWN_RANGE)
    low, high = bounds or SIXTEEN_BITS
    # Whole numbers fill equal bins, so that 16 bits lose their lower 8.
    shares = (np.asarray(image, np.float64) - low) / (high - low + (image.mode != "F" and high - low >= 255))
    levels = (255 * shares).round() if image.mode == "F" else np.floor(256 * shares)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))
