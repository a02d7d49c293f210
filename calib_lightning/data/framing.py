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
from calib_lightning.data.scanning import Scan

AskedRange = Sequence[float] | Literal["auto", "whole"] | None  # `data.pixel_range`
_SIZE_FOR_ANY_MODEL = 64  # Pixels a side, for photographs given to a model that has no size of its own.
_LONG = 1.9  # A long side over a short one, beyond any usual photograph's.


def choose_preprocessing(settings: DataSettings, scans: list[Scan], resize: Resize) -> Preprocessing:
    """`scans` are of the splits, with the test images last. Where there are training images, only they count."""
    shape = _shape(settings, scans[-1] if settings.is_audit else scans[0], resize)
    if settings.resize == "squash":
        shape = replace(shape, crop=1.0, squash=True)
    return replace(
        shape,
        page=settings.page,
        pixel_range=pixel_range(settings.pixel_range, scans[:1] if scans[0].deep and not settings.is_audit else scans),
    )


def pixel_range(asked: AskedRange, scans: list[Scan]) -> Sequence[float] | None:
    """None if no image has more than 8 bits."""
    if asked is None or not (values := [each.deep for each in scans if each.deep]):
        return None
    if asked == "auto":
        return reduce(or_, values).telling_range()
    return reduce(or_, values).usual_range() if asked == "whole" else asked


def _shape(settings: DataSettings, found: Scan, resize: Resize) -> Preprocessing:
    """Images of one modest size keep it. Others take the model's."""
    channels, size = (3, None) if settings.name == "imagenet" else (found.channels, found.size)
    if settings.is_audit and not (settings.image_size or resize.size):  # A guess would only seem to test the model.
        if size is None:
            raise UserError("the images differ in size: give model.image_size=, as the model was trained with it")
        return Preprocessing(channels, *size)
    side = settings.image_size or resize.size or _SIZE_FOR_ANY_MODEL
    if size is not None and settings.image_size is None and max(size) <= max(side, _SIZE_FOR_ANY_MODEL):
        return Preprocessing(channels, *size)
    return Preprocessing(channels, side, side, resize.crop, resize.interpolation, resize.squash)


def preprocessing_warnings(preprocessing: Preprocessing, found: Scan) -> Iterator[str]:
    """Warnings of what it does to these images."""
    if found.aspect >= _LONG and found.size != preprocessing.shape[1:] and not preprocessing.squash:
        yield (
            f"the images are {found.aspect:.1f} times as long as they are wide, and the centre crop drops "
            f"{1 - 1 / found.aspect:.0%} of each: a run with data.resize=squash keeps all of it"
        )
    if found.deep and (misfit := found.deep.misfit(preprocessing.pixel_range or SIXTEEN_BITS)):
        yield f"in the images with more than 8 bits, {misfit}"
