"""From a stored image to the picture that a viewer shows. The scan, training and serving all decode it here."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.data.depth import is_deep
from calib_lightning.data.sources import Source
from calib_lightning.inputs import limits

# What makes an image upright, by its EXIF orientation. Pillow's `exif_transpose` also rewrites the other tags, and
# fails on one of an unusual type.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO = 0  # A TIFF's photometric interpretation.


class DamagedImage(UserError):
    """An image that cannot be read, or that is past a limit."""


@contextmanager
def opened(source: Source, row: int, page: int | None = None) -> Iterator[Image.Image]:
    """Yields the image, not yet decoded. Any error within the block becomes a `DamagedImage` that names it.

    A file of several pages or frames is an error too, unless a `page` is given.
    """
    try:
        with source.open(row) as image:
            _turn_to(image, page)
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
        reason = reasons.get(type(error), one_line(error))
        raise DamagedImage(f"cannot read the image {source.name(row)}: {reason}") from error


def _turn_to(image: Image.Image, page: int | None) -> None:
    # A phone's JPEG may hold a depth map or a preview, which no viewer shows.
    if image.format == "MPO" or (pages := getattr(image, "n_frames", 1)) == 1:
        return
    if page is not None:
        if page >= pages:
            raise ValueError(f"it has {pages} pages, which count from 0, and data.page={page}")
        image.seek(page)
        return
    size = image.size
    image.seek(1)
    if image.width >= size[0]:  # Or else the further pages are a thumbnail or a pyramid.
        raise ValueError(f"it has {pages} pages or frames: choose one for all such files, as with data.page=0")
    image.seek(0)


def as_shown(image: Image.Image) -> Image.Image:
    """Decodes the image, and returns it upright, with black lowest, and on white where it is transparent."""
    image.load()  # For a TIFF, this applies the orientation and removes it.
    shown = image
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if is_deep(image) and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            shown = _inverted(image)
        if image.mode == "RGBA" and _is_a_measured_band(image.getchannel("A")):
            shown = image.convert("RGB")
    if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        shown = shown.transpose(turn)
    if shown.has_transparency_data and not is_deep(shown):
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
    return shown


def _inverted(image: Image.Image) -> Image.Image:
    """Pillow does this itself only for 8 bits."""
    if not image.mode.startswith("I;16"):
        raise ValueError("its lowest value is white, and its black is unknown: save it with black as zero")
    return Image.fromarray((65535 - np.asarray(image)).astype(np.uint16))


def _is_a_measured_band(band: Image.Image) -> bool:
    """Tells infrared from alpha, as which many programs save it. What alpha does not hide is mostly opaque."""
    counts = band.histogram()
    return sum(counts[1:255]) > counts[255]
