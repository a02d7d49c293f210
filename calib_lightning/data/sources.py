"""Labelled images as they are stored, before any is chosen or resized."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
from PIL import Image

from calib_lightning.base.hashing import digest
from calib_lightning.runtime.console import progress


@dataclass
class Source(ABC):
    labels: np.ndarray  # [N], indices into `classes`
    classes: list[str]

    @abstractmethod
    def open(self, row: int) -> Image.Image: ...

    @abstractmethod
    def fingerprint(self, rows: np.ndarray) -> str:
        """A digest of these images that is the same wherever the data set is kept."""

    def name(self, row: int) -> str:
        return f"row {row}"


DatasetParts = dict[str, Source]
"""A data set's parts by name: `train`, and `test` or `validation` where it has them."""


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
class FileSource(Source):
    root: Path
    files: list[str]  # Relative to the root.

    def open(self, row: int) -> Image.Image:
        return Image.open(self.root / self.files[row])

    def fingerprint(self, rows: np.ndarray) -> str:
        # Names and sizes only: reading all of ImageNet to start a run would take an hour.
        files = progress([self.files[row] for row in rows], "Checking files", unit="file")
        return digest([(file, self._size(file)) for file in files])

    def name(self, row: int) -> str:
        return str(self.root / self.files[row])

    def _size(self, file: str) -> int | None:
        try:
            return (self.root / file).stat().st_size
        except OSError:  # Such as a broken link, which is named when it is read.
            return None


@dataclass
class EncodedSource(Source):
    images: pa.ChunkedArray  # The bytes of an image file for each row.
    origin: str

    def open(self, row: int) -> Image.Image:
        return Image.open(io.BytesIO(self.images[row].as_py() or b""))

    def fingerprint(self, rows: np.ndarray) -> str:
        return digest(pa.compute.binary_length(self.images).to_numpy()[rows])

    def name(self, row: int) -> str:
        return f"row {row} of {self.origin}"
