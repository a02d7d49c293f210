"""Labelled images as they are stored, before any is chosen or resized."""

import hashlib
import io
import os
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from calib_lightning.base import UserError, cache_folder, digest, progress, read_from_cache, write_to_cache

SPLIT_DISPLAY_NAMES = ("training", "validation", "holdout", "test")  # As messages call them.
UNSETTLED = 0  # The stamp of a file that is so new that another change might leave its times as they are.
_SETTLING_NS = 2 * 10**9  # How long a file stays so new: the coarsest clock of a common file system.
_REMEMBERED_FROM = 200  # The digests of this many images or more are cached on disk.
_MOST_DECODED_BYTES = 2**27  # Of one source's `DecodedPixels`: some 900 images of 224 pixels, or 30,000 of 32.
_BYTES_OF_AN_ENTRY = 400  # What Python needs for one of those, beside its pixels.
_SIZE_NOT_READ = -2  # In place of the size of a file that has not been looked at yet.


class DecodedPixels:
    """The first images of a source to be decoded, up to a bound on their memory, so that none is decoded again."""

    def __init__(self) -> None:
        self._pixels: dict[tuple[str, int], np.ndarray] = {}
        self._bytes = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leave the pixels out of a pickle, which each spawned worker would get."""
        return DecodedPixels, ()

    @property
    def is_full(self) -> bool:
        return self._bytes >= _MOST_DECODED_BYTES

    def get(self, preprocessing: str, row: int) -> np.ndarray | None:
        """Return an image's pixels [C, H, W] under this preprocessing, if they were kept."""
        return self._pixels.get((preprocessing, row))

    def keep(self, preprocessing: str, row: int, pixels: np.ndarray) -> None:
        """Keep a copy of an image's pixels [C, H, W], if there is room."""
        if not self.is_full and (preprocessing, row) not in self._pixels:
            self._pixels[preprocessing, row] = pixels.copy()
            self._bytes += pixels.nbytes + _BYTES_OF_AN_ENTRY


@dataclass
class Source(ABC):
    """A set of labelled images in some kind of storage. An image is known by its row."""

    labels: np.ndarray  # [N], indices into `classes`
    classes: list[str]
    _: KW_ONLY
    groups: np.ndarray | None = None  # [N] names. Images of one group, such as a patient's, are not independent.
    slices: dict[str, np.ndarray] = field(default_factory=dict)  # By column, [N] values to break the results down by.
    originals: "Source | None" = None  # Row by row, what these images were before a user's data set framed them.

    @cached_property
    def decoded(self) -> DecodedPixels:
        return DecodedPixels()

    @property
    def has_jpeg(self) -> bool:
        """Whether its images seem to be JPEG files, whose pixels depend on the size that they are decoded at."""
        return False

    @abstractmethod
    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        """Open one image, for use in a `with` block."""

    @abstractmethod
    def fingerprint(self, rows: np.ndarray) -> str:
        """Return a quick digest of these images that is the same wherever they are kept. Runs are named by it."""

    def contents(self, rows: np.ndarray) -> np.ndarray:
        """Return a digest of each image's bytes, int64 [N]. It is empty if the `fingerprint` covers them already."""
        return np.zeros(0, np.int64)

    def require_unchanged(self, rows: np.ndarray) -> None:  # noqa: B027
        """Refuse to go on if these images no longer have their `contents`, under which work on them is cached."""

    def name(self, row: int) -> str:
        """Return what messages and tables call one image."""
        return f"row {row}"


SourceRows = tuple[Source, np.ndarray]  # A source, and those of its rows that are in one split.

DatasetParts = dict[str, Source]
"""A data set's parts by name: `train`, and `test`, `validation` or `holdout` where it has them."""


def testing_part(dataset: DatasetParts) -> Source:
    """Return the part that test images come from: `test`, or else `validation`, or else `train`."""
    return dataset.get("test") or dataset.get("validation") or dataset["train"]


@dataclass
class ArraySource(Source):
    """Images of one shape in an array."""

    pixels: np.ndarray  # [N, C, H, W], uint8. Only those given in Python may be float32 in [0, 1].

    def open(self, row: int) -> Image.Image:
        image = self.pixels[row]
        return Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))

    def fingerprint(self, rows: np.ndarray) -> str:
        return digest(self.pixels[rows])


@dataclass
class GivenSource(ArraySource):
    """Images that came as objects. Their pixels identify each one, as a file's bytes would."""

    def contents(self, rows: np.ndarray) -> np.ndarray:
        return np.array([int(digest(self.pixels[row]), 16) >> 1 for row in rows], np.int64)


@dataclass
class FileSource(Source):
    """Images that each have a file of their own."""

    root: Path
    files: list[str]  # Relative to the root.

    def __post_init__(self) -> None:
        # These are filled in row by row, as they are asked for.
        self._contents = np.zeros(len(self.files), np.int64)
        self._is_read = np.zeros(len(self.files), bool)
        self._sizes_and_stamps = np.full((2, len(self.files)), _SIZE_NOT_READ)

    @cached_property
    def has_jpeg(self) -> bool:
        return any(file.lower().endswith((".jpg", ".jpeg", ".jfif")) for file in self.files)

    @contextmanager
    def open(self, row: int) -> Iterator[Image.Image]:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it lies on its side.
        with (self.root / self.files[row]).open("rb") as file, Image.open(file) as image:
            yield image

    def fingerprint(self, rows: np.ndarray) -> str:
        sizes = self._stats(rows)[0].tolist()
        return digest([(self.files[row], size if size >= 0 else None) for row, size in zip(rows, sizes, strict=True)])

    def contents(self, rows: np.ndarray) -> np.ndarray:
        if len(unread := rows[~self._is_read[rows]]):
            _, stamps = self._stats(unread)
            self._contents[unread] = content_digests(str(self.root.resolve()), unread, stamps, self._bytes)
            self._is_read[unread] = True
        return self._contents[rows]

    def require_unchanged(self, rows: np.ndarray) -> None:
        reread = FileSource(self.labels[rows], self.classes, self.root, [self.files[row] for row in rows])
        if len(changed := rows[reread.contents(np.arange(len(rows))) != self.contents(rows)]):
            raise UserError(
                f"{self.name(changed[0])} changed while it was being read: run again once the images are still"
            )

    def name(self, row: int) -> str:
        return printable_file_name(str(self.root / self.files[row]))

    def _stats(self, rows: np.ndarray) -> np.ndarray:
        """Return [2, N]: each file's size, or −1 if it is missing, and a stamp that changes when the file does."""
        settled_before = time.time_ns() - _SETTLING_NS
        unread = rows[self._sizes_and_stamps[0, rows] == _SIZE_NOT_READ]
        for row in progress(unread.tolist(), "Checking files", unit="file"):
            try:
                stat = os.stat(f"{self.root}/{self.files[row]}")  # noqa: PTH116
                name_checksum = zlib.crc32(os.fsencode(self.files[row]))
                stamp = hash((name_checksum, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
                is_settled = stat.st_ctime_ns < settled_before
                self._sizes_and_stamps[:, row] = stat.st_size, stamp if is_settled else UNSETTLED
            except OSError:  # Such as a broken link, which is named when it is read.
                self._sizes_and_stamps[:, row] = -1, UNSETTLED
        return self._sizes_and_stamps[:, rows]

    def _bytes(self, row: int) -> bytes:
        """Return the file's bytes, or none if it cannot be read."""
        try:
            return (self.root / self.files[row]).read_bytes()
        except OSError:
            return b""


def content_digests(origin: str, rows: np.ndarray, stamps: np.ndarray, read: Callable[[int], bytes]) -> np.ndarray:
    """Return a digest of each row's bytes, int64 [N].

    A row's stamp is a number that changes when the row does. Only rows whose `stamps` are not in the cache for this
    `origin` are `read`.
    """
    path = cache_folder() / "contents" / f"{digest(origin)}.npy"
    cached = np.zeros((2, 1), np.int64)  # Sorted stamps, and their digests.
    if stored := read_from_cache(path):
        cached = np.load(io.BytesIO(stored))
    places = np.searchsorted(cached[0], stamps).clip(max=cached.shape[1] - 1)
    digests = cached[1, places]
    missing = np.flatnonzero((cached[0, places] != stamps) | (stamps == UNSETTLED))

    def fill(batch: np.ndarray) -> int:
        hashes = b"".join(hashlib.sha256(read(row)).digest()[:8] for row in rows[batch].tolist())
        digests[batch] = np.frombuffer(hashes, "<i8")
        return len(batch)

    with ThreadPoolExecutor() as threads, progress(None, "Reading files", total=len(missing), unit="file") as bar:
        for done in threads.map(fill, np.array_split(missing, len(missing) // 256 + 1)):
            bar.update(done)
    if len(missing) and len(rows) >= _REMEMBERED_FROM:
        cached = np.hstack([cached, [stamps[missing], digests[missing]]])
        file = io.BytesIO()
        np.save(file, cached[:, np.unique(cached[0], return_index=True)[1]])
        write_to_cache(path, file.getvalue())
    return digests


def printable_file_name(name: str) -> str:
    """Return a file's name with � for each byte that is not UTF-8, as in the names of an old Windows archive."""
    return os.fsencode(name).decode(errors="replace")
