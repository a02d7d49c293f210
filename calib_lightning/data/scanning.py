"""A first look at every image: which cannot be read, and what shape and values the others have."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

import numpy as np
from PIL import ExifTags, Image
from pydantic import TypeAdapter

from calib_lightning.base import UserError, cache_folder, digest, log, progress, read_from_cache, write_to_cache
from calib_lightning.data.decoding import OUTLYING, UNKNOWN_RANGE, DamagedImage, Values, as_shown, is_deep, opened
from calib_lightning.data.sources import ArraySource, Source

_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations.
_CACHED_FROM = 1_000  # Images. A set this large is decoded once, and not again for each command.
_VERSION = 2  # Of what is cached.
_SAMPLED_VALUES = 2**22  # Of a set's deep images, to find their bulk.
_DARK = 16  # Of 255. Values of 12 bits or fewer stay under it in the upper byte of 16.


@dataclass(frozen=True)
class Scan:
    channels: int
    size: tuple[int, int] | None  # The height and width, if all agree.
    damaged: dict[int, str]  # A sentence for each such row.
    aspect: float = 1  # The median of the long side over the short one.
    deep: Values | None = None  # Of the images with more than 8 bits.

    def readable(self, rows: np.ndarray) -> np.ndarray:
        return rows[~np.isin(rows, list(self.damaged))]


def scan(source: Source, rows: np.ndarray, floats: bool = True, page: int | None = None) -> Scan:
    """Decodes these images. Without `floats`, an image of them counts as one that cannot be read."""
    if isinstance(source, ArraySource):
        return Scan(source.pixels.shape[1], source.pixels.shape[2:], {})
    contents = source.contents(rows)
    if len(rows) < _CACHED_FROM:
        return _decode_all(source, rows, floats, page)
    path, form = cache_folder() / "scans" / digest(_VERSION, contents, floats, page), TypeAdapter(Scan)
    if stored := read_from_cache(path):
        return form.validate_json(stored)
    if not (found := _decode_all(source, rows, floats, page)).damaged:
        source.require_unchanged(rows)
        write_to_cache(path, form.dump_json(found))
    return found


def report_damage(damaged: list[str], skip: bool) -> None:
    """Name every one, and then refuse them unless they are to be skipped."""
    for sentence in damaged if skip else damaged[1:]:
        log.warning("%s", sentence)
    if damaged and not skip:
        more = f", and {len(damaged) - 1} more above" if len(damaged) > 1 else ""
        raise UserError(f"{damaged[0]}{more}. data.skip_damaged=true leaves such files out")


def _decode_all(source: Source, rows: np.ndarray, floats: bool, page: int | None) -> Scan:
    modes, sizes, deep, samples, brightest, damaged = set(), [], [], [], [], {}
    sampled_pixels = max(1, _SAMPLED_VALUES // max(len(rows), 1))

    def decode(row: int) -> None:
        with opened(source, row, page) as image:
            if image.mode == "F" and not floats:
                raise ValueError(UNKNOWN_RANGE)
            is_cut, mode, (width, height) = _loses_lower_byte(image), image.mode, image.size
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size, but still to its end.
            shown = as_shown(image)
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
            if is_deep(shown):
                deep.append(Values.of(shown))
                values = np.asarray(shown).ravel()
                samples.append(
                    np.random.default_rng(row).choice(values, min(sampled_pixels, len(values)), replace=False)
                )
            else:
                colours = shown.convert("RGB")
                if is_cut:
                    brightest.append(np.asarray(colours).max())
        modes.add(mode)
        sizes.append((width, height) if is_turned else (height, width))

    def decode_some(batch: np.ndarray) -> int:
        for row in batch.tolist():
            try:
                decode(row)
            except DamagedImage as error:
                damaged[row] = str(error)
        return len(batch)

    with ThreadPoolExecutor() as threads, progress(None, "Checking images", total=len(rows), unit="image") as bar:
        for done in threads.map(decode_some, np.array_split(rows, len(rows) // 64 + 1)):
            bar.update(done)
    if len(brightest) == len(sizes) > 0 and max(brightest) < _DARK:
        raise UserError(
            f"images such as {source.name(rows[0])} have colours of 16 bits, of which only the upper 8 can be read, "
            "and those are nearly black: save them with 8 bits"
        )
    return Scan(
        1 if modes <= _GREY_MODES else 3,
        sizes[0] if len(set(sizes)) == 1 else None,
        dict(sorted(damaged.items())),
        float(np.median([max(size) / min(size) for size in sizes] or 1)),
        replace(reduce(or_, deep), bulk=_bulk(samples)) if deep else None,
    )


def _bulk(samples: list[np.ndarray]) -> tuple[float, float]:
    low, high = np.quantile(np.concatenate(samples), [OUTLYING, 1 - OUTLYING], method="nearest").tolist()
    return float(low), float(high)


def _loses_lower_byte(image: Image.Image) -> bool:
    """Pillow has no mode for colours of 16 bits."""
    return not is_deep(image) and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
