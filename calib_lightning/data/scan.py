"""A first look at every image: which cannot be read, and what shape the others have."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

import numpy as np
from PIL import ExifTags

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.data.preprocessing import DamagedImage, opened
from calib_lightning.data.sources import ArraySource, Source
from calib_lightning.runtime.console import log, progress
from calib_lightning.runtime.resources import cache_folder

_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B"}
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations.
_CACHED_FROM = 20_000  # Images. A set this large is decoded once, and not again for each command.


@dataclass(frozen=True)
class Scan:
    channels: int
    size: tuple[int, int] | None  # The height and width, if all agree.
    damaged: dict[int, str]  # A sentence for each such row.

    def readable(self, rows: np.ndarray) -> np.ndarray:
        return rows[~np.isin(rows, list(self.damaged))]


def scan(source: Source, rows: np.ndarray) -> Scan:
    if isinstance(source, ArraySource):
        return Scan(source.pixels.shape[1], source.pixels.shape[2:], {})
    if len(rows) < _CACHED_FROM:
        return _decode_all(source, rows)
    path = cache_folder() / "surveys" / f"{digest(source.name(rows[0]), source.fingerprint(rows))}.json"
    try:
        known = json.loads(path.read_bytes())
        return Scan(known["channels"], known["size"] and tuple(known["size"]), {})
    except (OSError, ValueError):
        found = _decode_all(source, rows)
    if not found.damaged:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(found)))
    return found


def report_damage(damaged: list[str], skip: bool) -> None:
    """Name every one, and then refuse them unless they are to be skipped."""
    for sentence in damaged if skip else damaged[1:]:
        log.warning("%s", sentence)
    if damaged and not skip:
        more = f", and {len(damaged) - 1} more above" if len(damaged) > 1 else ""
        raise UserError(f"{damaged[0]}{more}. data.skip_damaged=true leaves such files out")


def _decode_all(source: Source, rows: np.ndarray) -> Scan:
    modes, sizes, damaged = set(), set(), {}

    def decode(batch: np.ndarray) -> int:
        for row in batch.tolist():
            try:
                mode, size = _decode(source, row)
                modes.add(mode)
                sizes.add(size)
            except DamagedImage as error:
                damaged[row] = str(error)
        return len(batch)

    with ThreadPoolExecutor() as threads, progress(None, "Checking images", total=len(rows), unit="image") as bar:
        for done in threads.map(decode, np.array_split(rows, len(rows) // 64 + 1)):
            bar.update(done)
    size = sizes.pop() if len(sizes) == 1 else None
    return Scan(1 if modes <= _GREY_MODES else 3, size, dict(sorted(damaged.items())))


def _decode(source: Source, row: int) -> tuple[str, tuple[int, int]]:
    """The image's mode, and its height and width when upright."""
    with opened(source, row) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        found = image.mode, image.size if sideways else (image.height, image.width)
        image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size, but still to its end.
        image.load()
    return found
