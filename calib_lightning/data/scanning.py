"""A first look at every image: which cannot be read, and what shape and values the others have."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np
from PIL import ExifTags, Image
from pydantic import TypeAdapter

from calib_lightning.base import UserError, cache_folder, digest, log, progress, read_from_cache, write_to_cache
from calib_lightning.data.decoding import (
    OUTLIER_SHARE,
    UNKNOWN_RANGE_MESSAGE,
    DamagedImage,
    PixelValues,
    decode_as_shown,
    has_over_eight_bits,
    open_checked_image,
)
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.sources import ArraySource, Source

_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}  # Pillow's modes that have no colour.
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap height and width.
_CACHED_FROM = 200  # Images. A set this large is decoded once, and not again for each command.
_CACHE_VERSION = 2  # Part of the key of a cached scan.
_SAMPLED_VALUES = 2**22  # How many pixels of a set's deep images are sampled to find the bulk of their values.
_NEARLY_BLACK = 16  # A level out of 255. Values of 12 bits or fewer stay under it in the upper byte of 16.


@dataclass(frozen=True)
class ImageScan:
    """What decoding a set of images has shown about them."""

    channels: int
    size: tuple[int, int] | None  # The height and width, if all agree.
    damaged: dict[int, str]  # For each row that cannot be read, a sentence that says why.
    aspect: float = 1  # The median of the long side over the short one.
    deep: PixelValues | None = None  # The values of the images with more than 8 bits, if there are any.

    def readable(self, rows: np.ndarray) -> np.ndarray:
        """Return the `rows` without the damaged ones."""
        return rows[~np.isin(rows, list(self.damaged))]


Foresight = Callable[[ImageScan], Preprocessing]
"""From the scan of one image to the preprocessing that it will probably be read with."""


def scan_images(
    source: Source, rows: np.ndarray, floats: bool = True, page: int | None = None, foresee: Foresight | None = None
) -> ImageScan:
    """Decode these images once, and return what that shows. A large set with no damage is cached.

    Without `floats`, an image of floats counts as one that cannot be read. With `foresee`, the source keeps the pixels
    for as long as it has room, so that reading them takes no second decode.
    """
    if isinstance(source, ArraySource):
        return ImageScan(source.pixels.shape[1], source.pixels.shape[2:], {})
    contents = source.contents(rows)
    if len(rows) < _CACHED_FROM:
        return _decode_all(source, rows, floats, page, foresee)
    path = cache_folder() / "scans" / digest(_CACHE_VERSION, contents, floats, page)
    adapter = TypeAdapter(ImageScan)
    if stored := read_from_cache(path):
        return adapter.validate_json(stored)
    scanned = _decode_all(source, rows, floats, page, foresee)
    if not scanned.damaged:
        source.require_unchanged(rows)
        write_to_cache(path, adapter.dump_json(scanned))
    return scanned


def report_damage(damaged: list[str], skip: bool) -> None:
    """Report every damaged image, and then refuse them unless they are to be skipped."""
    logged = damaged if skip else damaged[1:]  # The error names the first.
    for sentence in logged:
        log.warning("%s", sentence)
    if damaged and not skip:
        more = f", and {len(damaged) - 1} more above" if len(damaged) > 1 else ""
        raise UserError(f"{damaged[0]}{more}. data.skip_damaged=true leaves such files out")


def _decode_all(
    source: Source, rows: np.ndarray, floats: bool, page: int | None, foresee: Foresight | None
) -> ImageScan:
    """Decode these images in several threads, and sum up their shapes, values and damage."""
    modes: set[str] = set()
    sizes: list[tuple[int, int]] = []  # Each image's height and width, once it is upright.
    deep_values: list[PixelValues] = []
    samples: list[np.ndarray] = []  # Some pixels of each image with more than 8 bits.
    brightest: list[int] = []  # The highest level of each image that loses its lower byte.
    damaged: dict[int, str] = {}
    decoded = source.decoded
    pixels_per_image = max(1, _SAMPLED_VALUES // max(len(rows), 1))

    def decode(row: int) -> None:
        with open_checked_image(source, row, page) as image:
            if image.mode == "F" and not floats:
                raise ValueError(UNKNOWN_RANGE_MESSAGE)
            # Drafting and decoding change these, so they are read first.
            loses_lower_byte = _loses_lower_byte(image)
            mode = image.mode
            width, height = image.size
            preprocessing = None
            if foresee and not decoded.is_full and not has_over_eight_bits(image):  # Their range is not known yet.
                preprocessing = foresee(ImageScan(1 if mode in _GREY_MODES else 3, (height, width), {}))
                preprocessing.draft(image)
            else:
                image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size, but still to its end.
            shown = decode_as_shown(image)
            is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
            if has_over_eight_bits(shown):
                deep_values.append(PixelValues.of(shown))
                values = np.asarray(shown).ravel()
                sample_size = min(pixels_per_image, len(values))
                samples.append(np.random.default_rng(row).choice(values, sample_size, replace=False))
            elif loses_lower_byte or not preprocessing:
                colours = shown.convert("RGB")  # It fails for some modes, which is damage too.
                if loses_lower_byte:
                    brightest.append(np.asarray(colours).max())
            if preprocessing:
                decoded.keep(preprocessing.key, row, preprocessing.fit(image).numpy())
        modes.add(mode)
        sizes.append((width, height) if is_sideways else (height, width))

    def decode_batch(batch: np.ndarray) -> int:
        for row in batch.tolist():
            try:
                decode(row)
            except DamagedImage as error:
                damaged[row] = str(error)
        return len(batch)

    with ThreadPoolExecutor() as threads, progress(None, "Checking images", total=len(rows), unit="image") as bar:
        for done in threads.map(decode_batch, np.array_split(rows, len(rows) // 64 + 1)):
            bar.update(done)
    if len(brightest) == len(sizes) > 0 and max(brightest) < _NEARLY_BLACK:
        raise UserError(
            f"images such as {source.name(rows[0])} have colours of 16 bits, of which only the upper 8 can be read, "
            "and those are nearly black: save them with 8 bits"
        )
    return ImageScan(
        channels=1 if modes <= _GREY_MODES else 3,
        size=sizes[0] if len(set(sizes)) == 1 else None,
        damaged=dict(sorted(damaged.items())),
        aspect=float(np.median([max(size) / min(size) for size in sizes] or 1)),
        deep=replace(reduce(or_, deep_values), bulk=_bulk(samples)) if deep_values else None,
    )


def _bulk(samples: list[np.ndarray]) -> tuple[float, float]:
    """Return the range of the sampled pixel values, without the outliers at either end."""
    low, high = np.quantile(np.concatenate(samples), [OUTLIER_SHARE, 1 - OUTLIER_SHARE], method="nearest").tolist()
    return float(low), float(high)


def _loses_lower_byte(image: Image.Image) -> bool:
    """Tell whether the file has colours of 16 bits. Pillow has no mode for those, and keeps only the upper 8."""
    return not has_over_eight_bits(image) and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
