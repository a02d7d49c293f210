"""From a stored image, of any depth, to the picture that a viewer shows. Every task decodes it here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError
from pydantic import AfterValidator

from calib_lightning.base import UserError, error_in_one_line, limits
from calib_lightning.data.sources import Source

SIXTEEN_BITS = (0.0, 65535.0)  # Black and white in an image of 16 bits.
UNKNOWN_RANGE_MESSAGE = "its pixels are floats, whose range is unknown: set data.pixel_range, such as to [0,1]"
OUTLIER_SHARE = 0.001  # The share of the pixel values at either end that is no part of their bulk.
_FEWEST_GREY_LEVELS = 16  # Of the 256 grey levels, how many the bulk of the values must get.

# What makes an image upright, by its EXIF orientation. Pillow's `exif_transpose` also rewrites the other tags, and
# fails on one of an unusual type.
_UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO = 0  # A TIFF's photometric interpretation.


def _require_rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give the value of black and then the higher one of white, such as [0,4095]")
    return bounds


PixelRange = Annotated[tuple[float, float], AfterValidator(_require_rising)]


class DamagedImage(UserError):
    """An image that cannot be read, or that is past a limit."""


def has_over_eight_bits(image: Image.Image) -> bool:
    """Tell whether the image has more than 8 bits a pixel, as integers or as floats."""
    return image.mode == "F" or image.mode.startswith("I")


@dataclass(frozen=True)
class PixelValues:
    """The extent of the pixel values in images of more than 8 bits. `|` joins two of these."""

    low: float
    high: float
    are_floats: bool
    bulk: tuple[float, float] | None = None  # The range of all but the outliers, if it has been measured.

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        """Measure one image."""
        if not np.isfinite(pixels := np.asarray(image)).all():
            raise ValueError("some of its pixels are NaN or infinite")
        return cls(float(pixels.min()), float(pixels.max()), image.mode == "F")

    def __or__(self, other: "PixelValues | None") -> "PixelValues":
        other = other or self
        ends = [*(self.bulk or ()), *(other.bulk or ())]
        bulk = (min(ends), max(ends)) if ends else None
        return PixelValues(
            min(self.low, other.low), max(self.high, other.high), self.are_floats or other.are_floats, bulk
        )

    def telling_range(self) -> tuple[float, float]:
        """Return the `usual_range`, unless that would leave the bulk of the values only a few grey levels.

        That happens with hot pixels, or a faint signal on a high offset. The bulk then gets at least half the levels.
        """
        black, white = self.usual_range()
        low, high = self.bulk or (black, white)
        if not 0 < 256 * (high - low) < _FEWEST_GREY_LEVELS * (white - black):
            return black, white
        return max(self.low, low - (high - low) / 4), min(self.high, high + 3 * (high - low) / 4)

    def usual_range(self) -> tuple[float, float]:
        """Return the narrowest common range that holds the values, such as [0, 4095], or else their own extent."""
        common_whites = (1, 255) if self.are_floats else (255, 1023, 4095, 65535)
        for white in common_whites:
            if self.low >= 0 and self.high <= white:
                return 0.0, float(white)
        return self.low, max(self.high, self.low + 1)

    def misfit(self, bounds: Sequence[float]) -> str | None:
        """Say what is lost, if anything, when the values are read with these `bounds` as black and white."""
        values = f"values from {self.low:g} to {self.high:g}"
        setting = f"data.pixel_range=[{bounds[0]:g},{bounds[1]:g}]"
        if self.low < bounds[0] or self.high > bounds[1]:
            return f"{values} are clipped to {setting}"
        if 0 < 32 * (self.high - self.low) < bounds[1] - bounds[0]:
            return f"{values} use little of {setting}"
        return None


def to_eight_bits(image: Image.Image, bounds: Sequence[float] | None) -> Image.Image:
    """Scale an image of more than 8 bits so that `bounds`, by default 16 bits, become black and white.

    Pillow's own conversion would clip it to white.
    """
    if bounds is None and image.mode == "F":
        raise ValueError(UNKNOWN_RANGE_MESSAGE)
    low, high = bounds or SIXTEEN_BITS
    span = high - low
    if image.mode != "F" and span >= 255:
        span += 1  # Whole numbers fill equal bins, so that 16 bits lose their lower 8.
    shares = (np.asarray(image, np.float64) - low) / span
    levels = (255 * shares).round() if image.mode == "F" else np.floor(256 * shares)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


@contextmanager
def open_checked_image(source: Source, row: int, page: int | None = None) -> Iterator[Image.Image]:
    """Yield the image, not yet decoded. Any error within the block becomes a `DamagedImage` that names it.

    A file of several pages or frames is an error too, unless a `page` is given.
    """
    try:
        with source.open(row) as image:
            _seek_page(image, page)
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > limits.ASPECT * min(image.size):
                raise ValueError(f"one side is more than {limits.ASPECT} times the other")
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise errors of every kind.
        reasons = {
            Image.DecompressionBombError: f"it has more than {limits.PIXELS:,} pixels",
            UnidentifiedImageError: "it is damaged, or in a format that Pillow does not know",
        }
        reason = reasons.get(type(error), error_in_one_line(error))
        raise DamagedImage(f"cannot read the image {source.name(row)}: {reason}") from error


def _seek_page(image: Image.Image, page: int | None) -> None:
    """Move a file of several pages to `page`. If none is given, refuse it unless the others are only previews."""
    # A phone's JPEG may hold a depth map or a preview, which no viewer shows.
    if image.format == "MPO" or (pages := getattr(image, "n_frames", 1)) == 1:
        return
    if page is not None:
        if page >= pages:
            raise ValueError(f"it has {pages} pages, which count from 0, and data.page={page}")
        image.seek(page)
        return
    first_size = image.size
    image.seek(1)
    if image.width >= first_size[0]:  # Or else the further pages are a thumbnail or a pyramid.
        raise ValueError(f"it has {pages} pages or frames: choose one for all such files, as with data.page=0")
    image.seek(0)


def decode_as_shown(image: Image.Image) -> Image.Image:
    """Decode the image, and return it upright, with black lowest, and on white where it is transparent."""
    image.load()  # For a TIFF, this applies the orientation and removes it.
    shown = image
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if has_over_eight_bits(image) and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            shown = _inverted(image)
        if image.mode == "RGBA" and _is_a_measured_band(image.getchannel("A")):
            shown = image.convert("RGB")
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation in _UPRIGHT_TRANSPOSES:
        shown = shown.transpose(_UPRIGHT_TRANSPOSES[orientation])
    if shown.has_transparency_data and not has_over_eight_bits(shown):
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
    return shown


def _inverted(image: Image.Image) -> Image.Image:
    """Swap black and white in an image of 16 bits. Pillow does this itself only for 8 bits."""
    if not image.mode.startswith("I;16"):
        raise ValueError("its lowest value is white, and its black is unknown: save it with black as zero")
    return Image.fromarray((65535 - np.asarray(image)).astype(np.uint16))


def _is_a_measured_band(band: Image.Image) -> bool:
    """Tell whether a fourth band is data, such as infrared, which many programs save as alpha.

    With true alpha, most of what is not hidden is fully opaque.
    """
    counts = band.histogram()
    return sum(counts[1:255]) > counts[255]
