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
from pathlib import Path

import numpy as np
from PIL import Image

from calib_lightning.base import UserError, cache_folder, digest, progress, read_from_cache, write_to_cache

_REMEMBERED_FROM = 200  # Images.
UNSETTLED = 0  # The stamp of a file that is so new that another change might leave its times as they are.

_UNKNOWN = -2
_SETTLING_NS = 2 * 10**9  # The coarsest clock of a common file system.


def content_digests(origin: str, rows: np.ndarray, stamps: np.ndarray, read: Callable[[int], bytes]) -> np.ndarray:
    """int64 [N]. A row is `read` unless its stamp, a number that changes when it does, is known for this `origin`."""
    path, known = cache_folder() / "contents" / f"{digest(origin)}.npy", np.zeros((2, 1), np.int64)
    if stored := read_from_cache(path):
        known = np.load(io.BytesIO(stored))
    places = np.searchsorted(known[0], stamps).clip(max=known.shape[1] - 1)
    found, missing = known[1, places], np.flatnonzero((known[0, places] != stamps) | (stamps == UNSETTLED))

    def fill(some: np.ndarray) -> int:
        found[some] = np.frombuffer(
            b"".join(hashlib.sha256(read(row)).digest()[:8] for row in rows[some].tolist()), "<i8"
        )
        return len(some)

    with ThreadPoolExecutor() as threads, progress(None, "Reading files", total=len(missing), unit="file") as bar:
        for done in threads.map(fill, np.array_split(missing, len(missing) // 256 + 1)):
            bar.update(done)
    if len(missing) and len(rows) >= _REMEMBERED_FROM:
        known = np.hstack([known, [stamps[missing], found[missing]]])
        np.save(file := io.BytesIO(), known[:, np.unique(known[0], return_index=True)[1]])
        write_to_cache(path, file.getvalue())
    return found


def printable(name: str) -> str:
    """Returns a file's name with � for each byte that is not UTF-8, as in the names of an old Windows archive."""
    return os.fsencode(name).decode(errors="replace")


@dataclass
class Source(ABC):
    labels: np.ndarray  # [N], indices into `classes`
    classes: list[str]
    _: KW_ONLY
    groups: np.ndarray | None = None  # [N] names. Images of one group, such as a patient's, are not independent.
    slices: dict[str, np.ndarray] = field(default_factory=dict)  # By column, [N] values to break the results down by.

    @abstractmethod
    def open(self, row: int) -> AbstractContextManager[Image.Image]: ...

    @abstractmethod
    def fingerprint(self, rows: np.ndarray) -> str:
        """A quick digest of these images that is the same wherever the data set is kept. Runs are named by it."""

    def contents(self, rows: np.ndarray) -> np.ndarray:
        """A digest of each image's bytes, int64 [N]. Empty where the `fingerprint` has all of them in it already."""
        return np.zeros(0, np.int64)

    def require_unchanged(self, rows: np.ndarray) -> None:  # noqa: B027
        """Refuses to go on if these images no longer have their `contents`, under which work on them is cached."""

    def name(self, row: int) -> str:
        return f"row {row}"


SPLITS = ("training", "validation", "holdout", "test")
Part = tuple[Source, np.ndarray]  # A split's rows.

DatasetParts = dict[str, Source]
"""A data set's parts by name: `train`, and `test`, `validation` or `holdout` where it has them."""


def testing_part(dataset: DatasetParts) -> Source:
    return dataset.get("test") or dataset.get("validation") or dataset["train"]


@dataclass
class ArraySource(Source):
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
    root: Path
    files: list[str]  # Relative to the root.

    @contextmanager
    def open(self, row: int) -> Iterator[Image.Image]:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it lies on its side.
        with (self.root / self.files[row]).open("rb") as file, Image.open(file) as image:
            yield image

    def fingerprint(self, rows: np.ndarray) -> str:
        sizes = self._stats(rows)[0].tolist()
        return digest([(self.files[row], size if size >= 0 else None) for row, size in zip(rows, sizes, strict=True)])

    def contents(self, rows: np.ndarray) -> np.ndarray:
        if len(new := rows[~self._is_read[rows]]):
            self._contents[new] = content_digests(str(self.root.resolve()), new, self._stats(new)[1], self._bytes)
            self._is_read[new] = True
        return self._contents[rows]

    def require_unchanged(self, rows: np.ndarray) -> None:
        now = FileSource(self.labels[rows], self.classes, self.root, [self.files[row] for row in rows])
        if len(changed := rows[now.contents(np.arange(len(rows))) != self.contents(rows)]):
            raise UserError(
                f"{self.name(changed[0])} changed while it was being read: run again once the images are still"
            )

    def name(self, row: int) -> str:
        return printable(str(self.root / self.files[row]))

    def __post_init__(self) -> None:
        self._contents, self._is_read = np.zeros(len(self.files), np.int64), np.zeros(len(self.files), bool)
        self._known = np.full((2, len(self.files)), _UNKNOWN)

    def _stats(self, rows: np.ndarray) -> np.ndarray:
        """Each file's size, or −1, and its stamp: [2, N]."""
        settled = time.time_ns() - _SETTLING_NS
        for row in progress(rows[self._known[0, rows] == _UNKNOWN].tolist(), "Checking files", unit="file"):
            try:
                stat, name = os.stat(f"{self.root}/{self.files[row]}"), zlib.crc32(os.fsencode(self.files[row]))  # noqa: PTH116
                stamp = hash((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
                self._known[:, row] = stat.st_size, stamp if stat.st_ctime_ns < settled else UNSETTLED
            except OSError:  # Such as a broken link, which is named when it is read.
                self._known[:, row] = -1, UNSETTLED
        return self._known[:, rows]

    def _bytes(self, row: int) -> bytes:
        try:
            return (self.root / self.files[row]).read_bytes()
        except OSError:
            return b""
