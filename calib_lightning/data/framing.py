"""Choosing how a set's images are brought to one shape and one range of values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Literal

from calib_lightning.base import Resize, UserError
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.decoding import SIXTEEN_BITS
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.scanning import ImageScan

PixelRangeSetting = Sequence[float] | Literal["auto", "whole"] | None  # `data.pixel_range`
_SIZE_FOR_ANY_MODEL = 64  # Pixels a side, for photographs given to a model that has no size of its own.
_ELONGATED_ASPECT = 1.9  # A long side over a short one, beyond any usual photograph's.


def choose_preprocessing(settings: DataSettings, scans: list[ImageScan], resize: Resize) -> Preprocessing:
    """Choose the shape and pixel range at which a run reads its images. `resize` is the model's own.

    `scans` are of the splits, with the training images first and the test images last. Where there are training
    images, only they count.
    """
    training_scan, test_scan = scans[0], scans[-1]
    preprocessing = _choose_shape(settings, test_scan if settings.is_audit else training_scan, resize)
    if settings.resize == "squash":
        preprocessing = replace(preprocessing, crop=1.0, squash=True)
    range_scans = [training_scan] if training_scan.deep and not settings.is_audit else scans
    pixel_range = choose_pixel_range(settings.pixel_range, range_scans)
    return replace(preprocessing, page=settings.page, pixel_range=pixel_range, reduce_jpeg=settings.reduce_jpeg)


def choose_pixel_range(asked: PixelRangeSetting, scans: list[ImageScan]) -> Sequence[float] | None:
    """Return the values of black and white for `data.pixel_range`, or None if no image has more than 8 bits."""
    deep_values = [scanned.deep for scanned in scans if scanned.deep]
    if asked is None or not deep_values:
        return None
    if asked == "auto":
        return reduce(or_, deep_values).telling_range()
    if asked == "whole":
        return reduce(or_, deep_values).usual_range()
    return asked


def preprocessing_warnings(preprocessing: Preprocessing, scanned: ImageScan) -> Iterator[str]:
    """Yield a warning if the preprocessing crops much of the scanned images, and one if it loses their values."""
    if scanned.aspect >= _ELONGATED_ASPECT and scanned.size != preprocessing.shape[1:] and not preprocessing.squash:
        yield (
            f"the images are {scanned.aspect:.1f} times as long as they are wide, and the centre crop drops "
            f"{1 - 1 / scanned.aspect:.0%} of each: a run with data.resize=squash keeps all of it"
        )
    if scanned.deep and (misfit := scanned.deep.misfit(preprocessing.pixel_range or SIXTEEN_BITS)):
        yield f"in the images with more than 8 bits, {misfit}"


def _choose_shape(settings: DataSettings, scanned: ImageScan, resize: Resize) -> Preprocessing:
    """Keep the images' size if they share a modest one. Otherwise take `data.image_size`, or the model's."""
    channels, size = (3, None) if settings.name == "imagenet" else (scanned.channels, scanned.size)
    if settings.is_audit and not (settings.image_size or resize.size):  # A guess would only seem to test the model.
        if size is None:
            raise UserError("the images differ in size: give model.image_size=, as the model was trained with it")
        return Preprocessing(channels, *size)
    side = settings.image_size or resize.size or _SIZE_FOR_ANY_MODEL
    if size is not None and settings.image_size is None and max(size) <= max(side, _SIZE_FOR_ANY_MODEL):
        return Preprocessing(channels, *size)
    return Preprocessing(channels, side, side, resize.crop, resize.interpolation, resize.squash)
